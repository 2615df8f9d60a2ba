"""One replica as routing sees it: what it can serve, what it holds and what it is doing."""

from dataclasses import dataclass

from warmroute_core.chain import HashChain
from warmroute_core.events import AllBlocksCleared, KVEvent
from warmroute_gateway.routing.history import History, Run, prefix_length
from warmroute_gateway.routing.mirror import Mirror
from warmroute_gateway.routing.prompt import Prompt

UNKNOWN_CAPACITY_TOKENS = 1_000_000
_EVENT_LAG_S = 1.0
"""How long after a request has ended its blocks may still be announced."""


@dataclass(eq=False, slots=True)
class Dispatch:
    """A request that is in flight on a replica."""

    target: "Target"
    prompt: Prompt
    cached_tokens: int
    """As predicted."""
    tip: Run | None


class Target:
    def __init__(self, name: str, model: str, chain: HashChain) -> None:
        self.name = name
        self.healthy = True
        self.adapters: tuple[str, ...] = ()
        self.max_model_len: int | None = None
        self.capacity_tokens = UNKNOWN_CAPACITY_TOKENS
        self.caches_prefixes = True
        self.engine_block_size = self._block_size = chain.block_size
        self.follows_events = False
        self.mirror = Mirror(model, chain)
        self.history = History()
        self.in_flight: set[Dispatch] = set()
        self.in_flight_tokens = 0
        self._prefilling: set[Dispatch] = set()
        self._unconfirmed: dict[Run, float] = {}

    def cached_tokens(self, prompt: Prompt, now_s: float) -> int:
        """What the replica would report for this prompt, once earlier ones are computed."""
        if not self.caches_prefixes:
            return 0
        if self.follows_events and prompt.exact:
            blocks = prefix_length(prompt.keys, self.mirror.copies.__contains__)
            blocks = prefix_length(prompt.keys, lambda key: self._is_coming(key, now_s), blocks)
        else:
            blocks = self.history.match(prompt.keys)
        tokens = min(blocks * self._block_size, max(0, prompt.length - 1))
        return tokens - tokens % self.engine_block_size

    def tokens_in_use(self, prompt: Prompt, by_at_least: int) -> int:
        """The length of the prompt's prefix that so many requests in flight here share."""
        if len(self.in_flight) < by_at_least:
            return 0
        runs = self.history.runs
        blocks = prefix_length(prompt.keys, lambda k: k in runs and runs[k].users >= by_at_least)
        return blocks * self._block_size

    def queued_tokens(self, prompt: Prompt, free_tokens: int) -> int:
        """Prefill that is still to be done here, leaving out the prompt's first `free_tokens`."""
        last = free_tokens // self._block_size - 1
        total = 0
        for dispatch in self._prefilling:
            other = dispatch.prompt
            # An unstreamed request shows no first token, but its blocks are announced.
            if other.keys and other.keys[-1] in self.mirror.copies:
                done = len(other.keys) * self._block_size
            elif 0 <= last < len(other.keys) and other.keys[last] == prompt.keys[last]:
                done = free_tokens
            else:
                done = 0
            total += other.length - max(done, dispatch.cached_tokens)
        return total

    def spare_tokens(self) -> int:
        """Room in the cache that holds nothing."""
        held = max(len(self.history), len(self.mirror.copies)) * self._block_size
        return max(0, self.capacity_tokens - held)

    def begin(self, prompt: Prompt, now_s: float) -> Dispatch:
        cached_tokens = self.cached_tokens(prompt, now_s)
        tip = self.history.acquire(prompt.keys, prompt.scope)
        self.history.trim(self.capacity_tokens // self._block_size)
        dispatch = Dispatch(self, prompt, cached_tokens, tip)
        self.in_flight.add(dispatch)
        self.in_flight_tokens += prompt.length
        self._prefilling.add(dispatch)
        return dispatch

    def first_token(self, dispatch: Dispatch) -> None:
        self._prefilling.discard(dispatch)

    def end(self, dispatch: Dispatch, now_s: float, *, served: bool) -> None:
        """Release a dispatch's load. Must be called exactly once."""
        self.in_flight.remove(dispatch)
        self.in_flight_tokens -= dispatch.prompt.length
        self._prefilling.discard(dispatch)
        self.history.release(dispatch.tip, now_s, served=served)
        if not (served and self.follows_events):
            return
        self._unconfirmed = {run: due for run, due in self._unconfirmed.items() if due > now_s}
        run = dispatch.tip
        while run and run.keys[-1] not in self.mirror.copies:
            self._unconfirmed[run] = now_s + _EVENT_LAG_S
            run = run.parent

    def apply(self, event: KVEvent) -> None:
        self.mirror.apply(event)
        if isinstance(event, AllBlocksCleared):
            self.forget_history()

    def forget_history(self) -> None:
        """The replica's cache is known to be empty."""
        self.history.trim(0)
        self._unconfirmed.clear()

    def _is_coming(self, key: int, now_s: float) -> bool:
        """Whether a block has been sent for, and its event may be on the way."""
        run = self.history.runs.get(key)
        return run is not None and (run.users > 0 or self._unconfirmed.get(run, 0) > now_s)

"""One KV cache as routing sees it: what it can serve, what it holds and what it is doing."""

import enum
from dataclasses import dataclass

from warmroute_core.chain import HashChain
from warmroute_core.events import KVEvent
from warmroute_gateway.routing.index import UNKNOWN_CAPACITY_TOKENS, PrefixIndex
from warmroute_gateway.routing.prefill_queue import Prefill, PrefillQueue
from warmroute_gateway.routing.prompt import Prompt, Usage
from warmroute_gateway.routing.radix_tree import RadixNode
from warmroute_gateway.routing.speed import PrefillSpeed
from warmroute_gateway.routing.tier_speed import TYPICAL_SHARES, Copied, TierSpeed
from warmroute_gateway.routing.traffic import TrafficStats


class Capability(enum.Enum):
    SALTS = enum.auto()
    """It keeps the caches of different salts apart."""
    MESSAGE_SALTS = enum.auto()
    """It does so on `/v1/messages` too."""
    RESUME = enum.auto()


@dataclass(eq=False, slots=True)
class Leg:
    """A request that is in flight on a replica."""

    endpoint: "Endpoint"
    prompt: Prompt
    sequences: int
    reserve_tokens: int
    """KV set aside for its answers."""
    cached_tokens: int
    """As predicted."""
    cached_used_s: float | None
    """When the last of those was last used. None if they are in use, and perhaps not computed."""
    last_node: RadixNode | None
    prefill: Prefill
    copied: Copied
    unhindered_since_s: float | None
    """When it was sent, if no other prefill was queued then."""


@dataclass(frozen=True, slots=True)
class Gauges:
    running: int
    waiting: int
    kv_share: float | None


class Endpoint:
    """A replica, or one data-parallel rank of a replica."""

    def __init__(
        self, name: str, model: str, chain: HashChain, speed: PrefillSpeed, traffic: TrafficStats
    ) -> None:
        self.name = name
        self.healthy = True
        self.dialect = ""
        self.capabilities: frozenset[Capability] = frozenset()
        self.announces_when_done = False
        """Whether a block's event means that the block has been computed."""
        self.adapters: tuple[str, ...] = ()
        self.max_model_len: int | None = None
        self.pool_tokens: int | None = None
        """Of KV, as the replica reports it. Nothing is held for room without it."""
        self.index = PrefixIndex(model, chain)
        self.prefills = PrefillQueue(speed)
        self.tier_speed = TierSpeed(speed)
        self.in_flight: set[Leg] = set()
        self.sequences = self.prompt_tokens = 0
        """In flight from this gateway."""
        self.foreign_sequences = self.foreign_waiting = self.foreign_tokens = 0
        """From others: the replica's gauges, less our own share."""
        self._reserved_tokens = self._inexact = self._peak_sequences = self._peak_tokens = 0
        self._speed = speed
        self._traffic = traffic

    def own_kv_tokens(self) -> int:
        return self.index.tree.active_blocks * self.index.block_size + self._reserved_tokens

    def overflow_tokens(
        self, prompt: Prompt, reserve_tokens: int, *, own_only: bool = False
    ) -> int:
        """How much of a request's KV would not fit beside what is running."""
        others = 0 if own_only else self.foreign_tokens
        if not (self.pool_tokens and (self.sequences or others)):
            return 0
        needed = self.own_kv_tokens() + others + prompt.length + self._rounded(reserve_tokens)
        over = needed - self.index.capacity_tokens
        return max(0, over - self.index.tokens_in_use(prompt)) if over > 0 else 0

    def loss_share(self) -> float:
        """What it costs to get back an evicted block, as a share of computing it.

        Not as measured: noise in that would send every new chat to one replica.
        """
        tiers = self.index.tiers_in_use()
        return TYPICAL_SHARES[tiers[0]] if tiers else 1.0

    def wait_s(self, prompt: Prompt, free_tokens: int, prefill_s: float, now_s: float) -> float:
        """The prefill queued here, leaving out any of the prompt's own first `free_tokens`."""
        seconds, speed = self.prefills.seconds(now_s), self._speed
        blocks = free_tokens // self.index.block_size
        last_key = prompt.keys[blocks - 1 : blocks]
        for other in self.prefills.queue if last_key else ():
            if other.start < free_tokens and other.keys[blocks - 1 : blocks] == last_key:
                shared_s = speed.prefill_s(other.start, free_tokens)
                seconds = max(0.0, seconds - shared_s * self.prefills.slowness(now_s))
        if self.foreign_waiting:
            length = int(self._traffic.prompt_tokens.value)
            cached = int(self._traffic.cached_tokens.value)
            seconds += self.foreign_waiting * speed.prefill_s(cached, length)
        if seconds and self.prefills.policy == "cheapest":
            return min(
                seconds, self.prefills.seconds_beside(prefill_s) + self.foreign_waiting * prefill_s
            )
        return seconds

    def begin(
        self, prompt: Prompt, now_s: float, *, streamed: bool, sequences: int, reserve_tokens: int
    ) -> Leg:
        index, reserve_tokens = self.index, self._rounded(reserve_tokens)
        cached = index.cached_tokens(prompt, now_s)
        copied = index.copied_tokens(prompt, cached, now_s)
        blocks = min(cached // index.block_size, index.tree.match(prompt.keys))
        node = index.tree.nodes.get(prompt.keys[blocks - 1]) if blocks else None
        used_s = node.used_s if node and not node.ref_count else None
        self._traffic.note_leg(prompt, cached, None if used_s is None else now_s - used_s)
        self._size_index()
        # Not this request's own reserve: it may yet be refused, and evict nothing.
        last_node = index.acquire(prompt, self._reserved_tokens + self.foreign_tokens)
        prefill = Prefill(cached, prompt.length, prompt.keys, streamed)
        if not streamed and self.announces_when_done and index.relies_on_events:
            prefill.last_key = index.last_new_key(prompt)
            prefill.shows_first_token = prefill.last_key is not None
        self.prefills.add(prefill, now_s)
        if copied:
            self.prefills.skip_timing()
        since_s = now_s if len(self.prefills.queue) == 1 and not self.foreign_waiting else None
        leg = Leg(
            self,
            prompt,
            sequences,
            reserve_tokens,
            cached,
            used_s,
            last_node,
            prefill,
            copied,
            since_s,
        )
        self.in_flight.add(leg)
        self._count(leg, 1)
        self._peak_sequences = max(self._peak_sequences, self.sequences)
        self._peak_tokens = max(self._peak_tokens, self.own_kv_tokens())
        return leg

    def in_engine_tokens(self, leg: Leg) -> int:
        """Its predicted hit, as the engine would count it."""
        scale = self._traffic.token_scale.value if leg.prompt.by_text else 1
        return int(leg.cached_tokens * scale)

    def first_token(self, leg: Leg, now_s: float) -> None:
        prefill, speed = leg.prefill, self._speed
        self.prefills.finish(prefill, now_s)
        if leg.copied and leg.unhindered_since_s is not None and speed.is_known:
            work_s = self.prefills.slowness(now_s) * speed.prefill_s(prefill.start, prefill.end)
            seconds = now_s - leg.unhindered_since_s
            self.tier_speed.learn(leg.copied, seconds, speed.fixed_s + work_s)

    def end(self, leg: Leg, now_s: float, *, served: bool, usage: Usage | None = None) -> None:
        """Release a leg's load. Must be called exactly once."""
        prompt = leg.prompt
        self.in_flight.remove(leg)
        self._count(leg, -1)
        self.prefills.discard(leg.prefill, now_s)
        self.index.release(prompt, leg.last_node, now_s, served=served)
        if usage and usage.prompt_tokens:
            self._traffic.note_usage(prompt, usage)
            if leg.last_node:
                leg.last_node.answer_end = prompt.length + usage.output_tokens
            if usage.cached_tokens is not None and leg.cached_used_s is not None:
                reported = usage.cached_tokens * prompt.length // usage.prompt_tokens
                self.index.correct(leg.cached_tokens, reported, leg.cached_used_s)

    def apply(self, event: KVEvent, now_s: float, *, is_starting: bool = False) -> None:
        """`is_starting` says that any blocks it stores are only now being computed."""
        index = self.index
        foreign = index.apply(event, now_s, has_other_keys=self._inexact > 0)
        queue, announced = self.prefills.queue, index.announced.in_pool
        one_block = max(index.block_size, index.engine_block_size)
        if self.announces_when_done:
            for prefill in [each for each in queue if each.last_key in announced]:
                self.prefills.finish(prefill, now_s)
        if not self._speed.is_known:
            # An unstreamed request shows no first token, but its blocks are announced.
            while queue and not queue[0].shows_first_token and _is_in(queue[0], announced):
                self.prefills.discard(queue[0], now_s)
        elif is_starting and foreign and foreign[1] - foreign[0] > one_block:
            # More than an answer's next block: another gateway's prefill has started.
            position = sum(_is_in(each, announced) or not each.keys for each in queue)
            self.prefills.add(Prefill(*foreign, [], False), now_s, position)

    def start_reading_gauges(self) -> None:
        """Our own share is the most that it has been between this call and `take_gauges`."""
        self._peak_sequences, self._peak_tokens = self.sequences, self.own_kv_tokens()

    def take_gauges(self, gauges: Gauges | None) -> None:
        others = max(0, gauges.running + gauges.waiting - self._peak_sequences) if gauges else 0
        self.foreign_sequences, self.foreign_waiting, self.foreign_tokens = others, 0, 0
        self._size_index()
        if gauges and others:
            self.foreign_waiting = min(others, gauges.waiting)
            held = (gauges.kv_share or 0) * self.index.capacity_tokens - self._peak_tokens
            coming = self.foreign_waiting * self._traffic.prompt_tokens.value / 2
            self.foreign_tokens = int(max(0, held) + coming)
            if self.foreign_waiting:
                self.prefills.skip_timing()

    def _count(self, leg: Leg, sign: int) -> None:
        self.sequences += sign * leg.sequences
        self.prompt_tokens += sign * leg.prompt.length
        self._reserved_tokens += sign * leg.reserve_tokens
        self._inexact += sign * bool(leg.prompt.keys and not leg.prompt.exact)

    def _rounded(self, reserve_tokens: int) -> int:
        """With a last, partly filled block. One request never claims much of the pool."""
        return min(reserve_tokens, self.index.capacity_tokens // 8) + self.index.engine_block_size

    def _size_index(self) -> None:
        pool = self.pool_tokens and round(self.pool_tokens / self._traffic.token_scale.value)
        self.index.capacity_tokens = pool or UNKNOWN_CAPACITY_TOKENS


def _is_in(prefill: Prefill, announced: dict[int, int]) -> bool:
    return bool(prefill.keys) and prefill.keys[-1] in announced

"""What a request would cost on each replica, in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmroute_gateway.routing.affinity import home_of
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Target

PREFILL_WEIGHT = 4.0
"""Wasted prefill delays its own request, and also every request that comes behind it."""
DECODE_WEIGHT = 0.04
"""Of each token of context that sequences in one batch make each other wait for."""
EVICTION_WEIGHT = 16.0
"""Of a freshly used token that would be evicted, if this traffic reused everything."""
FILL_WEIGHT = 0.5
"""Of a new token in a full cache. It sends new prompts to where there is room to grow."""
HOT_SHARERS = 3
"""A prefix that so many requests in flight share is wanted everywhere, so copying it is free."""

_FADE = 0.02
_MAX_RUNS_PRICED = 64


@dataclass(frozen=True, slots=True)
class Estimate:
    """What one request would cost on one replica."""

    target: Target
    queue: float
    """Prefill that it would wait for."""
    prefill: float
    decode: float
    """Slower decoding, for it and its batch-mates."""
    displacement: float
    """The worth of the cache that it would push out."""
    away: float
    """For leaving the home of its adapter or salt."""

    @property
    def total(self) -> float:
        return self.queue + self.prefill + self.decode + self.displacement + self.away


class CostModel:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._mean_length = self._mean_cached = 0.0
        self._gap_s: float | None = None
        """The typical time from one use of a block to the next."""

    def estimate(self, prompt: Prompt, targets: Sequence[Target], now_s: float) -> list[Estimate]:
        hot_tokens = max(target.tokens_in_use(prompt, HOT_SHARERS) for target in targets)
        home = home_of(prompt.scope, targets)
        estimates = []
        for target in targets:
            new = prompt.length - max(hot_tokens, target.cached_tokens(prompt, now_s))
            mates = len(target.in_flight)
            context = target.in_flight_tokens + mates * prompt.length
            if home is None:
                displacement = self._displacement(target, new, now_s)
            else:
                # A home is left for load, or once its adapter or salt has outgrown it.
                displacement = PREFILL_WEIGHT * self._evicted(target, new, now_s, only=prompt)
            estimates.append(
                Estimate(
                    target,
                    queue=target.queued_tokens(prompt, hot_tokens),
                    prefill=PREFILL_WEIGHT * new,
                    decode=DECODE_WEIGHT * context + mates * self._block_size,
                    displacement=displacement,
                    away=0 if home in (None, target) else new + self._block_size,
                )
            )
        return estimates

    def learn(self, prompt: Prompt, target: Target, now_s: float) -> None:
        """Note how much a request reuses, and after how long. Call before it is dispatched."""
        self._mean_length += _FADE * (prompt.length - self._mean_length)
        self._mean_cached += _FADE * (target.cached_tokens(prompt, now_s) - self._mean_cached)
        if blocks := target.history.match(prompt.keys):
            run = target.history.runs[prompt.keys[blocks - 1]]
            if not run.users and (gap_s := now_s - run.used_s) > 0:
                old_s = self._gap_s or gap_s
                self._gap_s = old_s + _FADE * (gap_s - old_s)

    def _displacement(self, target: Target, new: int, now_s: float) -> float:
        reuse = self._mean_cached / self._mean_length if self._mean_length else 0.0
        fill = 1 - target.spare_tokens() / target.capacity_tokens
        weight = max(FILL_WEIGHT, EVICTION_WEIGHT * reuse**2)
        return FILL_WEIGHT * fill * new + weight * self._evicted(target, new, now_s)

    def _evicted(self, target: Target, new: int, now_s: float, only: Prompt | None = None) -> float:
        """Tokens that `new` ones would evict, each counting less the longer it has been idle."""
        left, worth = new - target.spare_tokens(), 0.0
        for _, run in zip(range(_MAX_RUNS_PRICED), target.history.oldest_first(), strict=False):
            if left <= 0:
                break
            tokens = min(left, len(run.keys) * self._block_size)
            left -= tokens
            if only is None or run.scope == only.scope:
                age = (now_s - run.used_s) / self._gap_s if self._gap_s else 0.0
                worth += tokens / (1 + age)
        return worth

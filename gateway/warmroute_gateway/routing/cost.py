"""What a request would cost on each replica, in seconds."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from warmroute_gateway.routing.affinity import HomeFinder, hashed_choice
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.index import PrefixIndex
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.request import Ticket
from warmroute_gateway.routing.speed import PrefillSpeed
from warmroute_gateway.routing.tier_speed import Copied
from warmroute_gateway.routing.traffic import TrafficStats

PREFILL_WEIGHT = 4.0
"""Wasted prefill delays its own request, and also every request that comes behind it."""
STALL_WEIGHT = 0.08
"""Of its prefill, for each running request that it holds up, if this traffic reused everything."""
DECODE_WEIGHT = 0.04
"""In tokens of prefill, for each token of context that batch-mates make each other wait for."""
OVERFLOW_WEIGHT = 0.6
"""In tokens of prefill, for each token of KV that would have to be freed first."""
IMPATIENCE = 0.5
"""Of the time that it has been held, for waiting on for room while a replica is idle."""
EVICTION_WEIGHT = 70.0
"""Of the prefill of freshly used blocks that it would evict, if this traffic reused everything."""
CROWDING_WEIGHT = 12.0
"""Of the prefill of any blocks that it would evict, if it has itself been crowded out."""
FILL_WEIGHT = 0.3
"""Of a new token in the fullest cache. It sends new prompts to where there is room to grow."""
HOT_SHARERS = 3
"""A prefix that so many requests in flight share is wanted everywhere, so copying it is free."""
GAP_SHARE = 0.3
"""An idle block keeps a quarter of its worth after this share of the typical gap between uses."""

_MAX_NODES_PRICED = 64
_SPEED_NOISE = 1.25


class Estimate(NamedTuple):
    """What one request would cost on one replica."""

    total_s: float
    endpoint: Endpoint
    wait_s: float
    """For the prefill that is queued there."""
    prefill_s: float
    overflow_tokens: int
    new_tokens: int
    cached_tokens: int
    copied: Copied
    copy_s: float


class CostModel:
    def __init__(self, speed: PrefillSpeed, traffic: TrafficStats) -> None:
        self._speed = speed
        self._traffic = traffic
        self._homes = HomeFinder()

    def cheapest(self, ticket: Ticket, endpoints: Sequence[Endpoint], now_s: float) -> Estimate:
        """A tie goes to the earliest of `endpoints`."""
        return self._price(ticket, endpoints, now_s, is_real=True)[-1]

    def compare(
        self, ticket: Ticket, endpoints: Sequence[Endpoint], now_s: float
    ) -> list[Estimate]:
        """For every one of `endpoints`, cheapest first. Nothing is changed."""
        return sorted(self._price(ticket, endpoints, now_s, is_real=False), key=lambda e: e.total_s)

    def _price(
        self, ticket: Ticket, endpoints: Sequence[Endpoint], now_s: float, *, is_real: bool
    ) -> list[Estimate]:
        """For a real request, each is cheaper than the last, and the others are left out."""
        speed, hits = self._speed, ticket.match(endpoints, now_s)
        hot_tokens = _hot_tokens(ticket, endpoints, hits)
        homes = self._homes if is_real else self._homes.only(ticket.prompt.scope)
        home = homes.home_of(ticket, endpoints, max(hits))
        preferred = home or hashed_choice(ticket, endpoints, max(hits))
        options = []
        for place, (endpoint, cached) in enumerate(zip(endpoints, hits, strict=True)):
            length = ticket.prompt_for(endpoint).length
            start = min(max(cached, hot_tokens), length)
            prefill_s = speed.prefill_s(start, length)
            if not home or home.in_flight:  # an idle home is kept, even if it is slower
                prefill_s *= _beyond_noise(endpoint.prefills.slowness(now_s))
            options.append((prefill_s, place, start))

        # If it was evicted while there is empty room, then what it would evict is wanted too.
        is_crowded_out = ticket.was_evicted(max(hits)) and any(
            endpoint.index.spare_tokens() >= ticket.prompt.length for endpoint in endpoints
        )
        fullest = max(endpoint.index.fill() for endpoint in endpoints) or 1.0

        estimates, bound_s = [], math.inf
        for prefill_s, place, start in sorted(options):
            if PREFILL_WEIGHT * prefill_s >= bound_s:
                break  # the other terms can only add to that
            endpoint = endpoints[place]
            prompt, index = ticket.prompt_for(endpoint), endpoint.index
            wait_s = endpoint.wait_s(prompt, min(hot_tokens, start), prefill_s, now_s)
            copied = index.copied_tokens(prompt, hits[place], now_s)
            copy_s = endpoint.tier_speed.seconds(copied) if copied else 0.0
            overflow = endpoint.overflow_tokens(prompt, ticket.reserve_tokens)
            new_tokens = prompt.length - start
            total_s = (
                wait_s
                + copy_s
                + PREFILL_WEIGHT * prefill_s
                + self._decode_s(endpoint, prompt, prefill_s)
                + OVERFLOW_WEIGHT * speed.token_s * overflow
            )
            if overflow and any(not (t.sequences or t.foreign_sequences) for t in endpoints):
                total_s += IMPATIENCE * (now_s - ticket.arrival_s)
            if preferred not in (None, endpoint):
                total_s += prefill_s + speed.token_s * index.block_size
            if total_s >= bound_s:
                continue
            if not home:
                total_s += speed.token_s * FILL_WEIGHT * new_tokens * index.fill() / fullest
                if (evicted := new_tokens + sum(copied.values()) - index.spare_tokens()) > 0:
                    lost_tokens = self._worth_tokens(index, evicted, now_s)
                    lost_tokens += CROWDING_WEIGHT * evicted if is_crowded_out else 0
                    total_s += speed.token_s * endpoint.loss_share() * lost_tokens
            if total_s < bound_s:
                parts = wait_s, prefill_s, overflow, new_tokens, hits[place], copied, copy_s
                estimates.append(Estimate(total_s, endpoint, *parts))
                bound_s = total_s if is_real else math.inf
        return estimates

    def _decode_s(self, endpoint: Endpoint, prompt: Prompt, prefill_s: float) -> float:
        mates = endpoint.sequences + endpoint.foreign_sequences
        context = endpoint.prompt_tokens + endpoint.foreign_tokens + mates * prompt.length
        tokens = DECODE_WEIGHT * context + mates * endpoint.index.block_size
        return (
            STALL_WEIGHT * self._traffic.reuse**2 * mates * prefill_s + self._speed.token_s * tokens
        )

    def _worth_tokens(self, index: PrefixIndex, evicted: int, now_s: float) -> float:
        """What the cache's oldest `evicted` tokens are worth, in tokens of prefill."""
        worth, fade_s = 0.0, GAP_SHARE * self._traffic.gap_s
        for node in itertools.islice(index.tree.oldest_first(), _MAX_NODES_PRICED):
            if evicted <= 0:
                break
            tokens = min(evicted, len(node.keys) * index.block_size)
            evicted -= tokens
            if not node.has_moved:
                worth += tokens / (1 + (now_s - node.used_s) / fade_s) ** 2 if fade_s else tokens
        return worth * max(FILL_WEIGHT, EVICTION_WEIGHT * self._traffic.reuse**2)


def _beyond_noise(slowness: float) -> float:
    """Replicas that are alike must look alike, or chance would outweigh a short cached prefix."""
    return max(1.0, slowness / _SPEED_NOISE) if slowness > 1 else min(1.0, slowness * _SPEED_NOISE)


def _hot_tokens(ticket: Ticket, endpoints: Sequence[Endpoint], hits: list[int]) -> int:
    """The prompt's longest cached prefix, if that is in demand. Otherwise, zero."""
    longest = max(hits)
    for endpoint, cached in zip(endpoints, hits, strict=True):
        if longest and cached == longest and len(endpoint.in_flight) >= HOT_SHARERS:
            in_use = endpoint.index.tokens_in_use(ticket.prompt_for(endpoint), HOT_SHARERS)
            if in_use >= longest - endpoint.index.block_size:
                return min(in_use, longest)
    return 0

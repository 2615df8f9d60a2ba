"""Gathers the facts that the cost's terms read, and adds the terms up for each endpoint."""

import math

from warmroute_core.events import Tier
from warmroute_gateway.routing.affinity import HomeFinder, hashed_choice
from warmroute_gateway.routing.endpoint import Candidates
from warmroute_gateway.routing.pulls import Holder
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.terms import TERMS, CostContext, Estimate, least_cost_s
from warmroute_gateway.routing.traffic import TrafficStats

HOT_SHARERS = 3
"""A prefix that so many requests in flight share is wanted everywhere, so counts as cached."""
_SPEED_NOISE = 1.25


class CostModel:
    def __init__(self, traffic: TrafficStats) -> None:
        self._traffic = traffic
        self.homes = HomeFinder()

    def estimates(
        self,
        entry: QueueEntry,
        candidates: Candidates,
        now_s: float,
        *,
        holder: Holder | None = None,
        is_prefilled: bool = False,
        dry_run: bool = False,
    ) -> list[Estimate]:
        """The cheapest comes first, and a tie goes to the earlier candidate.

        Each may pull from `holder`, or, if it `is_prefilled`, is given all that it lacks.
        A dry run prices every candidate and changes nothing. A real one skips those that lose.
        """
        request = entry.request
        context = self._context(request, candidates, now_s, dry_run=dry_run)
        hot_tokens, options = _hot_tokens(request, candidates), []
        for order, (endpoint, cached) in enumerate(candidates.items()):
            prompt = request.prompt_for(endpoint)
            if is_prefilled:
                cached = prompt.length
            elif holder and (pull := holder.pull_to(endpoint, cached, self._traffic.speed)):
                cached = pull.tokens
            start = min(max(cached, hot_tokens), prompt.length)
            prefill_s = self._traffic.speed.prefill_s(start, prompt.length)
            if not context.home or context.home.in_flight:  # an idle home is kept, even if slower
                prefill_s *= _beyond_noise(endpoint.prefills.slowness(now_s))
            least_s = least_cost_s(endpoint, prefill_s, context)
            options.append((least_s, order, prefill_s, endpoint, prompt, start, cached))

        estimates, bound_s = [], math.inf
        for least_s, _, prefill_s, endpoint, prompt, start, cached in sorted(options):
            if least_s >= bound_s:
                break  # it has lost, and so have all the rest
            wait_s = endpoint.wait_s(prompt, min(hot_tokens, start), prefill_s, now_s)
            copied = endpoint.index.copied_tokens(prompt, candidates[endpoint], now_s)
            if pulled := cached - candidates[endpoint]:
                copied[Tier.PEER] = pulled
            overflow = endpoint.overflow_tokens(prompt, entry.reserve_tokens)
            new_tokens = prompt.length - start
            here = Estimate(endpoint, prompt, new_tokens, prefill_s, wait_s, copied, overflow)
            for term in TERMS:
                here.total_s += (seconds := term(here, context))
                if dry_run:
                    here.terms_s[term.__name__] = seconds
                if here.total_s >= bound_s:
                    break
            else:
                estimates.append(here)
                bound_s = math.inf if dry_run else here.total_s
        return sorted(estimates, key=lambda each: each.total_s)

    def _context(
        self, request: RouteRequest, candidates: Candidates, now_s: float, *, dry_run: bool
    ) -> CostContext:
        home, length = self.homes.home_of(request, candidates, dry_run), request.prompt.length
        return CostContext(
            request,
            candidates,
            self._traffic,
            now_s,
            self._traffic.speed.token_s,
            self._traffic.reuse_share**2,
            home,
            preferred=home or hashed_choice(request, candidates),
            fullest=max([each.index.fill() for each in candidates]) or 1.0,
            is_crowded_out=request.was_evicted(max(candidates.values()))
            and any(each.index.spare_tokens() >= length for each in candidates),
        )


def _beyond_noise(slowness: float) -> float:
    """Replicas that are alike must look alike, or chance would outweigh a short cached prefix."""
    if slowness > _SPEED_NOISE:
        return slowness / _SPEED_NOISE
    return 1.0 if slowness * _SPEED_NOISE > 1 else slowness * _SPEED_NOISE


def _hot_tokens(request: RouteRequest, candidates: Candidates) -> int:
    """The prompt's longest cached prefix, if that is in demand. Otherwise, zero."""
    longest = max(candidates.values())
    for endpoint, cached in candidates.items():
        if longest and cached == longest and len(endpoint.in_flight) >= HOT_SHARERS:
            in_use = endpoint.index.tokens_in_use(request.prompt_for(endpoint), HOT_SHARERS)
            if in_use >= longest - endpoint.index.block_size:
                return min(in_use, longest)
    return 0

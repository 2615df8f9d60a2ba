"""Whether a request's prompt is computed on a prefill replica, and then on which pair."""

import math
from collections.abc import Collection

from warmroute_gateway.routing.cost import CostModel
from warmroute_gateway.routing.eligibility import able_to_serve, is_too_long
from warmroute_gateway.routing.endpoint import Candidates, Endpoint
from warmroute_gateway.routing.pulls import Holder
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import RouteRequest, Splitting
from warmroute_gateway.routing.shortlist import look_up
from warmroute_gateway.routing.terms import Estimate

LONG_TOKENS = 512
"""Where times are not known or not used, a prompt with so many to compute is split."""
HOLD_UP_WEIGHT = 0.5
"""Of a prefill that holds up one running answer. It grows with the root of their number: in full,
their delay would outweigh any wait for a first token."""


class Splitter:
    def __init__(self, costs: CostModel) -> None:
        self.endpoints: list[Endpoint] = []
        """The prefill replicas'. The one chosen longest ago comes first."""
        self.is_on = False
        """From when the fleet first has one."""
        self._costs = costs

    def narrow(self, request: RouteRequest, candidates: Candidates, now_s: float) -> Candidates:
        """Less any that could not serve it for want of a prefill replica. With no others, those."""
        able = able_to_serve(request, self.endpoints)
        if request.splitting is not Splitting.NEVER:
            candidates = {
                each: cached_tokens
                for each, cached_tokens in candidates.items()
                if not each.replica.kv.must_split or _partners(each, able)
            }
        return candidates or look_up(
            request, (e for e in able if not e.replica.kv.must_split), now_s
        )

    def decide(
        self,
        entry: QueueEntry,
        unsplit: Estimate,
        candidates: Candidates,
        holder: Holder | None,
        now_s: float,
        *,
        by_cost: bool,
    ) -> Estimate:
        """Sets `entry.split`, and gives the estimate of the endpoint that it has to wait for."""
        request, here = entry.request, unsplit.endpoint
        entry.split, is_required = None, here.replica.kv.must_split
        if request.splitting is Splitting.NEVER or here.replica.is_prefill:
            return unsplit
        may_pay = by_cost or unsplit.new_tokens >= LONG_TOKENS
        is_wanted = request.splitting is Splitting.IF_CHEAPER and may_pay
        if not (is_required or (is_wanted and not is_too_long(request, here))):
            return unsplit
        able = able_to_serve(request, self.endpoints)
        if not (decoders := {e: n for e, n in candidates.items() if _partners(e, able)}):
            return unsplit
        decode = self._costs.estimates(entry, decoders, now_s, is_prefilled=True)[0]
        prefillers = look_up(request, _partners(decode.endpoint, able), now_s)
        prefill = self._costs.estimates(entry, prefillers, now_s, holder=holder)[0]
        # One that has been held for a prefill replica grows readier to do without.
        waited_s = now_s - request.arrived_at if prefill.wait_s else 0.0
        if (
            by_cost
            and not is_required
            and _split_s(prefill, decode) + waited_s >= _unsplit_s(unsplit)
        ):
            return unsplit
        entry.split = prefill.endpoint, decode.endpoint
        return decode if decode.overflow_tokens else prefill


def _partners(decoder: Endpoint, prefillers: Collection[Endpoint]) -> list[Endpoint]:
    if decoder.replica.kv.pulls and not decoder.index.is_subscribed:
        return []  # it has another secret, and would ignore the peer
    return [each for each in prefillers if decoder.replica.kv.matches(each.replica.kv)]


def _first_token_s(here: Estimate) -> float:
    return here.wait_s + here.endpoint.tier_speed.seconds(here.copied) + here.prefill_s


def _unsplit_s(here: Estimate) -> float:
    stall_s = HOLD_UP_WEIGHT * math.sqrt(here.endpoint.all_sequences) * here.prefill_s
    return _first_token_s(here) + stall_s


def _split_s(prefill: Estimate, decode: Estimate) -> float:
    return _first_token_s(prefill) + decode.endpoint.transfer_s(sum(decode.copied.values()))

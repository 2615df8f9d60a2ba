"""Decides where each request to one model goes, and when.

A request that waits in an engine's first-come queue waits behind whatever is there, and can lose
its cached prefix meanwhile. So under `auto` it waits here instead, where the choice can still
change and the cheapest can go first.
"""

import bisect
import math
from operator import attrgetter
from typing import NamedTuple

from warmroute_core.chain import HashChain
from warmroute_gateway.routing.cost import CostModel, Estimate
from warmroute_gateway.routing.eligibility import able_to_serve, is_too_long
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.fairness import Fairness
from warmroute_gateway.routing.policies import PLAIN_POLICIES, least_loaded
from warmroute_gateway.routing.recent import Placement, RecentPrefixes
from warmroute_gateway.routing.request import Ticket
from warmroute_gateway.routing.slow_start import SlowStart
from warmroute_gateway.routing.speed import PrefillSpeed
from warmroute_gateway.routing.traffic import TrafficStats

AGEING = 0.03
"""Seconds of prefill that a held request is forgiven for each second that it has waited."""
LEAD_FIXED, LEAD_TYPICAL = 1.5, 0.25
"""A replica gets its next request when its queue is down to so many fixed times and typical
prefills. The first keeps short prompts batched; the second hides the trip from here."""
REVIEW_TYPICAL = 1.0
"""A held request's choice is made again after so many typical prefills, at the latest."""
BACKFILL_TYPICAL = 20.0
"""After so many typical prefills, a request that waits for room has the room kept for it."""
COURTESY_TYPICAL = 80.0
"""For so many typical prefills, a request waits for load that is not this gateway's."""
OUTPUT_RESERVE = 1.5
"""KV set aside for each answer, in typical answers."""
_REVIEWS_PER_OPENING = 2
_SHORTEST_REVIEW_S, _LONGEST_REVIEW_S = 0.005, 0.25
_RECENT_FLEETS = 8
"""How many times the fleet's capacity the memory of past prompts covers."""
_MAX_ESTIMATES = 512
"""For one pass over the held requests, so that a long queue never stalls the event loop."""

_by_rank, _by_arrival = attrgetter("rank"), attrgetter("arrival_s")


class Preview(NamedTuple):
    endpoint: Endpoint | None
    is_held: bool
    estimates: list[Estimate]


class Router:
    def __init__(self, model: str, chain: HashChain, policy: str) -> None:
        self.endpoints: list[Endpoint] = []
        """The one chosen longest ago comes first."""
        self.speed, self.traffic = PrefillSpeed(), TrafficStats()
        self.held: list[Ticket] = []
        """Cheapest first, allowing for age."""
        self.held_bytes = 0
        self.holds = True
        """False while the gateway is stopping."""
        self._fairness, self._slow_start = Fairness(), SlowStart()
        self._model = model
        self._chain = chain
        self._recent = RecentPrefixes()
        self._was_busy: set[Endpoint] = set()
        self._score = PLAIN_POLICIES.get(policy)
        self._costs = CostModel(self.speed, self.traffic)

    def add_endpoint(self, name: str) -> Endpoint:
        self.endpoints.append(Endpoint(name, self._model, self._chain, self.speed, self.traffic))
        return self.endpoints[-1]

    def set_healthy(self, endpoint: Endpoint, healthy: bool) -> None:
        endpoint.healthy = healthy
        if healthy:
            self._slow_start.begin(endpoint)

    def has_candidate(self, ticket: Ticket) -> bool:
        return bool(able_to_serve(ticket, self.endpoints))

    def least_deserving(self) -> Ticket:
        """The held request to turn away when too many are: the newest of the greediest tenant."""
        flow = self._fairness.greediest()
        return max((each for each in self.held if each.flow is flow), key=_by_arrival)

    def capacity_tokens(self) -> int:
        return sum([endpoint.index.capacity_tokens for endpoint in self.endpoints])

    def typical_prefill_s(self) -> float:
        traffic = self.traffic
        return self.speed.prefill_s(
            int(traffic.cached_tokens.value), int(traffic.prompt_tokens.value)
        )

    def lead_s(self) -> float:
        """How short a replica's prefill queue must be before it is sent another request."""
        if not (self.speed.is_known and self.holds):
            return math.inf
        # The less a prefix ties requests to a replica, the more is gained by choosing late.
        typical = LEAD_TYPICAL * self.traffic.reuse**2
        return LEAD_FIXED * self.speed.fixed_s + typical * self.typical_prefill_s()

    def review_delay_s(self) -> float:
        """When `release` is due even with no news: an unstreamed prefill ends unannounced."""
        return min(_LONGEST_REVIEW_S, max(_SHORTEST_REVIEW_S, self.lead_s()))

    def has_foreign_load(self) -> bool:
        """Whether something else is sending to these replicas too."""
        return any(endpoint.foreign_sequences for endpoint in self.endpoints)

    def submit(self, ticket: Ticket, now_s: float) -> bool:
        """Decide at once if that is possible. False if the request is now held."""
        ticket.leg = None
        candidates = self._candidates(ticket, now_s)
        if not candidates:
            return True
        if ticket.prompt.length and not ticket.placement:
            self._note_arrival(ticket)
        if endpoint := self._plain_choice(ticket, candidates, now_s):
            ticket.match(candidates, now_s)
            self._send(ticket, endpoint, now_s)
            return True
        best = self._estimate(ticket, candidates, now_s)
        if self._goes_at_once(ticket, best, now_s):
            self._send(ticket, best.endpoint, now_s)
            return True
        self._await(ticket, best, now_s)
        bisect.insort(self.held, ticket, key=_by_rank)
        self.held_bytes += ticket.size_bytes
        self._fairness.enter(ticket)
        return False

    def preview(self, ticket: Ticket, now_s: float) -> Preview:
        """What `submit` would do. Only the ticket is changed."""
        self._size_up(ticket)
        if not (candidates := self._candidates(ticket, now_s)):
            return Preview(None, False, [])
        estimates = self._costs.compare(ticket, candidates, now_s)
        if endpoint := self._plain_choice(ticket, candidates, now_s):
            return Preview(endpoint, False, estimates)
        best = self._costs.compare(ticket, self._narrow(ticket, candidates), now_s)[0]
        return Preview(best.endpoint, not self._goes_at_once(ticket, best, now_s), estimates)

    def longest_hold_s(self, now_s: float) -> float:
        return now_s - min(map(_by_arrival, self.held)) if self.held else 0.0

    def withdraw(self, ticket: Ticket) -> None:
        """Take a request out of the queue, if it is there."""
        if ticket.awaited:
            self.held.remove(ticket)
            self._leave(ticket)

    def release(self, now_s: float) -> list[Ticket]:
        """Decide the held requests that can be. Call it whenever a replica's state has changed."""
        decided, estimates = [], 0
        lead_s, patience_s = self.lead_s(), BACKFILL_TYPICAL * self.typical_prefill_s()
        busy = {t for t in self.endpoints if t.healthy and t.prefills.seconds(now_s) > lead_s}
        reserved: set[Endpoint] = set()
        # A replica that has just come free may suit those at the front better than their own.
        reviews = _REVIEWS_PER_OPENING * len(self._was_busy - busy)
        is_contested = self._fairness.is_contested
        for ticket in self._fairness.in_turn(self.held) if is_contested else self.held:
            awaited = ticket.awaited
            is_stuck = awaited in reserved or (awaited in busy and _waits_here(ticket, awaited))
            if is_stuck:
                is_due = reviews > 0 or now_s >= ticket.review_s
                if not is_due or estimates >= _MAX_ESTIMATES:
                    continue
                reviews -= 1
            if estimates >= 2 * _MAX_ESTIMATES:
                break
            candidates = self._candidates(ticket, now_s)
            estimates += len(candidates)
            if not candidates:
                decided.append(ticket)
                continue
            best = self._estimate(ticket, candidates, now_s)
            endpoint = best.endpoint
            if endpoint in reserved or not self._can_start(ticket, best, now_s):
                self._await(ticket, best, now_s)
                # Smaller requests may slip past one that needs room, but not for ever.
                has_waited = not self.speed.is_known or now_s - ticket.arrival_s >= patience_s
                if has_waited or is_contested or not best.overflow_tokens:
                    reserved.add(endpoint)
            else:
                self._send(ticket, endpoint, now_s)
                decided.append(ticket)
                if endpoint.prefills.seconds(now_s) > lead_s:
                    busy.add(endpoint)
        self._was_busy = busy
        for ticket in decided:
            self._leave(ticket)
        if estimates or decided:
            self.held = sorted((each for each in self.held if each.awaited), key=_by_rank)
        return decided

    def _plain_choice(
        self, ticket: Ticket, endpoints: list[Endpoint], now_s: float
    ) -> Endpoint | None:
        """None if the choice goes by cost."""
        if score := self._score or (None if ticket.prompt.length else least_loaded):
            return min(endpoints, key=lambda each: score(ticket.prompt_for(each), each, now_s))
        return None

    def _estimate(self, ticket: Ticket, candidates: list[Endpoint], now_s: float) -> Estimate:
        narrowed = self._narrow(ticket, candidates)
        best = self._costs.cheapest(ticket, narrowed, now_s)
        ticket.new_tokens = best.new_tokens
        if narrowed is not candidates:
            ticket.match(candidates, now_s)
        return best

    def _narrow(self, ticket: Ticket, candidates: list[Endpoint]) -> list[Endpoint]:
        if not self._is_careful(ticket):
            return candidates
        return [each for each in candidates if not _shows_prefill(each)] or candidates

    def _goes_at_once(self, ticket: Ticket, best: Estimate, now_s: float) -> bool:
        is_contested = any(each.awaited is best.endpoint for each in self.held)
        can_start = not is_contested and self._can_start(ticket, best, now_s)
        return can_start or is_too_long(ticket, best.endpoint)

    def _is_careful(self, ticket: Ticket) -> bool:
        """Until speeds are known, tenants send one prefill at a time.

        A flood that had all gone to the engines' queues could not be shared out any more.
        """
        return ticket.flow is not None and not self.speed.is_known

    def _can_start(self, ticket: Ticket, best: Estimate, now_s: float) -> bool:
        endpoint, lead_s = best.endpoint, self.lead_s()
        if not self.holds:
            return True
        if self._is_careful(ticket) and _shows_prefill(endpoint):
            return False
        if not best.overflow_tokens and (
            best.wait_s <= lead_s or not _waits_here(ticket, endpoint)
        ):
            return True
        # Other senders may never leave a gap, so in the end it queues with them.
        if not endpoint.foreign_sequences:
            return False
        return (
            now_s - ticket.arrival_s > COURTESY_TYPICAL * self.typical_prefill_s()
            and not _shows_prefill(endpoint)
            and not endpoint.overflow_tokens(
                ticket.prompt_for(endpoint), ticket.reserve_tokens, own_only=True
            )
        )

    def _note_arrival(self, ticket: Ticket) -> None:
        self._size_up(ticket)
        capacity = self.capacity_tokens() // self._chain.block_size
        ticket.placement = Placement(ticket.computed_tokens)
        self._recent.remember(ticket.prompt.keys, ticket.placement, _RECENT_FLEETS * capacity)
        self.traffic.seen_tokens.add(ticket.seen_tokens)

    def _size_up(self, ticket: Ticket) -> None:
        answer_tokens = int(OUTPUT_RESERVE * self.traffic.output_tokens.value)
        ticket.reserve_tokens = ticket.sequences * min(answer_tokens, ticket.max_tokens or 2**31)
        seen_blocks, ticket.previous = self._recent.match(ticket.prompt.keys)
        ticket.seen_tokens = seen_blocks * self._chain.block_size

    def _await(self, ticket: Ticket, best: Estimate, now_s: float) -> None:
        ticket.awaited = best.endpoint
        priority = ticket.priority if best.endpoint.prefills.policy == "priority" else 0
        ticket.rank = priority, best.prefill_s + AGEING * ticket.arrival_s
        ticket.review_s = now_s + REVIEW_TYPICAL * self.typical_prefill_s()

    def _leave(self, ticket: Ticket) -> None:
        ticket.awaited = None
        self.held_bytes -= ticket.size_bytes
        self._fairness.leave(ticket)

    def _send(self, ticket: Ticket, endpoint: Endpoint, now_s: float) -> None:
        prompt = ticket.prompt_for(endpoint)
        self.endpoints.remove(endpoint)
        for other in self.endpoints:
            other.index.tree.note_move(prompt.keys)
        self.endpoints.append(endpoint)
        if ticket.placement:
            ticket.placement.went_to(endpoint, ticket.prompt.length)
        self._fairness.charge(ticket)
        self._slow_start.note_leg(endpoint, self.endpoints)
        ticket.leg = endpoint.begin(
            prompt,
            now_s,
            streamed=ticket.streamed,
            sequences=ticket.sequences,
            reserve_tokens=ticket.reserve_tokens,
        )

    def _candidates(self, ticket: Ticket, now_s: float) -> list[Endpoint]:
        return self._slow_start.narrow(ticket, able_to_serve(ticket, self.endpoints), now_s)


def _waits_here(ticket: Ticket, endpoint: Endpoint) -> bool:
    """A replica that orders its own queue does that better, but knows nothing of tenants."""
    return endpoint.prefills.is_first_come or ticket.flow is not None


def _shows_prefill(endpoint: Endpoint) -> bool:
    """Whether it has a prefill of ours whose end we will see."""
    return any(each.shows_first_token for each in endpoint.prefills.queue)

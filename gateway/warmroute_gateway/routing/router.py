"""Decides where each request to one model goes, and when.

A request that waits in an engine's first-come queue waits behind whatever is there, and can lose
its cached prefix meanwhile. So under `auto` it waits here instead, where the choice can still
change and the cheapest can go first.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from warmroute_core.chain import HashChain
from warmroute_gateway.routing.batch import BatchRouter
from warmroute_gateway.routing.cost import CostModel
from warmroute_gateway.routing.eligibility import able_to_serve, is_too_long
from warmroute_gateway.routing.endpoint import Candidates, Endpoint, Plan, Pull, ReplicaState
from warmroute_gateway.routing.index import PrefixIndex
from warmroute_gateway.routing.legs import acquire_answer, acquire_prefill
from warmroute_gateway.routing.policies import PLAIN_POLICIES, least_loaded
from warmroute_gateway.routing.pulls import Holder, HolderFinder
from warmroute_gateway.routing.queue import MAX_ESTIMATES, FairQueue, QueueEntry
from warmroute_gateway.routing.recent import RecentPrefixes
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.shortlist import Shortlist, look_up
from warmroute_gateway.routing.slow_start import SlowStart
from warmroute_gateway.routing.split import Splitter
from warmroute_gateway.routing.terms import Estimate
from warmroute_gateway.routing.traffic import TrafficStats

LEAD_FIXED, LEAD_PREFILLS = 1.5, 0.25
"""A replica gets its next request when its queue is down to so many fixed times and typical
prefills. The first keeps short prompts batched; the second hides the trip from here."""
REVIEW_PREFILLS = 1.0
"""A held request's choice is made again after so many typical prefills, at the latest."""
BACKFILL_PREFILLS = 20.0
"""After so many typical prefills, a request that waits for room has the room kept for it."""
FOREIGN_WAIT_PREFILLS = 80.0
"""For so many typical prefills, a request waits for load that is not this gateway's."""
OVERDUE_SHARE = 0.9
"""After this share of the longest hold, a request is passed over by no later one."""
OUTPUT_RESERVE = 1.5
"""KV set aside for each answer, in typical answers."""
_REVIEWS_PER_OPENING = 2
_FREED_KEPT = 2
_SHORTEST_REVIEW_S, _LONGEST_REVIEW_S = 0.005, 0.25
_MAX_ESTIMATES_FOR_REVIEWS = MAX_ESTIMATES // 2


class Preview(NamedTuple):
    endpoint: Endpoint | None
    is_held: bool
    candidates: Candidates
    estimates: list[Estimate]
    prefill: Endpoint | None = None
    pull: Pull | None = None


class Router:
    def __init__(self, model: str, chain: HashChain, policy: str) -> None:
        self.endpoints: list[Endpoint] = []
        """All but those of prefill replicas. The one chosen longest ago comes first."""
        self.traffic, self.queue, self.slow_start = TrafficStats(), FairQueue(), SlowStart()
        self.batch = BatchRouter(self)
        self.speed = self.traffic.speed
        self.policy = policy
        self.holds = True
        """False while the gateway is stopping."""
        self.held_s = math.inf
        """The longest that a request may be held. Whoever calls `route` enforces it."""
        self.wake: Callable[[], None] = lambda: None
        """Called when an endpoint has changed. `AsyncRouter` sets it, to call `route_held` soon."""
        self._model = model
        self._chain = chain
        self._recent = RecentPrefixes(chain.block_size)
        self._was_busy: set[Endpoint] = set()
        self._costs = CostModel(self.traffic)
        self.splitter = Splitter(self._costs)
        self.holders = HolderFinder(self.splitter.endpoints)
        self._freed: deque[Endpoint] = deque(maxlen=_FREED_KEPT)
        self._shortlist = Shortlist(self.endpoints, self._freed, chain.block_size)

    @property
    def all_endpoints(self) -> list[Endpoint]:
        return self.endpoints + self.splitter.endpoints

    def add(self, endpoint: Endpoint) -> None:
        self.holders.is_on |= endpoint.replica.kv.pulls
        if endpoint.replica.is_prefill:
            self.splitter.endpoints.append(endpoint)
            self.splitter.is_on = True
            return
        self.endpoints.append(endpoint)
        endpoint.on_freed = self._freed.append
        self._shortlist.note_added(endpoint)
        self._costs.homes.deals_adapters = not self._shortlist.is_on

    def remove(self, endpoint: Endpoint) -> None:
        self._list_of(endpoint).remove(endpoint)
        self.slow_start.forget(endpoint)
        if not endpoint.replica.is_prefill:
            self._shortlist.note_removed(endpoint)

    def route(self, request: RouteRequest, now_s: float) -> Plan | QueueEntry | None:
        """A plan, or its entry in the queue if it has to wait, or None if nothing can serve it."""
        if not (candidates := self.candidates(request, now_s)):
            return None
        if request.prompt.length and not request.history.placement:
            self._recent.look_up(request.prompt.keys, request.history)
            self._recent.remember(
                request.prompt.keys, request.history, self._shortlist.capacity_tokens
            )
            self.traffic.seen_tokens.add(request.history.seen_tokens)
        entry = self._new_entry(request)
        if request.is_batch:
            best, can_start = self.batch.choose(entry, candidates, now_s)
            if (can_start and not self.batch.queue.entries) or is_too_long(request, best.endpoint):
                return self.plan(entry, best.endpoint, candidates, now_s)
            self.batch.queue.hold(entry, best.endpoint, best.prefill_s)
            return entry
        if endpoint := self._plain_choice(request, candidates):
            if self.splitter.is_on:
                self.best_of(entry, candidates, now_s)
            return self.plan(entry, endpoint, candidates, now_s)
        best = self._cheapest(entry, candidates, now_s)
        if self._goes_at_once(entry, best, now_s):
            return self.plan(entry, best.endpoint, candidates, now_s)
        self._hold(entry, best, now_s)
        return entry

    @property
    def held_requests(self) -> int:
        return len(self.queue.entries) + len(self.batch.queue.entries)

    def cancel(self, entry: QueueEntry) -> None:
        """Nothing happens if it is no longer held."""
        (self.batch.queue if entry in self.batch.queue.entries else self.queue).remove(entry)

    def shed(self, limit_bytes: float) -> QueueEntry | None:
        """Cancel one request, if those that are held take more than that. Batch ones go first."""
        if self.queue.size_bytes + self.batch.queue.size_bytes <= limit_bytes:
            return None
        queue = self.batch.queue if self.batch.queue.entries else self.queue
        queue.remove(entry := queue.first_to_shed())
        return entry

    def route_held(self, now_s: float) -> list[QueueEntry]:
        """Give the entries that have left the queue, each with its `plan` if it can be served."""
        if not self.batch.queue.entries:
            return self._route_interactive(now_s)
        self.batch.queue.mark_overdue(now_s - OVERDUE_SHARE * self.held_s)
        self.batch.promote_due(now_s)
        return self._route_interactive(now_s) + self.batch.route_held(now_s)

    def _route_interactive(self, now_s: float) -> list[QueueEntry]:
        self.queue.mark_overdue(now_s - OVERDUE_SHARE * self.held_s)
        decided = []
        lead_s = self.lead_s()
        busy = {e for e in self.all_endpoints if e.healthy and e.prefills.seconds(now_s) > lead_s}
        reserved: set[Endpoint] = set()
        # A replica that has just come free may suit those at the front better than their own.
        reviews, estimates = _REVIEWS_PER_OPENING * len(self._was_busy - busy), 0
        for entry in self.queue.fronts_in_turn():
            request, awaited = entry.request, entry.awaited
            if awaited in reserved or (awaited in busy and _waits_at_gateway(request, awaited)):
                is_due = reviews > 0 or now_s >= entry.review_at
                if not is_due or estimates >= _MAX_ESTIMATES_FOR_REVIEWS:
                    continue
                reviews -= 1
            if estimates >= MAX_ESTIMATES:
                break
            if not (candidates := self.candidates(request, now_s)):
                decided.append(entry)
                continue
            estimates += len(candidates)
            best = self._cheapest(entry, candidates, now_s)
            endpoint = best.endpoint
            if endpoint in reserved or not self._can_start(entry, best, now_s):
                self._hold(entry, best, now_s)
                if entry.is_overdue or self._keeps_its_place(request, best, now_s):
                    reserved.add(endpoint)
            else:
                entry.plan = self.plan(entry, endpoint, candidates, now_s)
                decided.append(entry)
                if endpoint.prefills.seconds(now_s) > lead_s:
                    busy.add(endpoint)
        self._was_busy = busy
        self.queue.remove(*decided)
        return decided

    def preview(self, request: RouteRequest, now_s: float) -> Preview:
        """What `route` would do. Only the request's `history` is changed."""
        self._recent.look_up(request.prompt.keys, request.history)
        if not (candidates := self.candidates(request, now_s)):
            return Preview(None, False, {}, [])
        entry = self._new_entry(request)
        shown = candidates
        if self._shortlist.is_on:
            shown = candidates | look_up(request, able_to_serve(request, self.endpoints), now_s)
        holder = self._holder(request, candidates, now_s)
        priced = holder if self.speed.is_known else None
        estimates = self._costs.estimates(entry, shown, now_s, holder=priced, dry_run=True)
        if request.is_batch:
            best, can_start = self.batch.choose(entry, candidates, now_s)
        elif self._plain_choice(request, candidates):
            best, can_start = self.best_of(entry, candidates, now_s, dry_run=True), True
        else:
            best = self._cheapest(entry, candidates, now_s, dry_run=True)
            can_start = self._goes_at_once(entry, best, now_s)
        first, last = entry.split or (best.endpoint, best.endpoint)
        pull = self._pull(request, first, holder, now_s)
        return Preview(last, not can_start, shown, estimates, first if entry.split else None, pull)

    def new_index(self) -> PrefixIndex:
        return PrefixIndex(self._model, self._chain)

    def add_endpoint(self, name: str, replica: ReplicaState | None = None) -> Endpoint:
        """One with no real replica behind it, for a simulation."""
        self.add(
            endpoint := Endpoint(name, replica or ReplicaState(), self.new_index(), self.traffic)
        )
        return endpoint

    def has_candidate(self, request: RouteRequest) -> bool:
        return bool(able_to_serve(request, self.all_endpoints))

    def has_foreign_load(self) -> bool:
        """Whether something else is sending to these replicas too."""
        return any(endpoint.foreign_sequences for endpoint in self.endpoints)

    def capacity_tokens(self) -> int:
        return sum([endpoint.index.capacity_tokens for endpoint in self.all_endpoints])

    def lead_s(self) -> float:
        """How short a replica's prefill queue must be before it is sent another request."""
        if not (self.speed.is_known and self.holds):
            return math.inf
        # The less a prefix ties requests to a replica, the more is gained by choosing late.
        typical = LEAD_PREFILLS * self.traffic.reuse_share**2
        return LEAD_FIXED * self.speed.fixed_s + typical * self.traffic.typical_prefill_s()

    def review_delay_s(self) -> float:
        """When `route_held` is due even with no news: an unstreamed prefill ends unannounced."""
        return min(_LONGEST_REVIEW_S, max(_SHORTEST_REVIEW_S, self.lead_s()))

    def candidates(self, request: RouteRequest, now_s: float) -> Candidates:
        found = self.slow_start.narrow(request, self._shortlist.candidates(request, now_s), now_s)
        return self.splitter.narrow(request, found, now_s) if self.splitter.is_on else found

    def best_of(
        self, entry: QueueEntry, candidates: Candidates, now_s: float, *, dry_run: bool = False
    ) -> Estimate:
        """Under any policy, the one that is to answer. A long prompt is always split."""
        holder = self._holder(entry.request, candidates, now_s)
        if endpoint := self._plain_choice(entry.request, candidates):
            candidates = {endpoint: candidates[endpoint]}
        best = self._cheapest_whole(entry, candidates, holder, now_s, dry_run=dry_run)
        if self.splitter.is_on:
            only = {best.endpoint: candidates[best.endpoint]}
            self.splitter.decide(entry, best, only, holder, now_s, by_cost=False)
        return best

    def has_little_prefill(self, endpoint: Endpoint, now_s: float) -> bool:
        if not self.speed.is_known:
            return not _has_visible_prefill(endpoint)
        return endpoint.prefills.seconds(now_s) <= self.lead_s()

    def _new_entry(self, request: RouteRequest) -> QueueEntry:
        typical = int(OUTPUT_RESERVE * self.traffic.output_tokens.value)
        reserve_tokens = request.sequences * min(typical, request.max_tokens or typical)
        return QueueEntry(request, reserve_tokens if request.prompt.length else 0)

    def _plain_choice(self, request: RouteRequest, candidates: Candidates) -> Endpoint | None:
        """None if the choice goes by cost."""
        if score := PLAIN_POLICIES.get(
            self.policy, None if request.prompt.length else least_loaded
        ):
            return min(candidates, key=lambda each: score(each, candidates[each]))
        return None

    def _cheapest(
        self, entry: QueueEntry, candidates: Candidates, now_s: float, *, dry_run: bool = False
    ) -> Estimate:
        """For a request that is to be split, that of the leg which it has to wait for."""
        holder, by_cost = self._holder(entry.request, candidates, now_s), self.speed.is_known
        best = self._cheapest_whole(entry, candidates, holder, now_s, dry_run=dry_run)
        if not self.splitter.is_on:
            return best
        return self.splitter.decide(entry, best, candidates, holder, now_s, by_cost=by_cost)

    def _cheapest_whole(
        self,
        entry: QueueEntry,
        candidates: Candidates,
        holder: Holder | None,
        now_s: float,
        *,
        dry_run: bool,
    ) -> Estimate:
        """Until speeds are known, no request leaves its prefix in the hope of a pull."""
        holder = holder if self.speed.is_known else None
        if self._sends_one_at_a_time(entry.request):
            free = {each: n for each, n in candidates.items() if not _has_visible_prefill(each)}
            candidates = free or candidates
        if entry.is_overdue:
            candidates = self._soonest(entry, candidates, now_s)
        best = self._costs.estimates(entry, candidates, now_s, holder=holder, dry_run=dry_run)[0]
        entry.new_tokens = best.new_tokens
        return best

    def _soonest(self, entry: QueueEntry, candidates: Candidates, now_s: float) -> Candidates:
        """Any that are free, or else its own. By cost, it could go from one busy one to another."""
        lead_s, request = self.lead_s(), entry.request
        free = {
            each: cached_tokens
            for each, cached_tokens in candidates.items()
            if not (_waits_at_gateway(request, each) and each.prefills.seconds(now_s) > lead_s)
            and not each.overflow_tokens(request.prompt_for(each), entry.reserve_tokens)
        }
        return free or {e: n for e, n in candidates.items() if e is entry.awaited} or candidates

    def _sends_one_at_a_time(self, request: RouteRequest) -> bool:
        """Until speeds are known, tenants send each replica one prefill at a time.

        A flood that had all gone to the engines' queues could not be shared out any more.
        """
        return request.flow is not None and not self.speed.is_known

    def _goes_at_once(self, entry: QueueEntry, best: Estimate, now_s: float) -> bool:
        can_start = not self.queue.is_awaited(best.endpoint) and self._can_start(entry, best, now_s)
        return can_start or is_too_long(entry.request, best.endpoint)

    def _can_start(self, entry: QueueEntry, best: Estimate, now_s: float) -> bool:
        request, endpoint = entry.request, best.endpoint
        if not self.holds:
            return True
        if self._sends_one_at_a_time(request) and _has_visible_prefill(endpoint):
            return False
        is_ready = best.wait_s <= self.lead_s() or not _waits_at_gateway(request, endpoint)
        if is_ready and not best.overflow_tokens:
            return True
        # Other senders may never leave a gap, so in the end it queues with them.
        return (
            endpoint.foreign_sequences > 0
            and now_s - request.arrived_at
            > FOREIGN_WAIT_PREFILLS * self.traffic.typical_prefill_s()
            and not _has_visible_prefill(endpoint)
            and not endpoint.overflow_tokens(best.prompt, entry.reserve_tokens, own_only=True)
        )

    def _keeps_its_place(self, request: RouteRequest, best: Estimate, now_s: float) -> bool:
        """Smaller requests may slip past one that needs room, but not for ever."""
        patience_s = BACKFILL_PREFILLS * self.traffic.typical_prefill_s()
        has_waited = not self.speed.is_known or now_s - request.arrived_at >= patience_s
        return has_waited or self.queue.is_contested or not best.overflow_tokens

    def _hold(self, entry: QueueEntry, best: Estimate, now_s: float) -> None:
        self.queue.hold(entry, best.endpoint, best.prefill_s)
        entry.review_at = now_s + REVIEW_PREFILLS * self.traffic.typical_prefill_s()

    def plan(
        self, entry: QueueEntry, endpoint: Endpoint, candidates: Candidates, now_s: float
    ) -> Plan:
        request, prefill = entry.request, None
        first, endpoint = entry.split or (endpoint, endpoint)
        prompt, holder = request.prompt_for(endpoint), self._holder(request, candidates, now_s)
        pull = self._pull(request, first, holder, now_s)
        for other in candidates if self._shortlist.is_on else self.endpoints:
            if other is not endpoint:
                other.index.tree.note_move(prompt.keys)
        if placement := request.history.placement:
            placement.went_to(endpoint, request.prompt.length)
        self.queue.charge(entry)
        self.batch.note_sent(entry, now_s)
        self.slow_start.note_request(endpoint, self._shortlist.healthy_endpoints)
        if first is not endpoint:
            self._send_to_back(first)
            prefill = acquire_prefill(first, prompt, pull, now_s)
            pull = Pull(first.name, first.replica.url, max(0, prompt.length - 1), is_prefill=True)
        self._send_to_back(endpoint)
        leg = acquire_answer(endpoint, request, entry.reserve_tokens, pull, now_s)
        if prefill:  # what has only just been computed is no hit
            leg.cached_tokens = max(leg.own_tokens, prefill.cached_tokens)
        return Plan(leg, candidates, prefill)

    def _holder(self, request: RouteRequest, candidates: Candidates, now_s: float) -> Holder | None:
        if not self.holders.is_on or self.policy in PLAIN_POLICIES:
            return None
        return self.holders.find(request.prompt, candidates, now_s)

    def _pull(
        self, request: RouteRequest, endpoint: Endpoint, holder: Holder | None, now_s: float
    ) -> Pull | None:
        if not holder or holder.endpoint is endpoint:
            return None
        return holder.pull_to(
            endpoint, endpoint.index.cached_tokens(request.prompt, now_s), self.speed
        )

    def _send_to_back(self, endpoint: Endpoint) -> None:
        (endpoints := self._list_of(endpoint)).remove(endpoint)
        endpoints.append(endpoint)

    def _list_of(self, endpoint: Endpoint) -> list[Endpoint]:
        return self.splitter.endpoints if endpoint.replica.is_prefill else self.endpoints


def _waits_at_gateway(request: RouteRequest, endpoint: Endpoint) -> bool:
    """A replica that orders its own queue does that better, but knows nothing of tenants."""
    return endpoint.prefills.is_first_come or request.flow is not None


def _has_visible_prefill(endpoint: Endpoint) -> bool:
    """Whether it has a prefill of ours whose end we will see."""
    return any(each.shows_first_token for each in endpoint.prefills.queue)

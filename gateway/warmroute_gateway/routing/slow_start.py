"""Brings a new or returning replica up to its share of the traffic.

Left to the cost alone, it would get every new chat at once, being empty, or none, if they open with
a long prompt that only the others have cached, or have their home elsewhere.
"""

from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakSet

from warmroute_gateway.routing.endpoint import Candidates, Endpoint
from warmroute_gateway.routing.request import RouteRequest

SLOW_START_REQUESTS = 32
"""It lasts until the fleet has been sent so many requests for each replica."""
LEAST_SHARE, MOST_SHARE = 0.5, 2.0
"""Of an even share. Its limit rises from the first to the second."""


@dataclass(slots=True)
class _Progress:
    began_at_share: float
    taken: int = 0

    def is_ahead(self, fleets_share: float) -> bool:
        even_share = fleets_share - self.began_at_share
        share = LEAST_SHARE + (MOST_SHARE - LEAST_SHARE) * even_share / SLOW_START_REQUESTS
        return self.taken > 1 + share * even_share

    def is_behind(self, fleets_share: float) -> bool:
        return self.taken + 1 <= LEAST_SHARE * (fleets_share - self.began_at_share)


class SlowStart:
    def __init__(self) -> None:
        self._newcomers: OrderedDict[Endpoint, _Progress] = OrderedDict()
        """The earliest first."""
        self._even_share = 0.0
        """The requests that each replica would have had by now."""
        self.unused: WeakSet[Endpoint] = WeakSet()
        """Those that have had no request, in their slow start or since."""
        self.is_on = False
        """Off for the replicas that the gateway starts with."""

    def begin(self, endpoint: Endpoint) -> None:
        if self.is_on:
            self.forget(endpoint)
            self._newcomers[endpoint] = _Progress(self._even_share)

    def forget(self, endpoint: Endpoint) -> None:
        self._newcomers.pop(endpoint, None)
        self.unused.discard(endpoint)

    def note_request(self, endpoint: Endpoint, healthy_endpoints: int) -> None:
        self.is_on = True
        self._even_share += 1 / max(1, healthy_endpoints)
        if self.unused:
            self.unused.discard(endpoint)
        if progress := self._newcomers.get(endpoint):
            progress.taken += 1
        while self._newcomers:
            newcomer, progress = next(iter(self._newcomers.items()))
            if self._even_share - progress.began_at_share < SLOW_START_REQUESTS:
                break
            del self._newcomers[newcomer]
            if newcomer.healthy and not progress.taken:
                self.unused.add(newcomer)

    def narrow(self, request: RouteRequest, candidates: Candidates, now_s: float) -> Candidates:
        """Those that the request may go to. No chat is moved from its history."""
        if not self._newcomers or all(each in self._newcomers for each in candidates):
            return candidates
        warmest = max(candidates, key=lambda each: (candidates[each], each not in self._newcomers))
        is_new_chat = warmest.index.tree.ends_at_fork(request.prompt_for(warmest).keys)
        allowed = {}
        for endpoint, cached_tokens in candidates.items():
            progress = self._newcomers.get(endpoint) if endpoint is not warmest else None
            is_owed = progress and progress.is_behind(self._even_share) and is_new_chat
            if is_owed and not endpoint.prefills.seconds(now_s):
                return {endpoint: cached_tokens}
            if not (progress and progress.is_ahead(self._even_share) and endpoint.in_flight):
                allowed[endpoint] = cached_tokens
        return allowed

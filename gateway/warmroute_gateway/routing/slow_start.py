"""Brings a new or returning replica up to its share of the traffic.

Left to the cost alone, it would get every new chat at once, being empty, or none, if they open with
a long prompt that only the others have cached.
"""

from dataclasses import dataclass

from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.request import Ticket

SLOW_START_REQUESTS = 32
"""It lasts until the fleet has been sent so many requests for each replica."""
LEAST_SHARE, MOST_SHARE = 0.5, 2.0
"""Of an even share. Its limit rises from the first to the second."""


@dataclass(slots=True)
class _Progress:
    taken: int = 0
    even_share: float = 0.0

    @property
    def is_ahead(self) -> bool:
        share = LEAST_SHARE + (MOST_SHARE - LEAST_SHARE) * self.even_share / SLOW_START_REQUESTS
        return self.taken > 1 + share * self.even_share

    @property
    def is_behind(self) -> bool:
        return self.taken + 1 <= LEAST_SHARE * self.even_share


class SlowStart:
    def __init__(self) -> None:
        self._newcomers: dict[Endpoint, _Progress] = {}
        self._has_traffic = False

    def begin(self, endpoint: Endpoint) -> None:
        if self._has_traffic:
            self._newcomers[endpoint] = _Progress()

    def note_leg(self, endpoint: Endpoint, fleet: list[Endpoint]) -> None:
        self._has_traffic = True
        for newcomer, progress in list(self._newcomers.items()):
            progress.taken += newcomer is endpoint
            progress.even_share += 1 / max(1, sum(each.healthy for each in fleet))
            if progress.even_share >= SLOW_START_REQUESTS or not newcomer.healthy:
                del self._newcomers[newcomer]

    def narrow(self, ticket: Ticket, endpoints: list[Endpoint], now_s: float) -> list[Endpoint]:
        """Those of `endpoints` that the request may go to. No chat is moved from its history."""
        if not self._newcomers or all(each in self._newcomers for each in endpoints):
            return endpoints
        hits = {
            each: each.index.cached_tokens(ticket.prompt_for(each), now_s) for each in endpoints
        }
        warmest = max(endpoints, key=lambda each: (hits[each], each not in self._newcomers))
        scope = ticket.prompt.scope
        stays_home = (scope.adapter or scope.salt) and not warmest.in_flight
        is_new_chat = warmest.index.tree.ends_at_fork(ticket.prompt_for(warmest).keys)
        allowed = []
        for endpoint in endpoints:
            progress = self._newcomers.get(endpoint) if endpoint is not warmest else None
            is_owed = progress and progress.is_behind and is_new_chat and not stays_home
            if is_owed and not endpoint.prefills.seconds(now_s):
                return [endpoint]
            if not (progress and progress.is_ahead and endpoint.in_flight):
                allowed.append(endpoint)
        return allowed

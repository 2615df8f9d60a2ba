"""Whether an engine's answers give `cached_tokens`, and the hit rate that they add up to."""

import msgspec

from warmroute_gateway.catalog.model import Counts
from warmroute_gateway.routing.prompt import Usage


class ReportedHits:
    """An engine may leave out a count of zero, or give counts on one route and not on another.

    So an answer with no count is a miss only if its route has given one before. A rate over just
    the answers that have one would be wrong, so nothing is counted while any route is in doubt.
    """

    def __init__(self) -> None:
        self._by_route: dict[object, bool | None] = {}
        """Whether each that has been used gives counts. None until it should have."""
        self._uncounted = Counts()

    @property
    def are_given(self) -> bool | None:
        known = [each for each in self._by_route.values() if each is not None]
        return all(known) if known else None

    @property
    def are_complete(self) -> bool:
        return all(self._by_route.values())

    def forget(self) -> None:
        self._by_route, self._uncounted = {}, Counts()

    def complete(self, route: object, usage: Usage, predicted_tokens: int) -> Usage:
        """Take in an answer's usage, and give it with any zero that was left out."""
        gives = self._by_route.setdefault(route, None)
        if usage.cached_tokens is not None:
            self._by_route[route] = True
        elif gives:
            return msgspec.structs.replace(usage, cached_tokens=0)
        elif predicted_tokens:
            self._by_route[route] = False
        return usage

    def count(self, usage: Usage) -> Counts | None:
        """What can now be added to the hit rate."""
        held = self._uncounted
        queries, hits = held.queries + usage.prompt_tokens, held.hits + (usage.cached_tokens or 0)
        counts = Counts((held.requests or 0) + 1, queries, hits)
        self._uncounted = (
            counts if self.are_given is not False and not self.are_complete else Counts()
        )
        return counts if self.are_complete else None

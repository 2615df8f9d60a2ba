"""The prefixes that have been asked for lately, whether or not any replica still holds them."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.radix_tree import prefix_length

STRIDE = 8
"""Only every so many keys are kept."""
_FLEETS_KEPT = 8
"""How many times the fleet's capacity is remembered."""

_V = TypeVar("_V")


class GenerationalMap(Generic[_V]):
    """A map in two generations, so that forgetting costs nothing for each entry."""

    def __init__(self) -> None:
        self._recent: dict[int, _V] = {}
        self._older: dict[int, _V] = {}

    def has(self, key: int) -> bool:
        return key in self._recent or key in self._older

    def get(self, key: int) -> _V | None:
        return self._recent.get(key) or self._older.get(key)

    def put(self, keys: Iterable[int], value: _V, max_entries: int) -> None:
        self._recent.update(dict.fromkeys(keys, value))
        if 2 * len(self._recent) > max_entries:
            self._older, self._recent = self._recent, {}


class Placement:
    """Where one prompt went."""

    __slots__ = ("_endpoint", "_wipes", "reach_tokens")

    def __init__(self, reach_tokens: int) -> None:
        self.reach_tokens = reach_tokens
        """How much of it some replica has been given to compute, for this request or an earlier."""
        self._endpoint: weakref.ref[Endpoint] | None = None
        self._wipes = 0

    def went_to(self, endpoint: Endpoint, tokens: int) -> None:
        self._endpoint, self._wipes = weakref.ref(endpoint), endpoint.index.wipes
        self.reach_tokens = tokens

    @property
    def is_lost(self) -> bool:
        """Whether that replica has since gone, left service, restarted or been reset."""
        if self._endpoint is None:
            return False
        endpoint = self._endpoint()
        return not (endpoint and endpoint.healthy and endpoint.index.wipes == self._wipes)


@dataclass(slots=True)
class PrefixHistory:
    """How much of one prompt had been asked for before, as looked up when it was first routed."""

    seen_tokens: int = 0
    """The length of its longest prefix that a recent request had too."""
    previous: Placement | None = None
    """Of the latest such request."""
    placement: Placement | None = None
    """Its own, from when it is remembered."""

    @property
    def computed_tokens(self) -> int:
        """Of `seen_tokens`, leaving out what only a refused, abandoned or held request had."""
        return min(self.seen_tokens, self.previous.reach_tokens) if self.previous else 0

    def note_unserved(self) -> None:
        if self.placement:
            self.placement.reach_tokens = self.computed_tokens


class RecentPrefixes:
    """Keys with no KV behind them: what a cache far larger than the fleet's would hold.

    Reuse is measured against this and not by hits, or a fleet that thrashes would learn that its
    cache is worthless. It also tells a prefix that was evicted from one that is new.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._placements: GenerationalMap[Placement] = GenerationalMap()

    def look_up(self, keys: list[int], history: PrefixHistory) -> None:
        sample = keys[STRIDE - 1 :: STRIDE]
        if seen := prefix_length(sample, self._placements.has):
            history.seen_tokens = seen * STRIDE * self._block_size
            history.previous = self._placements.get(sample[seen - 1])

    def remember(self, keys: list[int], history: PrefixHistory, capacity_tokens: int) -> None:
        history.placement = Placement(history.computed_tokens)
        max_blocks = _FLEETS_KEPT * (capacity_tokens // self._block_size)
        self._placements.put(keys[STRIDE - 1 :: STRIDE], history.placement, max_blocks // STRIDE)

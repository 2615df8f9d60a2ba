"""A modelled cache whose host tier is filled as vLLM's offloading connector fills it."""

from warmroute_core.events import BlockStored, Tier
from warmroute_gateway.routing.radix_tree import prefix_length
from warmroute_loadtest.simulation.cache import Cache


class OffloadingCache(Cache):
    """The tier gets a copy of each prompt that is computed, and nothing when the pool evicts."""

    def offload(self, keys: list[int]) -> None:
        if (held := self._lower.get(Tier.HOST)) is None:
            return
        new = keys[prefix_length(keys, held.__contains__) :]
        for key in reversed(keys):  # so that no block outlives its parent
            held[key] = None
            held.move_to_end(key)
        if new:
            self._announce(BlockStored(new, None, [], 1, medium=Tier.HOST))
        excess = len(held) - self._sizes[Tier.HOST]
        self._remove([held.popitem(last=False)[0] for _ in range(excess)], Tier.HOST)

    def _exchange(self, stored: list[int], evicted: list[int]) -> None:
        self._remove(evicted, Tier.DEVICE)

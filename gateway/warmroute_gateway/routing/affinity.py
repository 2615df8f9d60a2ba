"""The home replica of each adapter and salt. Gateways that see one fleet agree on it."""

import functools
from collections import Counter

import xxhash

from warmroute_gateway.routing.endpoint import Candidates, Endpoint
from warmroute_gateway.routing.request import RouteRequest

_HOMELESS_REQUESTS = 100
_MAX_HOMELESS_SCOPES = 4096


class HomeFinder:
    def __init__(self) -> None:
        self._homeless: dict[int, set[float]] = {}
        """By hash, scopes that their home could not hold, with the arrivals since."""

    def home_of(
        self, request: RouteRequest, candidates: Candidates, dry_run: bool
    ) -> Endpoint | None:
        """Where requests with its adapter or salt keep together.

        None if it has no adapter and no salt, or if its home lately evicted what it then needed.
        """
        scope = request.prompt.scope
        if scope.salt is not None:
            home = _rendezvous(scope.encode(), candidates)
        elif scope.adapter is not None:
            homes = _adapter_homes(tuple((each.name, each.replica.adapters) for each in candidates))
            home = next(each for each in candidates if each.name == homes[scope.adapter])
        else:
            return None
        cached_tokens = max(candidates.values())
        is_full = home.index.spare_tokens() < request.history.seen_tokens - cached_tokens
        is_pushed_out = is_full and request.was_evicted(cached_tokens)
        key = hash(scope)  # a salt can be of any length
        if not (is_pushed_out or key in self._homeless):
            return home
        if not dry_run:
            arrivals = self._homeless[key] = set() if is_pushed_out else self._homeless[key]
            arrivals.add(request.arrived_at)  # a held request asks more than once
            if len(arrivals) > _HOMELESS_REQUESTS:
                del self._homeless[key]
            if len(self._homeless) > _MAX_HOMELESS_SCOPES:
                del self._homeless[next(iter(self._homeless))]
        return None


def hashed_choice(request: RouteRequest, candidates: Candidates) -> Endpoint | None:
    """Where other gateways would send this chat too, if they exist and no events tell of them."""
    if not any(each.foreign_sequences and not each.index.is_subscribed for each in candidates):
        return None
    if request.session:
        return _rendezvous(request.session.encode(errors="replace"), candidates)
    block_size = next(iter(candidates)).index.block_size
    unmatched = request.prompt.keys[max(candidates.values()) // block_size :]
    return _rendezvous(unmatched[0].to_bytes(8), candidates) if unmatched else None


def _rendezvous(label: bytes, candidates: Candidates) -> Endpoint:
    return max(candidates, key=lambda endpoint: rendezvous_weight(endpoint.name, label))


@functools.lru_cache(maxsize=64)
def _adapter_homes(fleet: tuple[tuple[str, tuple[str, ...]], ...]) -> dict[str, str]:
    """Rendezvous hashing alone would give two adapters on two replicas one home half the time.

    The adapters are known, so each goes to a replica with the fewest so far. They go in the order
    they were loaded, so that a new one moves no other.
    """
    holders: dict[str, list[str]] = {}
    for name, adapters in sorted(fleet):
        for adapter in adapters:
            holders.setdefault(adapter, []).append(name)
    homes: dict[str, str] = {}
    housed: Counter[str] = Counter()
    for adapter, names in holders.items():
        ranks = {name: (-housed[name], rendezvous_weight(name, adapter.encode())) for name in names}
        homes[adapter] = max(ranks, key=ranks.__getitem__)
        housed[homes[adapter]] += 1
    return homes


def rendezvous_weight(name: str, label: bytes) -> int:
    return xxhash.xxh3_64_intdigest(label, xxhash.xxh3_64_intdigest(name.encode()))

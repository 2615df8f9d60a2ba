"""The home replica of each adapter and salt. Gateways that see one fleet agree on it."""

import functools
from collections import Counter
from collections.abc import Iterable

import xxhash

from warmroute_core.scope import Scope
from warmroute_gateway.routing.endpoint import Candidates, Endpoint
from warmroute_gateway.routing.request import RouteRequest

_HOMELESS_REQUESTS = 100
_MAX_HOMELESS_SCOPES = 4096
_LONGEST_LABEL = 1024


class HomeFinder:
    def __init__(self) -> None:
        self.deals_adapters = True
        """Whether they are spread evenly, which takes a view of the whole fleet."""
        self._homeless: dict[int, set[float]] = {}
        """By hash, scopes that their home could not hold, with the arrivals since."""

    def home_of(
        self, request: RouteRequest, candidates: Candidates, dry_run: bool
    ) -> Endpoint | None:
        """Where requests with its adapter or salt keep together.

        None if it has no adapter and no salt, or if its home lately evicted what it then needed.
        """
        scope = request.prompt.scope
        if not (label := home_label(scope)):
            return None
        if scope.salt is None and scope.adapter is not None and self.deals_adapters:
            homes = _adapter_homes(tuple((each.name, each.replica.adapters) for each in candidates))
            home = next(each for each in candidates if each.name == homes[scope.adapter])
        else:
            home = Rendezvous(candidates).choose(label)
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


class Rendezvous:
    """Its choice for a label is also the choice of any part of these that has that endpoint."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        self._endpoints = list(endpoints)

    def choose(self, label: bytes) -> Endpoint:
        if len(label) > _LONGEST_LABEL:
            label = xxhash.xxh3_128_digest(label)
        weights = list(map(functools.partial(xxhash.xxh3_64_intdigest, label), self._seeds))
        return self._endpoints[weights.index(max(weights))]

    @functools.cached_property
    def _seeds(self) -> list[int]:
        return [xxhash.xxh3_64_intdigest(each.name.encode()) for each in self._endpoints]


def home_label(scope: Scope) -> bytes | None:
    return None if scope.salt is None and scope.adapter is None else scope.encode()


def hashed_choice(request: RouteRequest, candidates: Candidates) -> Endpoint | None:
    """Where other gateways would send this chat too, if they exist and no events tell of them."""
    label = hashing_label(request, candidates)
    return Rendezvous(candidates).choose(label) if label else None


def hashing_label(request: RouteRequest, candidates: Candidates) -> bytes | None:
    if not any(each.foreign_sequences and not each.index.is_subscribed for each in candidates):
        return None
    if request.session:
        return request.session.encode(errors="replace")
    first = max(candidates.values()) // next(iter(candidates)).index.block_size
    keys = request.prompt.keys
    return keys[first].to_bytes(8) if first < len(keys) else None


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

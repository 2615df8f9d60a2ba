"""The home replica of each adapter and salt. Gateways that see one fleet agree on it."""

import functools
from collections import Counter
from collections.abc import Sequence

import xxhash

from warmroute_core.scope import Scope
from warmroute_gateway.routing.target import Target


def home_of(scope: Scope, targets: Sequence[Target]) -> Target | None:
    """Among `targets`, which can all serve the scope. None if it has no adapter and no salt."""
    if scope.salt is not None:
        label = scope.encode()
        return max(targets, key=lambda target: _weight(target.name, label))
    if scope.adapter is not None:
        name = _adapter_homes(tuple((each.name, each.adapters) for each in targets))[scope.adapter]
        return next(target for target in targets if target.name == name)
    return None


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
        ranks = {name: (-housed[name], _weight(name, adapter.encode())) for name in names}
        homes[adapter] = max(ranks, key=ranks.__getitem__)
        housed[homes[adapter]] += 1
    return homes


def _weight(name: str, label: bytes) -> int:
    return xxhash.xxh3_64_intdigest(label, xxhash.xxh3_64_intdigest(name.encode()))

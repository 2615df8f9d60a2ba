"""Names that the config file gives to other names."""

import math
from collections.abc import Mapping

import xxhash

from warmroute_core.bodies import Json
from warmroute_gateway.settings.schema import AliasSettings


def rank_sides(weights: Mapping[str, float], label: bytes) -> list[str]:
    """Weighted rendezvous hashing: each side comes first for its share of all labels.

    A label draws its lots whatever the weights are. So raising one weight moves conversations only
    to that side, and no more of them than its new share calls for.
    """

    def arrival(name: str) -> float:
        lot = xxhash.xxh3_64_intdigest(label + b"\0" + name.encode())
        return -math.log((lot + 1) / 2**64) / weights[name]

    return sorted(weights, key=arrival)


def alias_entries(aliases: Mapping[str, AliasSettings], entries: Mapping[str, Json]) -> Json:
    """For `/v1/models`. Each has the entry of the model that takes most of its traffic."""
    listed = {}
    for name, alias in aliases.items():
        heaviest_first = sorted(alias.sides, key=alias.weights.__getitem__, reverse=True)
        if entry := next(filter(None, map(entries.get, (*heaviest_first, *alias.fallbacks))), None):
            listed[name] = entry | {"id": name}
    return listed

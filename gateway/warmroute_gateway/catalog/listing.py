"""Reads a replica's `/v1/models`."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.engines.registry import DIALECTS, GENERIC


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _ModelCards(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Listing:
    """A replica serves one base model, perhaps under several names."""

    names: tuple[str, ...]
    adapters: tuple[str, ...]
    root: str | None
    max_model_len: int | None
    dialect: Dialect
    entries: dict[str, dict[str, Any]]
    """By name, as the replica gave them."""

    def without(self, adapters: Container[str]) -> "Listing":
        entries = {name: entry for name, entry in self.entries.items() if name not in adapters}
        kept = tuple(name for name in self.adapters if name in entries)
        return replace(self, adapters=kept, entries=entries)


def parse_listing(body: bytes) -> Listing:
    """Raises `ValueError` if it is not a list with a base model in it."""
    given = msgspec.json.decode(body, type=_ModelCards).data
    entries = msgspec.convert(given, list[_ModelCard])
    bases = [entry for entry in entries if entry.parent is None]
    if not bases:
        raise ValueError("/v1/models lists no base model")
    return Listing(
        names=tuple(entry.id for entry in bases),
        adapters=tuple(entry.id for entry in entries if entry.parent is not None),
        root=bases[0].root,
        max_model_len=bases[0].max_model_len,
        dialect=DIALECTS.get(bases[0].owned_by or "", GENERIC),
        entries={entry.id: raw for entry, raw in zip(entries, given, strict=True)},
    )

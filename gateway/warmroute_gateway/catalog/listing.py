"""Reads a replica's `/v1/models`."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from warmroute_core.bodies import Json
from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.engines.registry import BY_OWNER, GENERIC

_STAMPS = ("created", "permission")
"""vLLM makes these anew for each request."""


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None
    weights_digest: str | None = None
    """Our own replicas add this."""


class _ModelCards(msgspec.Struct):
    data: list[Json] | None


class ModelListing(NamedTuple):
    """One set of base weights on one replica, and so one cache."""

    names: tuple[str, ...]
    """The first is the one that the gateway knows it by."""
    root: str | None
    adapters: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Listing:
    """Two are equal if they differ only in their stamps."""

    models: tuple[ModelListing, ...]
    max_model_len: int | None
    dialect: Dialect
    entries: dict[str, Json] = field(compare=False)
    """By name, as the replica gave them."""
    unstamped_entries: list[Json]
    weights: dict[str, str]
    """For each name, what stands for its weights. Other weights never give an equal one."""

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(name for model in self.models for name in model.adapters)

    def without(self, adapters: Container[str]) -> "Listing":
        return _listing(
            [
                each
                for name, each in self.entries.items()
                if name not in adapters or not each.get("parent")
            ]
        )


def parse_listing(body: bytes) -> Listing:
    """Raises `ValueError` if it is not a list with a base model in it."""
    return _listing(msgspec.json.decode(body, type=_ModelCards).data or [])


def _listing(given: list[Json]) -> Listing:
    cards = msgspec.convert(given, list[_ModelCard])
    if not (bases := [card for card in cards if card.parent is None]):
        raise ValueError("/v1/models lists no base model")
    dialect = next(filter(None, (BY_OWNER.get(card.owned_by or "") for card in bases)), GENERIC)
    groups: dict[str | None, list[_ModelCard]] = {}
    for card in bases:
        groups.setdefault(card.root or (None if dialect.serves_one_model else card.id), []).append(
            card
        )
    models: list[ModelListing] = []
    weights: dict[str, str] = {}
    strays = {card.parent for card in cards} - {card.id for card in bases}
    for first, *others in groups.values():
        names = tuple(card.id for card in (first, *others))
        parents = names if models else (*names, *strays)
        adapters = [card for card in cards if card.parent is not None and card.parent in parents]
        models.append(ModelListing(names, first.root, tuple(card.id for card in adapters)))
        base = first.weights_digest or first.root or first.id
        weights |= dict.fromkeys(names, base)
        weights |= {card.id: card.weights_digest or f"{base} {card.root}" for card in adapters}
    return Listing(
        tuple(models),
        max((card.max_model_len or 0 for card in bases), default=0) or None,
        dialect,
        {card.id: raw for card, raw in zip(cards, given, strict=True)},
        [{key: each[key] for key in each if key not in _STAMPS} for each in given],
        weights,
    )

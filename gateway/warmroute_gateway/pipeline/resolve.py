"""Resolve: from a request's `model` to the models that can serve it now, the best first."""

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote, unavailable, unknown_model
from warmroute_gateway.catalog.catalog import Resolved
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.routing.affinity import rendezvous_weight
from warmroute_gateway.settings.schema import Settings

_LABEL_BYTES = 4096


async def resolve(
    body: Json, session: str | None, fleet: Fleet, settings: Settings
) -> list[Resolved]:
    name, look_up = body.get("model"), fleet.catalog.look_up
    if name is not None and not isinstance(name, str):
        raise ApiError(f"`model` must be a string, not {type(name).__name__}.", "model")
    found = look_up(name)
    if name in fleet.adapters.declared and all(each.is_adapter for each in found):
        await fleet.adapters.ensure_loaded(name)  # not if a base model has that name too
    elif not found:  # it may have been loaded a moment ago
        await fleet.probe_until(lambda: bool(look_up(name)))
    if len(found := look_up(name)) > 1:
        return _best_first(found, body, session, fleet.config.policy)
    if found:
        return found
    if not (entries := fleet.entries()):
        raise unavailable("No replica has answered yet.")
    if not name:
        raise ApiError(f"`model` is missing. Choose one of: {', '.join(entries)}.", "model")
    tenants = (settings.tenants or {}).values()
    if name in settings.models or any(name in (each.models or ()) for each in tenants):
        raise unavailable(f"No replica serves {quote(name)} yet.")
    raise unknown_model(name, entries)


def _best_first(
    found: list[Resolved], body: Json, session: str | None, policy: str
) -> list[Resolved]:
    """For a name that several models share. Their keys and costs cannot be compared.

    So a conversation is hashed to one of all their replicas, and goes to that one's model, unless
    that has over twice the load of another. Gateways agree on this, and a chat keeps its cache.
    """
    able = {
        each: [
            e for e in each.model.router.endpoints if e.healthy and each.name in e.replica.weights
        ]
        for each in found
    }
    loads = {
        each: (len(each.model.router.queue.entries) + sum(len(e.in_flight) for e in own)) / len(own)
        for each, own in able.items()
        if own
    }
    label, response_id = _conversation(body, session), str(body.get("previous_response_id"))

    def score(each: Resolved) -> tuple[float, ...]:
        if response_id in each.model.responses:
            return (2,)
        if each not in loads:
            return (0,)
        if policy in ("round-robin", "least-loaded"):
            load = loads[each] if policy == "least-loaded" else 0
            return 1, -load, -min(e.chosen_at for e in able[each])
        has_room = loads[each] <= 2 * min(loads.values()) + 1
        return 1, has_room, max(rendezvous_weight(e.name, label) for e in able[each])

    return sorted(found, key=score, reverse=True)


def _conversation(body: Json, session: str | None) -> bytes:
    """What stays the same from turn to turn, and differs between chats under one system prompt."""
    turns = session or body.get("messages") or body.get("input") or body.get("prompt")
    if isinstance(turns, list) and turns and isinstance(turns[0], dict):
        users = (each for each in turns if isinstance(each, dict) and each.get("role") == "user")
        turns = next(users, turns[0]).get("content")
        if isinstance(turns, list):  # a cache breakpoint moves from turn to turn
            turns = [each.get("text") if isinstance(each, dict) else each for each in turns]
    return msgspec.json.encode(turns)[:_LABEL_BYTES]

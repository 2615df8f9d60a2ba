"""Resolve: from a request's `model` to the models that can serve it now, the best first."""

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote, unavailable, unknown_model
from warmroute_gateway.catalog.aliases import rank_sides
from warmroute_gateway.catalog.catalog import Resolved
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.pipeline.admit import Tenant
from warmroute_gateway.prompts.conversation import conversation_label
from warmroute_gateway.routing.affinity import rendezvous_weight
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.settings.schema import AliasSettings, Settings


async def resolve(
    body: Json, session: str | None, tenant: Tenant | None, fleet: Fleet, settings: Settings
) -> list[Resolved]:
    name, look_up = body.get("model"), fleet.catalog.look_up
    if name is not None and not isinstance(name, str):
        raise ApiError(f"`model` must be a string, not {type(name).__name__}.", "model")
    if name in settings.aliases:
        alias = tenant.part_of(name, settings) if tenant else settings.aliases[name]
        return await _follow_alias(name, alias, body, conversation_label(body, session), fleet)
    found = look_up(name)
    if name in fleet.adapters.declared and all(each.is_adapter for each in found):
        await fleet.adapters.ensure_loaded(name)  # not if a base model has that name too
    elif not found:  # it may have been loaded a moment ago
        await fleet.probe_until(lambda: bool(look_up(name)))
    if len(found := look_up(name)) > 1:
        return _holder_first(_best_first(found, conversation_label(body, session), fleet), body)
    if found:
        return found
    if not (entries := fleet.entries(settings.aliases)):
        raise unavailable("No replica has answered yet.")
    if not name:
        raise ApiError(f"`model` is missing. Choose one of: {', '.join(entries)}.", "model")
    tenants = (settings.tenants or {}).values()
    if name in settings.models or any(name in (each.models or ()) for each in tenants):
        raise unavailable(f"No replica serves {quote(name)} yet.")
    raise unknown_model(name, entries)


async def _follow_alias(
    name: str, alias: AliasSettings, body: Json, label: bytes, fleet: Fleet
) -> list[Resolved]:
    """Its side, its fallbacks, and then its other sides: a canary must not get all the overflow."""
    own_side, *other_sides = rank_sides({each: alias.weights[each] for each in alias.sides}, label)
    targets = dict.fromkeys((own_side, *alias.fallbacks), True)
    targets |= {each: False for each in other_sides if each not in targets}

    def choices() -> list[Resolved]:
        return [
            each._replace(alias=name, is_fallback=target != own_side, takes_overflow=takes_overflow)
            for target, takes_overflow in targets.items()
            for each in _best_first(_meanings(target, fleet), label, fleet)
        ]

    if not (found := choices()):
        await fleet.probe_until(lambda: bool(choices()))
    if not (found := found or choices()):
        raise unavailable(f"No replica serves a model of the alias {quote(name)} yet.")
    return _holder_first(found, body)


def _meanings(name: str, fleet: Fleet) -> list[Resolved]:
    """As the catalog has them, or else as it will once an adapter has been loaded."""
    found, adapter = fleet.catalog.look_up(name), fleet.adapters.declared.get(name)
    if found or not adapter:
        return found
    return [Resolved(each.model, name, True) for each in fleet.catalog.look_up(adapter.model)]


def _holder_first(found: list[Resolved], body: Json) -> list[Resolved]:
    """Only one model will do for a response whose history the gateway does not have."""
    response_id = str(body.get("previous_response_id"))
    return sorted(found, key=lambda each: response_id not in each.model.responses)


def _best_first(found: list[Resolved], label: bytes, fleet: Fleet) -> list[Resolved]:
    """For a name that several models share. Their keys and costs cannot be compared.

    So a conversation is hashed to one of all their replicas, and goes to that one's model, unless
    that has over twice the load of another. Gateways agree on this, and a chat keeps its cache.
    """
    if len(found) < 2:
        return found
    able, policy = {each: _able(each) for each in found}, fleet.config.policy
    loads = {
        each: (each.model.router.held_requests + sum(len(e.in_flight) for e in own)) / len(own)
        for each, own in able.items()
        if own
    }

    def score(each: Resolved) -> tuple[float, ...]:
        if each not in loads:
            return (0,)
        if policy in ("round-robin", "least-loaded"):
            load = loads[each] if policy == "least-loaded" else 0
            return 1, -load, -min(e.chosen_at for e in able[each])
        has_room = loads[each] <= 2 * min(loads.values()) + 1
        return 1, has_room, max(rendezvous_weight(e.name, label) for e in able[each])

    return sorted(found, key=score, reverse=True)


def _able(choice: Resolved) -> list[Endpoint]:
    endpoints = choice.model.router.all_endpoints
    return [each for each in endpoints if each.healthy and choice.name in each.replica.weights]

"""Resolve: from a request's `model` to a base model and an adapter that can be served now."""

from warmroute_core.errors import ApiError, quote, unavailable, unknown_model
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.settings.schema import Settings


async def resolve(name: object, fleet: Fleet, settings: Settings) -> tuple[ServedModel, str | None]:
    if name is not None and not isinstance(name, str):
        raise ApiError(f"`model` must be a string, not {type(name).__name__}.", "model")
    look_up = fleet.catalog.look_up
    found = look_up(name)
    if name in fleet.adapters.declared and not (found and found[1] is None):  # a base name wins
        await fleet.adapters.ensure_loaded(name)
        found = look_up(name)
    if found is None:  # it may have been loaded a moment ago
        await fleet.probe_until(lambda: look_up(name) is not None)
    if found := found or look_up(name):
        return found
    if not (entries := fleet.entries()):
        raise unavailable("No replica has answered yet.")
    if not name:
        raise ApiError(f"`model` is missing. Choose one of: {', '.join(entries)}.", "model")
    tenants = (settings.tenants or {}).values()
    if name in settings.models or any(name in (each.models or ()) for each in tenants):
        raise unavailable(f"No replica serves {quote(name)} yet.")
    raise unknown_model(name, entries)

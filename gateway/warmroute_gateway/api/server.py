"""Puts a gateway together: one application for clients, and one for operators."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from warmroute_core.errors import unavailable, unknown_model
from warmroute_core.web import SHUTDOWN, json_response, new_application, refuse_if_stopping
from warmroute_gateway.api.admin import admin_application
from warmroute_gateway.api.apis import APIS
from warmroute_gateway.api.forward import Forwarder
from warmroute_gateway.api.tenants import Tenants
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.fleet import Fleet, open_fleet
from warmroute_gateway.monitoring.recording import recording_to
from warmroute_gateway.monitoring.request_stats import RequestStats
from warmroute_gateway.settings.file import SettingsFile
from warmroute_gateway.settings.schema import Settings


@dataclass(frozen=True, slots=True)
class Gateway:
    client_app: web.Application
    admin_app: web.Application
    fleet: Fleet


@contextlib.asynccontextmanager
async def open_gateway(config: GatewayConfig) -> AsyncIterator[Gateway]:
    file, tenants = SettingsFile(config), Tenants()
    settings = file.read()
    tenants.apply(settings.tenants)
    stats = RequestStats()
    async with contextlib.AsyncExitStack() as stack:
        if config.record:
            recording = await stack.enter_async_context(recording_to(config.record, config.secret))
            stats.on_served = recording.add
        fleet = await stack.enter_async_context(open_fleet(config, settings))

        def apply(settings: Settings) -> None:
            tenants.apply(settings.tenants)
            fleet.apply(settings)

        fleet.spawn(file.follow(apply))
        fleet.spawn(stats.keep_time(fleet))
        client_app = _client_application(fleet, tenants, stats)
        yield Gateway(client_app, admin_application(fleet, file, stats), fleet)


def _client_application(fleet: Fleet, tenants: Tenants, stats: RequestStats) -> web.Application:
    def entries_for(request: web.Request) -> dict[str, dict[str, Any]]:
        tenant, entries = tenants.authenticate(request), fleet.entries()
        return {name: each for name, each in entries.items() if not tenant or tenant.may_use(name)}

    async def models(request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(entries_for(request).values())})

    async def model(request: web.Request) -> web.Response:
        name, entries = request.match_info["name"], entries_for(request)
        if name not in entries:
            raise unknown_model(name, entries)
        return json_response(entries[name])

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def ready(request: web.Request) -> web.Response:
        refuse_if_stopping(request)
        if not fleet.ready:
            raise unavailable("No replica is healthy.")
        return web.Response()

    def stop_holding() -> None:
        for served in fleet.models.values():
            served.router.holds = False
            served.router.wake()

    app, forwarder = new_application(), Forwarder(fleet, tenants, stats)
    app[SHUTDOWN].on_begin.append(stop_holding)
    for path in APIS:
        app.router.add_post(path, forwarder.handle)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/models/{name:.+}", model)
    app.router.add_get("/health", health)
    app.router.add_get("/ready", ready)
    app.router.add_route("*", "/{path:.*}", forwarder.handle)  # the config file can add paths
    return app

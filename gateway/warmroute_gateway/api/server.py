"""The gateway's two applications: one for clients, and one for operators."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from warmroute_core.errors import unknown_model
from warmroute_core.web import json_response, metrics_response, new_application
from warmroute_gateway.api.endpoints import ENDPOINTS
from warmroute_gateway.api.forward import Forwarder
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.fleet import Fleet, open_fleet, unavailable
from warmroute_gateway.insight.metrics import GatewayMetrics


@dataclass(frozen=True, slots=True)
class Gateway:
    client_app: web.Application
    admin_app: web.Application
    fleet: Fleet


@contextlib.asynccontextmanager
async def open_gateway(config: GatewayConfig) -> AsyncIterator[Gateway]:
    async with open_fleet(config) as fleet:
        metrics = GatewayMetrics(fleet)
        yield Gateway(_client_app(fleet, metrics), _admin_app(metrics), fleet)


def _client_app(fleet: Fleet, metrics: GatewayMetrics) -> web.Application:
    async def models(_: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(fleet.entries().values())})

    async def model(request: web.Request) -> web.Response:
        name, entries = request.match_info["name"], fleet.entries()
        if name not in entries:
            raise unknown_model(name, entries)
        return json_response(entries[name])

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def ready(_: web.Request) -> web.Response:
        if not fleet.ready:
            raise unavailable("No replica is healthy.")
        return web.Response()

    app = new_application()
    for path, endpoint in ENDPOINTS.items():
        app.router.add_post(path, Forwarder(fleet, metrics, endpoint).handle)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/models/{name:.+}", model)
    app.router.add_get("/health", health)
    app.router.add_get("/ready", ready)
    return app


def _admin_app(metrics: GatewayMetrics) -> web.Application:
    async def page(_: web.Request) -> web.Response:
        return metrics_response(metrics.registry)

    app = new_application()
    app.router.add_get("/metrics", page)
    return app

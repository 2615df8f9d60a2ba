"""The client port: OpenAI's and Anthropic's routes."""

import re
import time

from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.errors import unavailable, unknown_model
from warmroute_core.overload.manager import OverloadManager
from warmroute_core.uploads import ENCODINGS
from warmroute_core.web import (
    SHUTDOWN,
    as_api_error,
    bearer_token,
    json_response,
    new_application,
    refuse_if_stopping,
    request_id,
)
from warmroute_gateway.pipeline.apis import APIS, BY_LOAD
from warmroute_gateway.pipeline.pipeline import Pipeline
from warmroute_gateway.pipeline.read import Incoming
from warmroute_gateway.relay.relay import Relay, Upstreams

_JSON_TYPES = re.compile("json|text/plain|octet-stream|urlencoded")
"""Clients send JSON under the last three when they are not told to give a type."""


def client_application(
    pipeline: Pipeline, upstreams: Upstreams, overload: OverloadManager
) -> web.Application:
    fleet = pipeline.fleet

    async def forward(request: web.Request) -> web.StreamResponse:
        path, settings = request.path, pipeline.file.settings
        if path not in APIS and path not in settings.load_routed_paths:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        api, session = APIS.get(path, BY_LOAD), request.headers.get("x-session-id")
        keys, is_opaque = _keys(request), _may_not_be_json(request)
        now_s, size = time.monotonic(), request.content_length or 0
        incoming = Incoming(request_id.get(), path, api, now_s, keys, session, is_opaque, size)
        relay = Relay(request, upstreams, pipeline.file)
        try:
            if reply := await pipeline.serve(incoming, relay):
                return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        except Exception as raised:
            if not relay.has_begun or isinstance(raised, ConnectionError):
                raise
            await relay.fail(api.error_event(as_api_error(raised, request), incoming.id))
        assert relay.response is not None
        return relay.response

    def entries_for(request: web.Request) -> dict[str, Json]:
        tenant, entries = pipeline.tenants.authenticate(_keys(request)), fleet.entries()
        if tenant is None:
            return entries
        return {name: _public(each) for name, each in entries.items() if tenant.may_use(name)}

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

    app = new_application(overload)
    app[SHUTDOWN].on_begin.append(pipeline.state.stop_holding)
    for path in APIS:
        app.router.add_post(path, forward)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/models/{name:.+}", model)
    app.router.add_get("/health", health)
    app.router.add_get("/ready", ready)
    app.router.add_route("*", "/{path:.*}", forward)  # the config file can add paths
    return app


def _public(entry: Json) -> Json:
    """A folder's name can say who else is served here."""
    root = str(entry.get("root"))
    is_private = entry.get("parent") or root.startswith(("/", ".", "~")) or "://" in root
    return entry | {"root": entry["id"]} if is_private else entry


def _may_not_be_json(request: web.Request) -> bool:
    kind = request.headers.get("Content-Type", "json").lower()
    encoding = request.headers.get("Content-Encoding")
    return (encoding is not None and encoding.lower() not in ENCODINGS) or not _JSON_TYPES.search(
        kind
    )


def _keys(request: web.Request) -> list[str]:
    """Anthropic's SDK sends `x-api-key`, and may send both."""
    return list(filter(None, (bearer_token(request), request.headers.get("x-api-key"))))

"""A request's way through the gateway: read it, choose a replica, relay, settle."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from warmroute_core.errors import ApiError, quote
from warmroute_core.scope import Scope
from warmroute_core.web import parse_object, request_id
from warmroute_gateway.fleet.fleet import Fleet, unavailable
from warmroute_gateway.insight.metrics import GatewayMetrics
from warmroute_gateway.prompts.reader import PromptReader
from warmroute_gateway.relay.exchange import relay
from warmroute_gateway.relay.headers import lines_to_replica
from warmroute_gateway.relay.upstream import UnreachableError, UpstreamError
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Dispatch, Target

Read = Callable[[PromptReader, dict[str, Any], int, Scope], Awaitable[Prompt]]

_MAX_BROKEN_ATTEMPTS = 2
"""A request that crashes replicas must not be offered to all of them."""


class Forwarder:
    """Serves one route, whose prompts `read` understands."""

    def __init__(self, fleet: Fleet, metrics: GatewayMetrics, read: Read) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._read = read

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrival_s = time.monotonic()
        raw = await request.read()
        body = parse_object(raw)
        model, adapter = await self._fleet.resolve(body.get("model"))
        salt = body.get("cache_salt")
        scope = Scope(model.name, adapter, salt if isinstance(salt, str) else None)
        prompt = await self._read(model.reader, body, len(raw), scope)
        del body  # it is several times the size of `raw`, and a stream lasts for minutes

        tried: list[Target] = []
        broken: list[str] = []
        while dispatch := model.router.dispatch(prompt, time.monotonic(), avoid=tried):
            tried.append(dispatch.target)
            try:
                return await self._send(request, raw, dispatch, arrival_s)
            except UnreachableError as error:
                self._fleet.replicas[dispatch.target.name].eject(str(error))
            except UpstreamError as error:
                broken.append(f"{dispatch.target.name} did not answer: {error}.")
                if len(broken) == _MAX_BROKEN_ATTEMPTS:
                    break
        if broken:
            raise ApiError(" ".join(broken), status=502)
        raise unavailable(f"No healthy replica serves {quote(adapter or model.name)}.")

    async def _send(
        self, request: web.Request, raw: bytes, dispatch: Dispatch, arrival_s: float
    ) -> web.StreamResponse:
        """Relay to the chosen replica, and release its load however that ends."""
        target, served = dispatch.target, False

        def on_first_token() -> None:
            nonlocal served
            served = True  # the prompt is cached now, even if the client leaves
            target.first_token(dispatch)
            histogram = self._metrics.time_to_first_token.labels(dispatch.prompt.scope.model)
            histogram.observe(time.monotonic() - arrival_s)

        try:
            upstream, identifier = self._fleet.replicas[target.name].upstream, request_id(request)
            lines = lines_to_replica(request.headers.items(), identifier)
            head = upstream.request_head(request.rel_url.raw_path_qs, lines, len(raw))
            headers = {
                "x-request-id": identifier,
                "x-warmroute-replica": target.name,
                "x-warmroute-predicted-cached-tokens": str(dispatch.cached_tokens),
            }
            response = await relay(request, upstream, head, raw, headers, on_first_token)
            served = response.status == 200
            return response
        finally:
            target.end(dispatch, time.monotonic(), served=served)

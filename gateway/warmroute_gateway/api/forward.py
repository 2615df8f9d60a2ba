"""A request's way through the gateway: read it, wait for a replica, relay, settle."""

import time
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from warmroute_core.errors import ApiError, quote
from warmroute_core.scope import Scope
from warmroute_core.web import parse_object, request_id
from warmroute_gateway.api.endpoints import (
    CHAT,
    RESPONSES,
    Endpoint,
    count_in,
    prompts_in,
    with_fields,
)
from warmroute_gateway.fleet.dialects import DIALECTS
from warmroute_gateway.fleet.fleet import Fleet, unavailable
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.insight.metrics import GatewayMetrics
from warmroute_gateway.relay.exchange import relay
from warmroute_gateway.relay.headers import lines_to_replica
from warmroute_gateway.relay.upstream import UnreachableError, UpstreamError
from warmroute_gateway.relay.watch import Watcher
from warmroute_gateway.routing.target import Dispatch
from warmroute_gateway.routing.ticket import Ticket

_MAX_BROKEN_ATTEMPTS = 2
"""A request that crashes replicas must not be offered to all of them."""
_MAX_SEQUENCES = 1024
_UNUSUAL = (
    "add_special_tokens",
    "chat_template",
    "previous_response_id",
    "prompt_logprobs",
    "truncate_prompt_tokens",
)


@dataclass(frozen=True, slots=True)
class _Call:
    """What is kept of a request. Its parsed body is several times larger, and is let go."""

    raw: bytes
    model: ServedModel
    ticket: Ticket
    changes: dict[str, Any]
    lacks_usage: bool
    is_typical: bool
    """Whether its usage can be compared with what we counted and predicted."""


class Forwarder:
    """Serves one route."""

    def __init__(self, fleet: Fleet, metrics: GatewayMetrics, endpoint: Endpoint) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._endpoint = endpoint

    async def handle(self, request: web.Request) -> web.StreamResponse:
        call = await self._read(request)
        broken: list[str] = []
        while dispatch := await call.model.dispatcher.dispatch(call.ticket):
            call.ticket.avoid.append(dispatch.target)
            try:
                return await self._send(request, call, dispatch)
            except UnreachableError as error:
                self._fleet.replica_of(dispatch.target).eject(str(error))
            except UpstreamError as error:
                broken.append(f"{dispatch.target.name} did not answer: {error}.")
                if len(broken) == _MAX_BROKEN_ATTEMPTS:
                    break
        if broken:
            raise ApiError(" ".join(broken), status=502)
        if call.ticket.only:
            raise unavailable(f"{call.ticket.only.name} has the previous response, and is down.")
        scope = call.ticket.prompt.scope
        raise unavailable(f"No healthy replica serves {quote(scope.adapter or scope.model)}.")

    async def _read(self, request: web.Request) -> _Call:
        arrival_s, endpoint = time.monotonic(), self._endpoint
        raw = await request.read()
        body = parse_object(raw)
        model, adapter = await self._fleet.resolve(body.get("model"))
        salt = body.get("cache_salt")
        scope = Scope(model.name, adapter, salt if isinstance(salt, str) else None)
        session = request.headers.get("x-session-id") or body.get("prompt_cache_key")
        sequences = (count_in(body, "n") or 1) * prompts_in(body)
        ticket = Ticket(
            await endpoint.read(model.reader, body, scope),
            arrival_s,
            streamed=body.get("stream") is True,
            sequences=min(sequences, _MAX_SEQUENCES),
            max_tokens=count_in(body, "max_completion_tokens", "max_tokens", "max_output_tokens"),
            size_bytes=len(raw),
            session=session if isinstance(session, str) else None,
        )
        if endpoint is CHAT and model.other_rules:
            ticket.variants = {
                name: await model.reader.read_chat(body, scope, rules)
                for name, rules in model.other_rules.items()
            }
        if endpoint is RESPONSES and isinstance(previous := body.get("previous_response_id"), str):
            ticket.only = model.responses.get(previous)

        changes, extras = {}, body.get("vllm_xargs")
        if isinstance(extras, dict) and extras.pop("kv_cache_report_mode", None):
            changes["vllm_xargs"] = extras  # it would announce hits as stores, with no removals
        options = body.get("stream_options")
        lacks_usage = options in (None, {}, {"include_usage": False})
        return _Call(
            raw,
            model,
            ticket,
            changes,
            lacks_usage=lacks_usage and ticket.streamed and endpoint.has_optional_usage,
            is_typical=sequences == 1 and all(body.get(name) is None for name in _UNUSUAL),
        )

    async def _send(
        self, request: web.Request, call: _Call, dispatch: Dispatch
    ) -> web.StreamResponse:
        """Relay to the chosen replica, and release its load however that ends."""
        model, target, served = call.model, dispatch.target, False
        dialect = DIALECTS[target.dialect]

        def on_first_token() -> None:
            nonlocal served
            served, now_s = True, time.monotonic()  # the prompt is cached even if the client leaves
            target.first_token(dispatch, now_s)
            model.dispatcher.review()
            self._metrics.observe_first_token(model.name, now_s - call.ticket.arrival_s)

        adds_usage = call.lacks_usage and dialect.streams_usage
        watcher = Watcher(
            on_first_token, token_mark=self._endpoint.token_mark, hides_usage=adds_usage
        )
        try:
            changes = dict(call.changes)
            if adds_usage:
                changes["stream_options"] = {"include_usage": True}
            if dialect.qualifies_adapters and dispatch.prompt.scope.adapter:
                changes["model"] = f"{model.name}:{dispatch.prompt.scope.adapter}"
            body, identifier = with_fields(call.raw, changes), request_id(request)
            replica, rank, rank_number = self._fleet.place_of(target)
            lines = lines_to_replica(request.headers.items(), identifier, rank_number)
            head = replica.upstream.request_head(request.rel_url.raw_path_qs, lines, len(body))
            headers = {
                "x-request-id": identifier,
                "x-warmroute-replica": target.name,
                "x-warmroute-predicted-cached-tokens": str(target.in_engine_tokens(dispatch)),
            }
            response = await relay(request, replica.upstream, head, body, headers, watcher)
            served = response.status == 200
            if served and dispatch.prompt.length:
                rank.note_answer(watcher.usage)
            return response
        finally:
            usage = watcher.usage if call.is_typical and dispatch.prompt.length else None
            target.end(dispatch, time.monotonic(), served=served, usage=usage)
            model.dispatcher.review()
            if usage and usage.prompt_tokens:
                model.reader.check_count(dispatch.prompt, usage.prompt_tokens)
            if watcher.answer_id and self._endpoint is RESPONSES:
                model.remember_response(watcher.answer_id, target)

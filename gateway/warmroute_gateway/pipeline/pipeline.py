"""The steps of one request, in order: admit, resolve, read, plan, attempt and settle."""

import os
import time

from msgspec.structs import replace

from warmroute_core.errors import ApiError
from warmroute_core.overload.manager import current_allowance
from warmroute_gateway.catalog.catalog import Resolved
from warmroute_gateway.pipeline.admit import Tenant, Tenants, check_rights
from warmroute_gateway.pipeline.apis import RESPONSES
from warmroute_gateway.pipeline.attempt import Attempt, Reply, Transport, UpstreamError
from warmroute_gateway.pipeline.body import RequestBody
from warmroute_gateway.pipeline.engine_errors import message_in
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.pipeline.plan import next_plan
from warmroute_gateway.pipeline.rate_limit_headers import rate_limit_headers
from warmroute_gateway.pipeline.read import Incoming, ParsedRequest, Reading, read
from warmroute_gateway.pipeline.resolve import resolve
from warmroute_gateway.pipeline.retry import Retries
from warmroute_gateway.pipeline.retry_budget import RetryBudget
from warmroute_gateway.pipeline.settle import settle_attempt, settle_body, settle_request
from warmroute_gateway.pipeline.split import run_split
from warmroute_gateway.pipeline.turn import Turn
from warmroute_gateway.state.local import State


class Pipeline:
    def __init__(self, state: State, listeners: list[Listener]) -> None:
        self.state, self.fleet, self.file = state, state.fleet, state.file
        self.tenants = Tenants()
        self.file.subscribe(lambda settings: self.tenants.apply(settings.tenants, state.quotas))
        self._listeners = listeners
        self._early_listeners = [e for e in listeners if type(e).on_start is not Listener.on_start]
        self._budget = RetryBudget()
        self._ids_in_use: set[str] = set()

    async def serve(self, incoming: Incoming, transport: Transport) -> Reply | None:
        """Gives the answer to send, or None if the transport has streamed it."""
        info, allowance, body, leave = RequestInfo(incoming), current_allowance.get(), None, None
        for listener in self._early_listeners:
            listener.on_start(info)
        try:
            info.tenant = tenant = self.tenants.authenticate(incoming.api_keys)
            if tenant:
                leave = await tenant.admit(incoming.declared_bytes, incoming.arrived_at)
                allowance.join(tenant.flow)
            body = RequestBody(await transport.read_body(), allowance, is_opaque=incoming.is_opaque)
            if tenant and body.size != incoming.declared_bytes:  # chunked or compressed
                tenant.check_budget(body.size, time.monotonic())
            info.request = await self.prepare(incoming, body, tenant)
            reply = await self._answer(info, info.request, transport)
            info.status = reply.status if reply else 200
            info.error = message_in(reply) if reply and info.attempts[-1].was_refused else None
            return reply
        except Exception as error:
            if isinstance(error, ApiError):
                _note_refusal(info, error)
            elif not isinstance(error, ConnectionError):
                info.status = 500
            raise
        finally:
            if leave:
                leave()
            self._end(info, body)

    async def prepare(
        self,
        incoming: Incoming,
        body: RequestBody,
        tenant: Tenant | None,
        choices: list[Resolved] | None = None,
    ) -> ParsedRequest:
        """The steps before a plan. `/explain` takes these too, and so does a fall-back."""
        fleet, settings, turn = self.fleet, self.file.settings, None
        parsed = await body.parse(is_tenants=tenant is not None)
        if tenant and choices is None:
            check_rights(tenant, parsed.fields or {}, fleet.catalog, settings)
            tenant.check_budget(body.size, time.monotonic())  # others may have spent it since
        if incoming.api is RESPONSES and parsed.fields is not None:
            turn = Turn(body, tenant.name if tenant else None, self.state)
            parsed = await turn.recall(parsed)
        reading = Reading(incoming, body, parsed, tenant, turn, is_first=choices is None)
        if choices is None:
            choices = await resolve(parsed.fields or {}, incoming.session, tenant, fleet, settings)
        request = await read(reading, choices, fleet, settings)
        body.allowance.release_parsed()
        body.allowance.hold(request.routing.size_bytes)
        return request

    async def _fall_back(
        self, incoming: Incoming, request: ParsedRequest, choices: list[Resolved]
    ) -> ParsedRequest:
        """Read it again, for the next model that may serve it."""
        request.routing.history.note_unserved()
        again = await self.prepare(incoming, request.body, request.tenant, choices)
        return replace(again, prompt_tokens=request.prompt_tokens)  # as it has been charged

    async def _answer(
        self, info: RequestInfo, request: ParsedRequest, transport: Transport
    ) -> Reply | None:
        if request.tenant:
            await request.tenant.spend(request.prompt_tokens, time.monotonic(), request.body.size)
        now_s, upstream_id = time.monotonic(), info.incoming.id
        self._budget.note_request(now_s)
        if upstream_id in self._ids_in_use:  # an engine may take two with one id for one request
            upstream_id = f"{upstream_id[:100]}-{os.urandom(8).hex()}"
        self._ids_in_use.add(upstream_id)
        info.routed_at = now_s
        retries = Retries(request, info.incoming.path, self._budget, transport)
        try:
            while True:
                if plan := await next_plan(retries, self.state):
                    attempt = Attempt(request, plan, upstream_id, retries.suspects.blame_all_but)
                    if plan.prefill:
                        attempt.prefill = Attempt(
                            request, plan, upstream_id, lambda _: None, plan.prefill
                        )
                    info.attempts.append(attempt)
                    await self._try(info, attempt, retries, transport)
                elif retries.can_fall_back:
                    request = await self._fall_back(info.incoming, request, retries.fallbacks)
                    retries.turn_to(request)
                    info.request = request
                else:
                    info.request = retries.last_tried
                    return retries.final_reply()
        finally:
            self._ids_in_use.remove(upstream_id)

    def _end(self, info: RequestInfo, body: RequestBody | None) -> None:
        info.ended_at, served = time.monotonic(), None
        if info.status == 499 and info.attempts and info.attempts[-1].is_whole:
            info.status = 200  # a client may hang up as soon as it has the last event
        if info.request and info.routed_at is not None:
            served = settle_request(info, info.request)
        if body:
            settle_body(info, body)
        for listener in self._listeners:
            listener.on_end(info, served)
        if served:
            self._announce(served)

    def _announce(self, served: Served) -> None:
        """The answer goes first, and so do streams under way when many requests end together."""
        allowance, prompt = served.request.body.allowance, served.plan.leg.prompt
        size = (len(prompt.text) - min(len(prompt.text), prompt.recalled_bytes)) // 16 + 512

        def notify() -> None:
            for listener in self._listeners:
                listener.on_served(served)

        allowance.manager.pacer.defer(allowance.flow, size, notify)

    async def _try(
        self, info: RequestInfo, attempt: Attempt, retries: Retries, transport: Transport
    ) -> None:
        try:
            try:
                for listener in self._early_listeners:
                    listener.on_attempt(info, attempt)
                overrides, adapters = retries.overrides, self.fleet.adapters
                if prefill := attempt.prefill:
                    prefill.trace_headers = attempt.trace_headers
                    reply = await run_split(attempt, prefill, transport, overrides, adapters)
                else:
                    reply = await attempt.run(transport.send, overrides, adapters)
            finally:
                settle_attempt(attempt, self.state)
            retries.take_reply(attempt, reply)
        except UpstreamError as error:
            await retries.take_error(attempt, error)
        finally:
            for each in (attempt.prefill, attempt):
                if each and each.failure:
                    for listener in self._listeners:
                        listener.on_failed_attempt(each, *each.failure)


def _note_refusal(info: RequestInfo, error: ApiError) -> None:
    info.status, info.error = error.status, str(error)
    if info.tenant:
        limits = rate_limit_headers(info.tenant.quota, info.incoming.path)
        error.headers = {**(error.headers or {}), **limits}

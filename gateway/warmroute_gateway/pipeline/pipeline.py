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
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.pipeline.plan import next_plan
from warmroute_gateway.pipeline.read import Incoming, ParsedRequest, read
from warmroute_gateway.pipeline.resolve import resolve
from warmroute_gateway.pipeline.retry import Retries
from warmroute_gateway.pipeline.retry_budget import RetryBudget
from warmroute_gateway.pipeline.settle import settle_attempt, settle_body, settle_request
from warmroute_gateway.state.local import State


class Pipeline:
    def __init__(self, state: State, listeners: list[Listener]) -> None:
        self.state, self.fleet, self.file = state, state.fleet, state.file
        self.tenants = Tenants()
        self.file.subscribe(lambda settings: self.tenants.apply(settings.tenants, state.quotas))
        self._listeners = listeners
        self._budget = RetryBudget()
        self._ids_in_use: set[str] = set()

    async def serve(self, incoming: Incoming, transport: Transport) -> Reply | None:
        """Gives the answer to send, or None if the transport has streamed it."""
        info, allowance, body, leave = RequestInfo(incoming), current_allowance.get(), None, None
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
            return reply
        except Exception as error:
            if not isinstance(error, ConnectionError):
                info.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            if leave:
                leave()
            if body:
                settle_body(info, body)
            for listener in self._listeners:
                listener.on_end(info)

    async def prepare(
        self,
        incoming: Incoming,
        body: RequestBody,
        tenant: Tenant | None,
        choices: list[Resolved] | None = None,
    ) -> ParsedRequest:
        """The steps before a plan. `/explain` takes these too, and so does a fall-back."""
        fleet, settings = self.fleet, self.file.settings
        parsed = await body.parse(is_tenants=tenant is not None)
        if choices is None:
            if tenant:
                check_rights(tenant, parsed.fields or {}, fleet.catalog)
                tenant.check_budget(body.size, time.monotonic())  # others may have spent it since
            previous = (parsed.fields or {}).get("previous_response_id")
            if previous and incoming.api is RESPONSES:
                await self.state.recall_response(str(previous))
            choices = await resolve(parsed.fields or {}, incoming.session, fleet, settings)
        request = await read(incoming, body, parsed, tenant, choices, fleet, settings)
        body.allowance.release_parsed()
        body.allowance.hold(request.routing.size_bytes)
        return request

    async def _fall_back(self, incoming: Incoming, request: ParsedRequest) -> ParsedRequest:
        """Read it again, for the next model that has the name."""
        again = await self.prepare(incoming, request.body, request.tenant, request.fallbacks)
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
                if plan := await next_plan(retries, self.fleet, self.state):
                    attempt = Attempt(request, plan, upstream_id, retries.suspects.blame_all_but)
                    info.attempts.append(attempt)
                    await self._try(attempt, retries, transport)
                elif retries.can_fall_back:
                    request = info.request = await self._fall_back(info.incoming, request)
                    retries.turn_to(request)
                else:
                    break
            return retries.final_reply()
        finally:
            self._ids_in_use.remove(upstream_id)
            if served := settle_request(info, request):
                self._announce(served)

    def _announce(self, served: Served) -> None:
        """The answer goes first, and so do streams under way when many requests end together."""
        allowance, prompt = served.request.body.allowance, served.plan.leg.prompt
        size = (len(prompt.text) - min(len(prompt.text), prompt.recalled_bytes)) // 16 + 512

        def notify() -> None:
            for listener in self._listeners:
                listener.on_served(served)

        allowance.manager.pacer.defer(allowance.flow, size, notify)

    async def _try(self, attempt: Attempt, retries: Retries, transport: Transport) -> None:
        try:
            try:
                reply = await attempt.run(transport, retries.overrides, self.fleet.adapters)
            finally:
                settle_attempt(attempt, self.state)
            retries.take_reply(attempt, reply)
        except UpstreamError as error:
            await retries.take_error(attempt, error)
        finally:
            if attempt.failure:
                for listener in self._listeners:
                    listener.on_failed_attempt(attempt, *attempt.failure)

"""The steps of one request, in order: admit, resolve, read, plan, attempt and settle."""

import asyncio
import os
import time

from msgspec.structs import replace

from warmroute_core.errors import ApiError
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.pipeline.admit import Tenant, Tenants, admit, check_rights
from warmroute_gateway.pipeline.attempt import Attempt, Reply, Transport, UpstreamError
from warmroute_gateway.pipeline.events import Listener, RequestInfo
from warmroute_gateway.pipeline.plan import Planner
from warmroute_gateway.pipeline.read import Incoming, ParsedRequest, parse_body, read
from warmroute_gateway.pipeline.resolve import resolve
from warmroute_gateway.pipeline.retry import Retries
from warmroute_gateway.pipeline.retry_budget import RetryBudget
from warmroute_gateway.pipeline.settle import settle_attempt, settle_request
from warmroute_gateway.settings.file import SettingsFile


class Pipeline:
    def __init__(self, fleet: Fleet, file: SettingsFile, listeners: list[Listener]) -> None:
        self.fleet, self.file, self.tenants = fleet, file, Tenants()
        self._listeners = listeners
        self._planner, self._budget = Planner(fleet), RetryBudget()
        self._ids_in_use: set[str] = set()

    async def serve(self, incoming: Incoming, transport: Transport) -> Reply | None:
        """Gives the answer to send, or None if the transport has streamed it."""
        info = RequestInfo(incoming)
        try:
            info.tenant = self.tenants.authenticate(incoming.api_keys)
            with admit(info.tenant):
                raw = await transport.read_body()
                info.request = await self.prepare(incoming, raw, info.tenant)
                reply = await self._answer(info, info.request, transport)
            info.status = reply.status if reply else 200
            return reply
        except Exception as error:
            if not isinstance(error, ConnectionError):
                info.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            for listener in self._listeners:
                listener.on_end(info)

    async def prepare(self, incoming: Incoming, raw: bytes, tenant: Tenant | None) -> ParsedRequest:
        """The steps before a plan. `/explain` takes these too."""
        body, fleet, settings = parse_body(incoming, raw, tenant), self.fleet, self.file.settings
        if tenant:
            check_rights(tenant, body or {}, fleet.catalog)
            tenant.check_budget(incoming.arrived_at)  # before any adapter gives up its slot
        choices = await resolve(body or {}, incoming.session, fleet, settings)
        return await read(incoming, raw, body, tenant, choices, fleet, settings)

    async def _fall_back(self, incoming: Incoming, request: ParsedRequest) -> ParsedRequest:
        """Read it again, for the next model that has the name."""
        raw, tenant, settings = request.raw, request.tenant, self.file.settings
        body = parse_body(incoming, raw, tenant)
        again = await read(incoming, raw, body, tenant, request.fallbacks, self.fleet, settings)
        return replace(again, prompt_tokens=request.prompt_tokens)  # as it has been charged

    async def _answer(
        self, info: RequestInfo, request: ParsedRequest, transport: Transport
    ) -> Reply | None:
        now_s, upstream_id = time.monotonic(), info.incoming.id
        if request.tenant:
            request.tenant.spend(request.prompt_tokens, now_s)
        self._budget.note_request(now_s)
        if upstream_id in self._ids_in_use:  # an engine may take two with one id for one request
            upstream_id = f"{upstream_id[:100]}-{os.urandom(8).hex()}"
        self._ids_in_use.add(upstream_id)
        info.routed_at = now_s
        retries = Retries(request, info.incoming.path, self._budget, transport)
        try:
            while True:
                if plan := await self._planner.next_plan(retries, self.file.settings.limits):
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
                for listener in self._listeners:  # the answer goes first
                    asyncio.get_running_loop().call_soon(listener.on_served, served)

    async def _try(self, attempt: Attempt, retries: Retries, transport: Transport) -> None:
        try:
            try:
                reply = await attempt.run(transport, retries.overrides, self.fleet.adapters)
            finally:
                settle_attempt(attempt)
            retries.take_reply(attempt, reply)
        except UpstreamError as error:
            await retries.take_error(attempt, error)
        finally:
            if attempt.failure:
                for listener in self._listeners:
                    listener.on_failed_attempt(attempt, *attempt.failure)

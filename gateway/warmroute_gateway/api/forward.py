"""A request's way through the gateway: admit it, read it, deliver its answer, account for it."""

import asyncio
import logging
import os
import time

from aiohttp import web

from warmroute_core.errors import ApiError
from warmroute_core.web import read_body, request_id
from warmroute_gateway.api.apis import APIS, BY_LOAD, Api
from warmroute_gateway.api.attempt import Attempt
from warmroute_gateway.api.budget import RetryBudget
from warmroute_gateway.api.call import Call, read_call
from warmroute_gateway.api.delivery import Delivery
from warmroute_gateway.api.tenants import Tenant, Tenants
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.monitoring.request_stats import RequestStats, Served
from warmroute_gateway.relay.downstream import Downstream, SlowReaderError

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, fleet: Fleet, tenants: Tenants, stats: RequestStats) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._stats = stats
        self._budget = RetryBudget()
        self._ids_in_use: set[str] = set()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        api, began_s = self._api_of(request), time.monotonic()
        tenant = call = delivery = None
        status = 499  # unless we learn otherwise, the client has left
        try:
            if tenant := self._tenants.authenticate(request):
                tenant.enter()
            try:
                raw = await read_body(request)
                call = await read_call(request, raw, began_s, api, self._fleet, tenant)
                delivery = Delivery(call, self._fleet, self._budget, self._stats)
                response = await self._deliver(request, call, delivery)
            finally:
                if tenant:
                    tenant.leave()
            status = delivery.error.status if delivery.error else response.status
            return response
        except SlowReaderError:
            log.warning("The client was cut off: it read nothing for `limits.slow_reader_s`")
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):
                status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            model = call.model.name if call else ""
            self._stats.requests[model, tenant.name if tenant else "", str(status)] += 1
            if status >= 500 or self._fleet.config.enable_log_requests:
                _log_request(request, tenant, delivery, status, time.monotonic() - began_s)

    def _api_of(self, request: web.Request) -> Api:
        api = APIS.get(request.path)
        if api is None and request.path not in self._fleet.settings.load_routed_paths:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        return api or BY_LOAD

    async def _deliver(
        self, request: web.Request, call: Call, delivery: Delivery
    ) -> web.StreamResponse:
        now_s, upstream_id = time.monotonic(), request_id.get()
        if call.tenant:
            call.tenant.spend(call.prompt_tokens, now_s)
        self._budget.note_request(now_s)
        if upstream_id in self._ids_in_use:  # an engine may take two with one id for one request
            upstream_id = f"{upstream_id[:100]}-{os.urandom(8).hex()}"
        self._ids_in_use.add(upstream_id)
        try:
            client = Downstream(request, self._fleet.settings.limits.slow_reader_s)
            return await delivery.run(client, upstream_id)
        finally:
            self._ids_in_use.remove(upstream_id)
            self._record(call, delivery.attempts, now_s)
            if call.tenant:
                _charge(call.tenant, call, delivery.attempts)

    def _record(self, call: Call, attempts: list[Attempt], submitted_s: float) -> None:
        now_s, served = time.monotonic(), [each for each in attempts if each.served]
        held_s = (attempts[0].began_s if attempts else now_s) - submitted_s
        self._stats.by_model[call.model.name].hold.observe(held_s)
        if not served:
            call.ticket.reuse.note_unserved()
            return
        first_s, usage = served[0].first_token_s, served[-1].scanner.usage
        later_tokens = usage.output_tokens // call.ticket.sequences - 1 if usage else 0
        summary = Served(
            request_id.get(),
            call.raw,
            call.model,
            call.salting.tenant,
            call.ticket,
            served[-1].plan,
            usage,
            call.is_typical,
            len(attempts),
            held_s,
            first_token_s=first_s and first_s - call.ticket.arrival_s,
            output_token_s=(now_s - first_s) / later_tokens
            if first_s and later_tokens > 0
            else None,
        )
        asyncio.get_running_loop().call_soon(self._stats.take, summary)  # the answer goes first


def _charge(tenant: Tenant, call: Call, attempts: list[Attempt]) -> None:
    """Correct what it was charged on arrival."""
    served = [each for each in attempts if each.served]
    usage = served[-1].scanner.usage if served else None
    # With no usage, as when a client leaves early, each event counts as a token.
    cost = call.prompt_tokens + sum(each.scanner.events for each in attempts)
    if usage and usage.prompt_tokens:
        cost = usage.prompt_tokens + usage.output_tokens
    elif not served and (not attempts or attempts[-1].has_failed):
        cost = 0
    tenant.adjust(cost - call.prompt_tokens, time.monotonic())


def _log_request(
    request: web.Request,
    tenant: Tenant | None,
    delivery: Delivery | None,
    status: int,
    seconds: float,
) -> None:
    attempts = delivery.attempts if delivery else []
    fields = {
        "path": request.path,
        "status": status,
        "seconds": round(seconds, 3),
        "tenant": tenant.name if tenant else None,
        "replica": attempts[-1].leg.endpoint.name if attempts else None,
    }
    line = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    log.log(logging.WARNING if status >= 500 else logging.INFO, line, extra={"fields": fields})

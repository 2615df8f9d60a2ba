"""A request's way through the gateway: admit it, read it, deliver its answer, account for it."""

import logging
import os
import time

from aiohttp import web

from warmroute_core.errors import ApiError
from warmroute_core.web import request_id
from warmroute_gateway.api.budget import RetryBudget
from warmroute_gateway.api.call import Call, read_call
from warmroute_gateway.api.delivery import Delivery
from warmroute_gateway.api.endpoints import BY_LOAD, ENDPOINTS, Endpoint
from warmroute_gateway.api.tenants import Tenant, Tenants
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.insight.metrics import GatewayMetrics
from warmroute_gateway.insight.outcomes import divide_prompt
from warmroute_gateway.relay.downstream import Downstream, SlowReaderError

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, fleet: Fleet, tenants: Tenants, metrics: GatewayMetrics) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._metrics = metrics
        self._budget = RetryBudget()
        self._ids_in_use: set[str] = set()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        endpoint, began_s = self._endpoint_of(request), time.monotonic()
        tenant = delivery = None
        status = 499  # unless we learn otherwise, the client has left
        try:
            if tenant := self._tenants.authenticate(request):
                tenant.enter()
            try:
                call = await read_call(request, endpoint, self._fleet, tenant)
                delivery = Delivery(call, self._fleet, self._budget, self._metrics)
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
            self._metrics.count_request(tenant.name if tenant else "", status)
            if status >= 500 or self._fleet.config.enable_log_requests:
                _log_request(request, tenant, delivery, status, time.monotonic() - began_s)

    def _endpoint_of(self, request: web.Request) -> Endpoint:
        endpoint = ENDPOINTS.get(request.path)
        if endpoint is None and request.path not in self._fleet.settings.load_routed_paths:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        return endpoint or BY_LOAD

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
            self._account(call, delivery)

    def _account(self, call: Call, delivery: Delivery) -> None:
        ticket, attempts = call.ticket, delivery.attempts
        served = [each for each in attempts if each.served]
        usage = served[-1].watcher.usage if served else None
        if served and served[0].first_token_s is not None:
            seconds = served[0].first_token_s - ticket.arrival_s
            self._metrics.observe_first_token(call.model.name, seconds)
        if served and ticket.prompt.length:
            outcomes = divide_prompt(ticket, served[-1].dispatch, usage)
            self._metrics.count_prompt(ticket.prompt.scope, call.salting.tenant or "", outcomes)
        if call.tenant:
            # With no usage, as when a client leaves early, each event counts as a token.
            cost = call.prompt_tokens + sum(each.watcher.events for each in attempts)
            if usage and usage.prompt_tokens:
                cost = usage.prompt_tokens + usage.output_tokens
            elif not served and (not attempts or attempts[-1].has_failed):
                cost = 0
            call.tenant.adjust(cost - call.prompt_tokens, time.monotonic())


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
        "replica": attempts[-1].dispatch.target.name if attempts else None,
    }
    line = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    log.log(logging.WARNING if status >= 500 else logging.INFO, line, extra={"fields": fields})

"""Gets one request its answer, over as many replicas as that takes and the rules allow."""

import logging
import time
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from warmroute_core.errors import ApiError, quote, unavailable
from warmroute_core.resume import RESUME_FIELD
from warmroute_core.web import as_api_error
from warmroute_gateway.api.attempt import Attempt
from warmroute_gateway.api.budget import RetryBudget
from warmroute_gateway.api.call import Call
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.monitoring.request_stats import RequestStats
from warmroute_gateway.relay.downstream import Downstream
from warmroute_gateway.relay.transcript import Transcript
from warmroute_gateway.relay.upstream import SilenceError, UnreachableError, UpstreamError
from warmroute_gateway.routing.endpoint import Capability, Endpoint
from warmroute_gateway.routing.plan import Plan

log = logging.getLogger(__name__)

MAX_STRIKES = 3
"""Errors and broken connections in a row. A request that crashes replicas must not meet all."""


class Delivery:
    def __init__(self, call: Call, fleet: Fleet, budget: RetryBudget, stats: RequestStats) -> None:
        self.attempts: list[Attempt] = []
        self.error: ApiError | None = None
        """What ended a stream that had begun, if it failed."""
        self._call, self._ticket = call, call.ticket
        self._fleet = fleet
        self._budget = budget
        self._stats = stats
        self._transcript = Transcript()
        self._changes: dict[str, Any] = {}
        self._strikes = self._tries = 0
        """Since the client last got a token."""
        self._broken: list[Endpoint] = []
        self._last_failure: web.StreamResponse | ApiError | None = None

    async def run(self, client: Downstream, upstream_id: str) -> web.StreamResponse:
        try:
            response = await self._try_replicas(client, upstream_id)
            if client.response is None or response is client.response:
                return response
            raise _broken_off(f"the next replica answered with status {response.status}")
        except Exception as raised:
            if client.response is None or isinstance(raised, ConnectionError):
                raise
            self.error = as_api_error(raised, client.request)
            return await client.fail(self._call.api.error_event(self.error))

    async def _try_replicas(self, client: Downstream, upstream_id: str) -> web.StreamResponse:
        call = self._call
        while self._strikes < MAX_STRIKES and (plan := await self._next_leg()):
            attempt = Attempt(self._fleet, call, plan, self._transcript)
            self.attempts.append(attempt)
            self._tries += 1
            try:
                response = await attempt.run(client, upstream_id, self._changes)
            except UpstreamError as error:
                self._take_break(attempt, error, has_begun=client.response is not None)
                if client.response is not None and not self._prepare_resume(client, error):
                    return await client.finish(b"data: [DONE]\n\n")
            else:
                if not self._is_worth_another_try(attempt, response):
                    return response
        if isinstance(self._last_failure, web.StreamResponse):
            return self._last_failure
        raise self._last_failure or self._nowhere_to_go()

    async def _next_leg(self) -> Plan | None:
        """Wait for a replica, and count the request as load there. None if none can take it."""
        fleet, ticket, model = self._fleet, self._ticket, self._call.model
        if self._tries > len(model.router.endpoints) + MAX_STRIKES:
            return None
        if plan := await model.planner.plan(ticket, fleet.settings.limits):
            return plan
        await fleet.look_again(lambda: model.router.has_candidate(ticket))
        # With no other to go to, one that broke a connection may be back, or never have gone.
        if not model.router.has_candidate(ticket):
            ticket = self._ticket = replace(ticket, excluded=ticket.excluded - {*self._broken})
        if adapter := ticket.prompt.scope.adapter:
            await fleet.adapters.bring_in(adapter)
        return await model.planner.plan(ticket, fleet.settings.limits)

    def _take_break(self, attempt: Attempt, error: UpstreamError, *, has_begun: bool) -> None:
        """The replica gave no whole answer. Leaving one that may be dead costs no budget."""
        endpoint, replica = attempt.leg.endpoint, attempt.replica
        if attempt.first_token_s is not None:
            self._strikes = self._tries = 0
        if replica and isinstance(error, UnreachableError):
            replica.eject(str(error))
        elif replica and isinstance(error, SilenceError):
            # It gets one more try at most, and is no fault of a replica that serves others.
            self._strikes += 2 if self._budget.spend(time.monotonic()) else MAX_STRIKES
            if replica.health.served_s < attempt.began_s:
                replica.note_failure()
        elif replica:
            self._strikes += 1
            replica.note_failure()
            replica.probe_soon()
        self._ticket = replace(self._ticket, excluded=self._ticket.excluded | {endpoint})
        self._broken.append(endpoint)
        if has_begun:
            self._last_failure = _broken_off(str(error))
        elif not isinstance(error, UnreachableError):
            status = 504 if isinstance(error, SilenceError) else 502
            self._last_failure = ApiError(
                f"{endpoint.name} did not answer: {error}.", status=status
            )
        self._note_failure(endpoint, "broken_stream" if has_begun else "no_answer", str(error))

    def _prepare_resume(self, client: Downstream, error: UpstreamError) -> bool:
        """False if the client has had all but the last line. Raises if it cannot go on."""
        state = self._transcript.read() if client.has_whole_events else None
        if state is None:
            raise _broken_off(str(error))
        self._changes[RESUME_FIELD], is_complete = state
        self._ticket = replace(self._ticket, needs=Capability.RESUME)
        return not is_complete

    def _is_worth_another_try(self, attempt: Attempt, response: web.StreamResponse) -> bool:
        status, replica = attempt.scanner.error_status or response.status, attempt.replica
        assert replica is not None
        endpoint, ticket = attempt.leg.endpoint, self._ticket
        if status == 200:
            replica.health.request_succeeded(time.monotonic())
            return False
        if _has_lost(ticket.prompt.scope.adapter, response):
            replica.probe_soon()
            self._broken.append(endpoint)  # the gateway may load it there again
            self._strike(endpoint, status, None)  # its answer may name other tenants' adapters
            return True
        if status in DIALECTS[endpoint.replica.engine].unsupported_statuses:
            self._last_failure = response
            return self._turn_to_another_engine(endpoint)
        if status < 500 and status != 429:
            return False
        if status >= 500:
            replica.note_failure()
        self._strike(endpoint, status, response)
        return not replica.healthy or self._budget.spend(time.monotonic())

    def _turn_to_another_engine(self, refuser: Endpoint) -> bool:
        """In a mixed fleet, another may have the route or the feature that this one lacks."""
        ticket, router = self._ticket, self._call.model.router
        alike = {each for each in router.endpoints if each.replica.engine == refuser.replica.engine}
        ticket = self._ticket = replace(ticket, excluded=ticket.excluded | alike)
        return router.has_candidate(ticket)

    def _strike(self, endpoint: Endpoint, status: int, answer: web.StreamResponse | None) -> None:
        self._note_failure(endpoint, "error", f"status {status}")
        self._last_failure = answer
        self._strikes += 1
        self._ticket = replace(self._ticket, excluded=self._ticket.excluded | {endpoint})

    def _note_failure(self, endpoint: Endpoint, kind: str, reason: str) -> None:
        self._stats.failed_attempts[self._call.model.name, kind] += 1
        log.warning("%s failed this request: %s", endpoint.name, reason)

    def _nowhere_to_go(self) -> ApiError:
        ticket, router = self._ticket, self._call.model.router
        name = quote(ticket.prompt.scope.adapter or ticket.prompt.scope.model)
        if ticket.pinned_to:
            return unavailable(
                f"{ticket.pinned_to.name} has the previous response, and is out of service."
            )
        healthy = [endpoint for endpoint in router.endpoints if endpoint.healthy]
        if (
            ticket.needs
            and healthy
            and not any(ticket.needs in t.replica.capabilities for t in healthy)
        ):
            return unavailable(
                f"The healthy replicas of {name} ignore `cache_salt` on this route, so tenants "
                "would share their cache. The operator can set `allow_unsalted_engines`."
            )
        return unavailable(f"No healthy replica serves {name}.")


def _has_lost(adapter: str | None, response: web.StreamResponse) -> bool:
    body = response.body if isinstance(response, web.Response) and response.status == 404 else None
    return bool(adapter and isinstance(body, bytes) and b"model" in body.lower())


def _broken_off(reason: str) -> ApiError:
    return ApiError(f"The replica broke off its answer: {reason}.", status=502)

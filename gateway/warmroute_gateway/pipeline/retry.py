"""After each attempt: whose fault any failure was, and whether and where to try again."""

import time

from msgspec.structs import replace

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote, unavailable
from warmroute_core.resume import RESUME_FIELD
from warmroute_gateway.pipeline.attempt import (
    Attempt,
    Reply,
    SilenceError,
    Transport,
    UnreachableError,
    UpstreamError,
)
from warmroute_gateway.pipeline.read import ParsedRequest
from warmroute_gateway.pipeline.retry_budget import RetryBudget
from warmroute_gateway.routing.endpoint import Capability, Endpoint

MAX_FAILURES = 3
"""Errors and broken connections in a row. A request that crashes replicas must not meet all."""


class Retries:
    """Of one request. It takes in each attempt's result, until they `are_over`."""

    def __init__(self, request: ParsedRequest, budget: RetryBudget, transport: Transport) -> None:
        self.router, self.request = request.model.router, request.routing
        """What to ask the router next."""
        self.overrides: Json = {}
        """To the body, so that a broken stream goes on."""
        self._budget = budget
        self._transport = transport
        self._failures = self._tries = 0
        """Since the client last got a token."""
        self._may_recover: set[Endpoint] = set()
        self._result: Reply | ApiError | None = None
        """What the client gets if nothing better comes."""
        self._is_final = self._is_streamed_whole = False

    @property
    def are_over(self) -> bool:
        most_tries = len(self.router.endpoints) + MAX_FAILURES
        return self._is_final or self._failures >= MAX_FAILURES or self._tries > most_tries

    def readmit(self) -> None:
        """With no other to go to, one that broke a connection may be back, or never have gone."""
        self.request = replace(self.request, excluded=self.request.excluded - self._may_recover)

    def take_reply(self, attempt: Attempt, reply: Reply | None) -> None:
        status, replica = attempt.error_status or (reply.status if reply else 200), attempt.replica
        self._result, self._is_streamed_whole = reply, reply is None
        self._tries += 1
        adapter = self.request.prompt.scope.adapter
        if reply is None or status == 200:
            replica.health.request_succeeded(time.monotonic())
            self._is_final = True
        elif adapter and reply.status == 404 and b"model" in reply.body.lower():
            replica.probe_soon()
            self._may_recover.add(attempt.endpoint)  # the gateway may load the adapter there again
            self._result = None  # its answer may name other tenants' adapters
            self._fail(attempt, "error", f"status {status}", 1)
        elif status in replica.dialect.unsupported_statuses:
            self._exclude(*(e for e in self.router.endpoints if e.replica.engine == replica.engine))
            self._is_final = not self.router.has_candidate(self.request)
        elif status < 500 and status != 429:
            self._is_final = True
        else:
            if status >= 500:
                replica.note_failure()
            self._fail(attempt, "error", f"status {status}", 1)
            self._is_final = replica.healthy and not self._budget.spend(time.monotonic())

    async def take_error(self, attempt: Attempt, error: UpstreamError) -> None:
        """The replica gave no whole answer."""
        self._tries += 1
        if attempt.first_token_at is not None:
            self._failures = self._tries = 0
        kind = "broken_stream" if self._transport.has_begun else "no_answer"
        failures = self._blame(attempt, error) if attempt.was_sent else 0
        self._fail(attempt, kind, str(error), failures)
        self._may_recover.add(attempt.endpoint)
        if self._transport.has_begun:
            self._result = _broken_off(str(error))
            await self._prepare_resume()
        elif not isinstance(error, UnreachableError):
            message = f"{attempt.endpoint.name} did not answer: {error}."
            self._result = ApiError(message, status=504 if isinstance(error, SilenceError) else 502)

    def final_reply(self) -> Reply | None:
        """None if the client has had its answer. Raises if there is no answer to give."""
        if self._is_streamed_whole:
            return None
        if not isinstance(self._result, Reply):
            raise self._result or self._no_replica_error()
        if self._transport.has_begun:
            raise _broken_off(f"the next replica answered with status {self._result.status}")
        return self._result

    def _blame(self, attempt: Attempt, error: UpstreamError) -> int:
        """Tell the replica's health, and give the failures that this counts as for the request."""
        replica = attempt.replica
        if isinstance(error, UnreachableError):  # leaving one that may be dead costs no budget
            replica.mark_unreachable(str(error))
            return 0
        if isinstance(error, SilenceError):
            # It gets one more try at most, and is no fault of a replica that serves others.
            if replica.health.last_success_at < attempt.began_at:
                replica.note_failure()
            return 2 if self._budget.spend(time.monotonic()) else MAX_FAILURES
        replica.note_failure()
        replica.probe_soon()
        return 1

    async def _prepare_resume(self) -> None:
        if point := self._transport.resume_point():
            self.overrides[RESUME_FIELD], self._is_streamed_whole = point
            self.request = replace(self.request, needs=Capability.RESUME)
        self._is_final = point is None or self._is_streamed_whole
        if self._is_streamed_whole:
            await self._transport.finish(b"data: [DONE]\n\n")

    def _fail(self, attempt: Attempt, kind: str, reason: str, failures: int) -> None:
        attempt.failure = kind, reason
        self._failures += failures
        self._exclude(attempt.endpoint)

    def _exclude(self, *endpoints: Endpoint) -> None:
        self.request = replace(self.request, excluded=self.request.excluded.union(endpoints))

    def _no_replica_error(self) -> ApiError:
        route, scope = self.request, self.request.prompt.scope
        name = quote(scope.adapter or scope.model)
        if holder := route.pinned_to:
            return unavailable(f"{holder.name} has the previous response, and is out of service.")
        healthy = [each.replica for each in self.router.endpoints if each.healthy]
        if route.needs and healthy and not any(route.needs in r.capabilities for r in healthy):
            return unavailable(
                f"The healthy replicas of {name} ignore `cache_salt` on this route, so tenants "
                "would share their cache. The operator can set `allow_unsalted_engines`."
            )
        return unavailable(f"No healthy replica serves {name}.")


def _broken_off(reason: str) -> ApiError:
    return ApiError(f"The replica broke off its answer: {reason}.", status=502)

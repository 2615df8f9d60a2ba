"""A model's router on the event loop, and the plans that it has given out."""

import asyncio
import time

from warmroute_core.errors import ApiError, too_busy
from warmroute_gateway.routing.endpoint import Plan
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router
from warmroute_gateway.settings.schema import Limits


class LivePlan:
    """A plan that is being carried out. It must be released, exactly once."""

    __slots__ = ("_router", "candidates", "leg", "prefill")

    def __init__(self, router: Router, plan: Plan) -> None:
        self.leg, self.candidates = plan.leg, plan.candidates
        self.prefill = plan.prefill
        """If it is split. It ends by `end_prefill`, or else with the plan."""
        self._router = router

    def end_prefill(self, *, was_prefilled: bool) -> None:
        """Nothing happens a second time."""
        leg, now_s = self.prefill, time.monotonic()
        if not (leg and leg in leg.endpoint.in_flight):
            return
        if was_prefilled:
            leg.endpoint.first_token(leg, now_s)
            if not self.leg.endpoint.prefills.seconds(now_s):  # the rest is the transfer's time
                self.leg.unhindered_since = now_s
        else:
            self.leg.endpoint.compute_instead(self.leg, now_s)
        leg.endpoint.release(leg, now_s, was_prefilled=was_prefilled)
        self._router.wake()

    def first_token(self, now_s: float) -> None:
        self.leg.endpoint.first_token(self.leg, now_s)
        self._router.wake()

    def release(self, *, was_prefilled: bool, usage: Usage | None = None) -> None:
        leg = self.leg
        if self.prefill:
            self.end_prefill(was_prefilled=False)
        leg.endpoint.release(leg, time.monotonic(), was_prefilled=was_prefilled, usage=usage)
        self._router.wake()


class AsyncRouter:
    """Gives one model's router a clock, and lets requests wait for its plans."""

    def __init__(self, router: Router) -> None:
        self._router = router
        router.wake = self._wake
        self._waiters: dict[QueueEntry, asyncio.Future[None]] = {}
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def plan(self, request: RouteRequest, limits: Limits) -> Plan | None:
        """None if no replica can take it. If this raises, the request has left no load behind."""
        self._router.held_s = limits.held_s
        entry = self._router.route(request, time.monotonic())
        if not isinstance(entry, QueueEntry):
            return entry
        decided = self._waiters[entry] = asyncio.get_running_loop().create_future()
        try:
            while victim := self._router.shed(limits.held_mib * 2**20):
                if not (waiter := self._waiters[victim]).done():
                    evidence = f"{limits.held_mib:g} MiB of requests are already waiting"
                    waiter.set_exception(_overloaded(evidence))
            self._wake()
            async with asyncio.timeout(limits.held_s):
                await decided
        except BaseException as error:
            self._router.cancel(entry)
            if plan := entry.plan:  # made just before the client left
                LivePlan(self._router, plan).release(was_prefilled=False)
            self._wake()
            if isinstance(error, TimeoutError):
                raise _overloaded(f"this request waited {limits.held_s:g} s for one") from None
            raise
        finally:
            del self._waiters[entry]
        return entry.plan

    def _wake(self) -> None:
        """Changes in one turn of the loop share a pass over the queue."""
        if self._router.held_requests and not self._soon:
            self._soon = asyncio.get_running_loop().call_soon(self._route_held)

    def _route_held(self) -> None:
        self._soon = None
        if self._timer:
            self._timer.cancel()
        try:
            entries = self._router.route_held(time.monotonic())
        except Exception as error:  # each waiter then gives back its place and its load
            for decided in self._waiters.values():
                if not decided.done():
                    decided.set_exception(error)
            return
        for entry in entries:
            if not (decided := self._waiters[entry]).done():
                decided.set_result(None)
        if self._router.held_requests:
            delay_s = self._router.review_delay_s()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._wake)


def _overloaded(evidence: str) -> ApiError:
    return too_busy(f"Every replica is busy, and {evidence}. Try again later.", 5)

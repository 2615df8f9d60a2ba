"""Gives a router a clock: requests wait here for its decision."""

import asyncio
import time

from warmroute_core.errors import ApiError, too_busy
from warmroute_gateway.routing.endpoint import Leg
from warmroute_gateway.routing.request import Ticket
from warmroute_gateway.routing.router import Router
from warmroute_gateway.settings.schema import Limits


class Dispatcher:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._waiters: dict[Ticket, asyncio.Future[None]] = {}
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def dispatch(self, ticket: Ticket, limits: Limits) -> Leg | None:
        """Wait for a replica, and count the request as load there. None if none can take it."""
        router = self._router
        if router.submit(ticket, time.monotonic()):
            return ticket.leg
        decided = self._waiters[ticket] = asyncio.get_running_loop().create_future()
        try:
            while router.held_bytes > limits.held_mib * 2**20:
                router.withdraw(victim := router.least_deserving())
                if not (waiter := self._waiters[victim]).done():
                    evidence = f"{limits.held_mib:g} MiB of requests are already waiting"
                    waiter.set_exception(_overloaded(evidence))
            self.review()
            async with asyncio.timeout(limits.held_s):
                await decided
        except BaseException as error:
            router.withdraw(ticket)
            if leg := ticket.leg:  # decided just before the client left
                leg.endpoint.end(leg, time.monotonic(), served=False)
            self.review()
            if isinstance(error, TimeoutError):
                raise _overloaded(f"this request waited {limits.held_s:g} s for one") from None
            raise
        finally:
            del self._waiters[ticket]
        return ticket.leg

    def review(self) -> None:
        """Say that a replica's state has changed. Changes in one turn of the loop share a pass."""
        if self._router.held and not self._soon:
            self._soon = asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        self._soon = None
        if self._timer:
            self._timer.cancel()
        try:
            released = self._router.release(time.monotonic())
        except Exception as error:  # each waiter then gives back its place and its load
            for decided in self._waiters.values():
                if not decided.done():
                    decided.set_exception(error)
            return
        for ticket in released:
            if not (decided := self._waiters[ticket]).done():
                decided.set_result(None)
        if self._router.held:
            delay_s = self._router.review_delay_s()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.review)


def _overloaded(evidence: str) -> ApiError:
    return too_busy(f"Every replica is busy, and {evidence}. Try again later.", 5)

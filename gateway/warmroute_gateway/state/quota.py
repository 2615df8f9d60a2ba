"""What one tenant has of its limits. Subclasses count with other processes."""

from collections.abc import Callable
from typing import Literal, get_args

from warmroute_gateway.routing.request import Flow
from warmroute_gateway.settings.schema import TenantSettings

Leave = Callable[[], None]
"""Gives back a request's place. Call it exactly once."""
Unit = Literal["requests", "tokens"]


class LeakyBucket:
    """Holds what has been spent of a rate limit, and leaks it at that rate."""

    def __init__(self) -> None:
        self.limit = 0
        """For a minute. Zero is no limit."""
        self._spent, self._spent_at = 0.0, 0.0

    async def spend(self, amount: int, now_s: float) -> float:
        """Take so much and give zero, or take nothing and give its `excess`."""
        return self.spend_here(amount, now_s)

    def spend_here(self, amount: int, now_s: float) -> float:
        if not (excess := self.excess(amount, now_s)):
            self.adjust(amount, now_s)
        return excess

    def adjust(self, amount: int, now_s: float) -> None:
        """Add what an answer turned out to cost, or take off what was never computed."""
        self.set_spent(self.spent(now_s) + amount, now_s)

    def excess(self, amount: int, now_s: float) -> float:
        """What must leak before so much fits. More than the limit fits only in an empty bucket."""
        if not (limit := self.limit):
            return 0.0
        return max(0.0, self.spent(now_s) + min(max(1, amount), limit) - limit)

    def spent(self, now_s: float) -> float:
        return max(0.0, self._spent - max(0.0, now_s - self._spent_at) * self.limit / 60)

    def set_spent(self, amount: float, now_s: float) -> None:
        self._spent, self._spent_at = max(0.0, amount) if self.limit else 0.0, now_s

    def leak_s(self, amount: float) -> float:
        return 60 * amount / self.limit if self.limit else 0.0  # a reload may just have lifted it


class Quota:
    def __init__(self, name: str, settings: TenantSettings) -> None:
        self.flow = Flow(settings.weight, name)
        self.requests = 0
        """Under way here."""
        self.buckets: dict[Unit, LeakyBucket] = {
            each: self._new_bucket(each) for each in get_args(Unit)
        }
        self.tokens = self.buckets["tokens"]
        self.take_settings(settings)

    def take_settings(self, settings: TenantSettings) -> None:
        self.settings, self.flow.weight = settings, settings.weight
        self.buckets["requests"].limit = settings.requests_per_minute or 0
        self.tokens.limit = settings.tokens_per_minute or 0

    async def enter(self) -> Leave | None:
        """Take a place for a request, if it has one left."""
        if (limit := self.settings.max_concurrent_requests) and self.requests >= limit:
            return None
        self.requests += 1
        return self.leave

    def leave(self) -> None:
        self.requests -= 1

    def _new_bucket(self, unit: Unit) -> LeakyBucket:
        return LeakyBucket()

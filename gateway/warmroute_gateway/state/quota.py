"""What one tenant has of its limits. A subclass counts with other processes."""

from collections.abc import Callable

from warmroute_gateway.routing.request import Flow
from warmroute_gateway.settings.schema import TenantSettings

Leave = Callable[[], None]
"""Gives back a request's place. Call it exactly once."""


class Quota:
    def __init__(self, name: str, settings: TenantSettings) -> None:
        self.settings, self.flow = settings, Flow(settings.weight, name)
        self.requests = 0
        """Under way here."""
        self._spent_tokens, self._spent_at = 0.0, 0.0
        """A bucket that leaks `tokens_per_minute`, and when it was that full."""

    async def enter(self) -> Leave | None:
        """Take a place for a request, if it has one left."""
        if (limit := self.settings.max_concurrent_requests) and self.requests >= limit:
            return None
        self.requests += 1
        return self.leave

    def leave(self) -> None:
        self.requests -= 1

    async def spend(self, tokens: int, now_s: float) -> float:
        """Take so many tokens and give zero, or take none and give their `excess`."""
        return self.spend_here(tokens, now_s)

    def spend_here(self, tokens: int, now_s: float) -> float:
        if not (excess := self.excess(tokens, now_s)):
            self.adjust(tokens, now_s)
        return excess

    def adjust(self, tokens: int, now_s: float) -> None:
        """Add what an answer turned out to cost, or take off what was never computed."""
        self.set_spent(self.spent_tokens(now_s) + tokens, now_s)

    def excess(self, tokens: int, now_s: float) -> float:
        """What must leak before these fit. More than the limit fit only in an empty bucket."""
        if not (limit := self.settings.tokens_per_minute):
            return 0.0
        return max(0.0, self.spent_tokens(now_s) + min(max(1, tokens), limit) - limit)

    def spent_tokens(self, now_s: float) -> float:
        leaked = (now_s - self._spent_at) * (self.settings.tokens_per_minute or 0) / 60
        return max(0.0, self._spent_tokens - leaked)

    def set_spent(self, tokens: float, now_s: float) -> None:
        self._spent_tokens = max(0.0, tokens) if self.settings.tokens_per_minute else 0.0
        self._spent_at = now_s

"""Counts tenants' limits in the store, with all that is waiting in one round trip."""

import asyncio
import contextlib
import itertools
import time
from typing import Any, NoReturn

from warmroute_core.bodies import Json
from warmroute_gateway.settings.schema import TenantSettings
from warmroute_gateway.state.local import look_twice
from warmroute_gateway.state.quota import Leave, Quota
from warmroute_gateway.state.store import LEASE_S, Store, StoreError

_Spend = tuple[int, asyncio.Future[float]]


class SharedLimits:
    def __init__(self, store: Store, gateway_id: str) -> None:
        self.store = store
        self._id, self._numbers = gateway_id, itertools.count()
        self._due: dict[SharedQuota, None] = {}
        self._has_due = asyncio.Event()

    def send_soon(self, quota: "SharedQuota") -> None:
        self._due[quota] = None
        self._has_due.set()

    async def keep_sending(self) -> NoReturn:
        """One batch at a time, so that a gateway's counts arrive in order."""
        while True:
            await self._has_due.wait()
            self._has_due.clear()
            batches, self._due = [_TenantBatch(quota) for quota in self._due], {}
            results = [None] * len(batches)
            try:
                with contextlib.suppress(StoreError):
                    if self.store.is_up:
                        results = await self._send([each.fields for each in batches])
            finally:
                for batch, result in zip(batches, results, strict=True):
                    batch.decide(result)

    async def _send(self, tenants: list[Json]) -> Any:
        stamp = {"id": self._id, "number": next(self._numbers), "lease_ms": 1000 * LEASE_S}
        return await self.store.run("limits", stamp | {"tenants": tenants})


class SharedQuota(Quota):
    """Its own counts follow the store's, and stand in while that is down."""

    def __init__(self, name: str, settings: TenantSettings, limits: SharedLimits) -> None:
        super().__init__(name, settings)
        self.entering: list[asyncio.Future[Leave | None]] = []
        self.spending: list[_Spend] = []
        self.adjustment = self.least_spent = 0
        """For the store's bucket, with the next batch."""
        self._limits = limits

    async def enter(self) -> Leave | None:
        if not (self.settings.max_concurrent_requests and self._limits.store.is_up):
            return await super().enter()
        return await look_twice(self._enter_once)

    async def spend(self, tokens: int, now_s: float) -> float:
        if not (self.settings.tokens_per_minute and self._limits.store.is_up):
            return await super().spend(tokens, now_s)
        self.spending.append((tokens, decided := asyncio.Future[float]()))
        self._limits.send_soon(self)
        return await decided

    def adjust(self, tokens: int, now_s: float) -> None:
        super().adjust(tokens, now_s)
        if tokens and self.settings.tokens_per_minute and self._limits.store.is_up:
            self.adjustment += tokens
            self._limits.send_soon(self)

    def restate(self) -> None:
        """For a store that has missed some of our counts, or lost them."""
        if self.settings.max_concurrent_requests or self.settings.tokens_per_minute:
            self.least_spent = int(self.spent_tokens(time.monotonic()))
            self._limits.send_soon(self)

    def leave(self) -> None:
        super().leave()
        if self.settings.max_concurrent_requests:
            self._limits.send_soon(self)

    async def _enter_once(self) -> Leave | None:
        self.entering.append(decided := asyncio.Future[Leave | None]())
        self._limits.send_soon(self)
        try:
            return await decided
        except asyncio.CancelledError:
            if decided.done() and not decided.cancelled() and (leave := decided.result()):
                leave()
            raise


class _TenantBatch:
    """One tenant's part of a round trip."""

    def __init__(self, quota: SharedQuota) -> None:
        self._quota, settings = quota, quota.settings
        self._entering, self._spending = quota.entering, quota.spending
        self.fields: Json = {
            "name": quota.flow.name,
            "max_requests": settings.max_concurrent_requests or 2**31,
            "tokens_per_minute": settings.tokens_per_minute or 0,
            "requests": quota.requests,
            "wanted": len(quota.entering),
            "adjustment": quota.adjustment,
            "least": quota.least_spent,
            "spends": [tokens for tokens, _ in quota.spending],
        }
        quota.entering, quota.spending, quota.adjustment, quota.least_spent = [], [], 0, 0

    def decide(self, result: tuple[int, int, list[int]] | None) -> None:
        """With no result from the store, by this gateway's own counts."""
        quota, now_s = self._quota, time.monotonic()
        granted, spent, excesses = result or (self.fields["max_requests"] - quota.requests, 0, [])
        for place, entered in enumerate(self._entering):
            quota.requests += place < granted
            if not entered.done():
                entered.set_result(quota.leave if place < granted else None)
            elif place < granted:
                quota.leave()
        if result:
            quota.set_spent(spent + quota.adjustment, now_s)
        for place, (tokens, decided) in enumerate(self._spending):
            excess = excesses[place] if excesses else quota.spend_here(tokens, now_s)
            if not decided.done():
                decided.set_result(excess)
            elif not excess:
                quota.adjust(-tokens, now_s)

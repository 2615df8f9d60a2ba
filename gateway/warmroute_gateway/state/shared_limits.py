"""Counts tenants' limits in the store, with all that is waiting in one round trip."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NoReturn, cast

from warmroute_core.bodies import Json
from warmroute_gateway.settings.schema import TenantSettings
from warmroute_gateway.state.local import look_twice
from warmroute_gateway.state.quota import LeakyBucket, Leave, Quota, Unit
from warmroute_gateway.state.store import LEASE_S, Store, StoreError

_Spend = tuple[int, asyncio.Future[float]]
_BucketResult = tuple[bytes, list[bytes]]
"""Its level, and each spend's excess. They are text, since a script's numbers come back whole."""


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
        self.entering: list[asyncio.Future[Leave | None]] = []
        self._limits = limits
        super().__init__(name, settings)

    async def enter(self) -> Leave | None:
        if not (self.settings.max_concurrent_requests and self._limits.store.is_up):
            return await super().enter()
        return await look_twice(self._enter_once)

    def restate(self) -> None:
        """For a store that has missed some of our counts, or lost them."""
        if self.settings.max_concurrent_requests or self.limited_buckets():
            for bucket in self.limited_buckets().values():
                bucket.least_spent = bucket.spent(time.monotonic())
            self._limits.send_soon(self)

    def leave(self) -> None:
        super().leave()
        if self.settings.max_concurrent_requests:
            self._limits.send_soon(self)

    def limited_buckets(self) -> dict[Unit, "_SharedBucket"]:
        """With any whose limit has been lifted while a request waited for it."""
        buckets = cast("dict[Unit, _SharedBucket]", self.buckets)
        return {unit: each for unit, each in buckets.items() if each.limit or each.spending}

    def _new_bucket(self, unit: Unit) -> LeakyBucket:
        return _SharedBucket(self._limits.store, lambda: self._limits.send_soon(self))

    async def _enter_once(self) -> Leave | None:
        self.entering.append(decided := asyncio.Future[Leave | None]())
        self._limits.send_soon(self)
        try:
            return await decided
        except asyncio.CancelledError:
            if decided.done() and not decided.cancelled() and (leave := decided.result()):
                leave()
            raise


class _SharedBucket(LeakyBucket):
    def __init__(self, store: Store, send_soon: Callable[[], None]) -> None:
        super().__init__()
        self.spending: list[_Spend] = []
        self.adjustment, self.least_spent = 0, 0.0
        """For the store's bucket, with the next batch."""
        self._store, self._send_soon = store, send_soon

    async def spend(self, amount: int, now_s: float) -> float:
        if not (self.limit and self._store.is_up):
            return await super().spend(amount, now_s)
        self.spending.append((amount, decided := asyncio.Future[float]()))
        self._send_soon()
        return await decided

    def adjust(self, amount: int, now_s: float) -> None:
        super().adjust(amount, now_s)
        if amount and self.limit and self._store.is_up:
            self.adjustment += amount
            self._send_soon()


class _TenantBatch:
    """One tenant's part of a round trip."""

    def __init__(self, quota: SharedQuota) -> None:
        self._quota, self._entering, quota.entering = quota, quota.entering, []
        self._buckets = [_BucketBatch(*each) for each in quota.limited_buckets().items()]
        self.fields: Json = {
            "name": quota.flow.name,
            "max_requests": quota.settings.max_concurrent_requests or 2**31,
            "requests": quota.requests,
            "wanted": len(self._entering),
            "buckets": [each.fields for each in self._buckets],
        }

    def decide(self, result: tuple[int, list[_BucketResult]] | None) -> None:
        """With no result from the store, by this gateway's own counts."""
        quota = self._quota
        granted = result[0] if result else self.fields["max_requests"] - quota.requests
        for place, entered in enumerate(self._entering):
            quota.requests += place < granted
            if not entered.done():
                entered.set_result(quota.leave if place < granted else None)
            elif place < granted:
                quota.leave()
        for place, bucket in enumerate(self._buckets):
            bucket.decide(result[1][place] if result else None)


class _BucketBatch:
    def __init__(self, unit: Unit, bucket: _SharedBucket) -> None:
        self._bucket, self._spending = bucket, bucket.spending
        self.fields: Json = {
            "unit": unit,
            "limit": bucket.limit,
            "adjustment": bucket.adjustment,
            "least": bucket.least_spent,
            "spends": [amount for amount, _ in bucket.spending],
        }
        bucket.spending, bucket.adjustment, bucket.least_spent = [], 0, 0.0

    def decide(self, result: _BucketResult | None) -> None:
        bucket, now_s = self._bucket, time.monotonic()
        spent, excesses = result or (None, [])
        if spent is not None:
            bucket.set_spent(float(spent) + bucket.adjustment, now_s)
        for place, (amount, decided) in enumerate(self._spending):
            excess = float(excesses[place]) if excesses else bucket.spend_here(amount, now_s)
            if not decided.done():
                decided.set_result(excess)
            elif not excess:
                bucket.adjust(-amount, now_s)

"""So many bytes for all requests together. One that finds no room waits for it."""

import asyncio
import bisect
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from warmroute_core.bodies import MAX_BODY_BYTES

LARGE_BYTES = 4 * 2**20 + 2**18
_LARGE_SHARE = 0.5
"""Of the budget, for all claims over `LARGE_BYTES`, but at least room for two of the largest."""
_FLOW_SHARE = 0.75
"""Of the budget, and of the part for large claims, so that no tenant keeps the others out."""


@dataclass(eq=False, slots=True)
class Claim:
    """One request's part of a budget. Its flow may be set only while it holds nothing."""

    flow: Hashable = None
    size: int = 0


@dataclass(order=True, slots=True)
class _Waiter:
    size: int
    claim: Claim = field(compare=False)
    granted: asyncio.Future[None] = field(compare=False)


class MemoryBudget:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.used_bytes = self.peak_bytes = 0
        """The peak is of the time since `keep_trimming` last reset it."""
        self.waiters: list[_Waiter] = []
        """The smallest first."""
        self._large_bytes = 0
        self._by_flow: Counter[Hashable] = Counter()
        self._large_by_flow: Counter[Hashable] = Counter()
        self._overdrawn: Claim | None = None
        """The claim that `_grant_overdraft` last let grow, until it shrinks."""

    def set_total(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._grant()

    def try_resize(self, claim: Claim, size: int) -> bool:
        if has_room := self._fits(claim, size):
            self.resize(claim, size)
        return has_room

    async def wait_to_resize(self, claim: Claim, size: int) -> None:
        waiter = _Waiter(size, claim, asyncio.get_running_loop().create_future())
        bisect.insort(self.waiters, waiter)
        if claim.size:
            self._grant_overdraft()
        try:
            await waiter.granted
        finally:
            self.waiters = [each for each in self.waiters if each is not waiter]

    def resize(self, claim: Claim, size: int) -> None:
        """Whether or not there is room: for giving bytes back, and for those already in use."""
        earlier = claim.size
        self._set(claim, size)
        if size < earlier:
            if claim is self._overdrawn:
                self._overdrawn = None
            if self.waiters:
                self._grant()

    def _grant(self) -> None:
        for waiter in self.waiters:
            others = self.used_bytes - waiter.claim.size
            if others and others + waiter.size > self.total_bytes:
                continue  # the usual case, and the quickest to tell
            if not waiter.granted.done() and self._fits(waiter.claim, waiter.size):
                self._set(waiter.claim, waiter.size)
                waiter.granted.set_result(None)
        self._grant_overdraft()

    def _grant_overdraft(self) -> None:
        """Claims that wait to grow may hold, between them, all the room that they wait for.

        So one at a time, the largest first, is measured as if none of them held anything.
        """
        growing = [each for each in self.waiters if each.claim.size and not each.granted.done()]
        sizes = {each.claim: each.claim.size for each in growing}
        for claim in sizes:
            self._set(claim, 0)
        eligible = (each for each in reversed(growing) if self._overdrawn in (None, each.claim))
        if chosen := next((each for each in eligible if self._fits(each.claim, each.size)), None):
            self._overdrawn, sizes[chosen.claim] = chosen.claim, chosen.size
            chosen.granted.set_result(None)
        for claim, size in sizes.items():
            self._set(claim, size)

    def _fits(self, claim: Claim, size: int) -> bool:
        """A claim that is alone in its limit always does, so that any one request can be served."""
        flow, total = claim.flow, self.total_bytes
        limits = [(self.used_bytes - claim.size, total)]
        if flow is not None:
            limits.append((self._by_flow[flow] - claim.size, int(_FLOW_SHARE * total)))
        if size > LARGE_BYTES:
            own, most = _large(claim.size), max(2.1 * MAX_BODY_BYTES, _LARGE_SHARE * total)
            limits.append((self._large_bytes - own, int(most)))
            if flow is not None:
                limits.append((self._large_by_flow[flow] - own, int(_FLOW_SHARE * most)))
        for others, limit in limits:
            if others and others + size > limit:
                return size <= claim.size
        return True

    def _set(self, claim: Claim, size: int) -> None:
        change, large_change = size - claim.size, _large(size) - _large(claim.size)
        claim.size = size
        self.used_bytes += change
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes = self.used_bytes
        self._large_bytes += large_change
        if (flow := claim.flow) is not None:
            self._by_flow[flow] += change
            self._large_by_flow[flow] += large_change
            if not self._by_flow[flow]:
                del self._by_flow[flow], self._large_by_flow[flow]


def _large(size: int) -> int:
    return size if size > LARGE_BYTES else 0

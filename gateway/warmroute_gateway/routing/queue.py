"""The requests that are held at the gateway, and the order in which they get their turn."""

import bisect
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from warmroute_gateway.routing.endpoint import Endpoint, Plan
from warmroute_gateway.routing.request import Flow, RouteRequest

_by_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class QueueEntry:
    """A request that is being routed, with the router's notes on it."""

    request: RouteRequest
    reserve_tokens: int
    """KV to set aside for its answers."""
    new_tokens: int = 0
    """What its best endpoint would have to compute."""
    awaited: Endpoint | None = None
    """That endpoint, for as long as it is held."""
    order: tuple[int, float] = (0, 0.0)
    """Among its flow's requests, the lowest goes first."""
    review_at: float = 0.0
    """When its choice is next due to be made again."""
    plan: Plan | None = None
    """Once it has left the queue. It stays None if no replica can take the request."""

    @property
    def weighted_tokens(self) -> float:
        return (self.new_tokens + self.reserve_tokens) / _weight(self.request.flow)


class FairQueue:
    """Start-time fair queueing: flows take turns by weight. Idle time earns no credit."""

    def __init__(self) -> None:
        self.entries: list[QueueEntry] = []
        self._virtual_time: dict[Flow | None, float] = {}
        """The weighted tokens that each flow has been sent while anyone waited."""
        self._held: Counter[Flow | None] = Counter()
        self._held_bytes: Counter[Flow | None] = Counter()

    @property
    def size_bytes(self) -> int:
        return self._held_bytes.total()

    @property
    def is_contested(self) -> bool:
        return len(self._held) > 1

    def add(self, entry: QueueEntry) -> None:
        flow = entry.request.flow
        bisect.insort(self.entries, entry, key=_by_order)
        if flow not in self._held:
            level = min((self._virtual_time[each] for each in self._held), default=0.0)
            self._virtual_time[flow] = max(self._virtual_time.get(flow, 0.0), level)
        self._held[flow] += 1
        self._held_bytes[flow] += entry.request.size_bytes

    def remove(self, *entries: QueueEntry) -> None:
        """Those that have already left are passed over."""
        for entry in [each for each in entries if each.awaited]:
            entry.awaited, flow = None, entry.request.flow
            self.entries.remove(entry)
            self._held[flow] -= 1
            self._held_bytes[flow] -= entry.request.size_bytes
            if not self._held[flow]:
                del self._held[flow], self._held_bytes[flow]
        if not self._held:
            self._virtual_time.clear()

    def sort(self) -> None:
        self.entries.sort(key=_by_order)

    def charge(self, entry: QueueEntry) -> None:
        """It has been sent, whether or not it was held first."""
        if entry.request.flow in self._virtual_time:
            self._virtual_time[entry.request.flow] += entry.weighted_tokens

    def in_turn(self) -> list[QueueEntry]:
        """Interleave the flows, and keep the order within each."""
        if not self.is_contested:
            return self.entries
        times, turns = dict(self._virtual_time), {}
        for entry in self.entries:
            flow = entry.request.flow
            turns[entry] = times[flow], self._held[flow]
            times[flow] += entry.weighted_tokens
        return sorted(self.entries, key=turns.__getitem__)

    def first_to_shed(self) -> QueueEntry:
        """The newest request of the flow that has the most bytes held, for its weight."""
        flow = max(self._held, key=lambda each: self._held_bytes[each] / _weight(each))
        own = (each for each in self.entries if each.request.flow is flow)
        return max(own, key=lambda each: each.request.arrived_at)

    def longest_hold_s(self, now_s: float) -> float:
        return max((now_s - each.request.arrived_at for each in self.entries), default=0.0)


def _weight(flow: Flow | None) -> float:
    return flow.weight if flow else 1.0

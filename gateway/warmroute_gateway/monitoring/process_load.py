"""How busy each of a gateway's processes is."""

import time
from typing import Self

import psutil

from warmroute_core.overload.manager import OverloadManager
from warmroute_gateway.state.channel import WireMessage


class ProcessLoad(WireMessage):
    lag_s: float
    late_s: float
    body_bytes: int
    body_budget_bytes: int
    overload_actions: dict[str, int]
    cpu_s: float
    resident_bytes: int

    @classmethod
    def measure(cls, overload: OverloadManager) -> Self:
        """Of this process."""
        return cls(
            overload.lag.longest_s,
            overload.lag.total_s(),
            overload.bodies.used_bytes,
            overload.bodies.total_bytes,
            dict(overload.actions),
            time.process_time(),
            psutil.Process().memory_info().rss,
        )


class WorkerLoads:
    """By each worker's name."""

    def __init__(self) -> None:
        self.loads: dict[str, ProcessLoad] = {}
        """The latest, of those that are serving."""
        self.restarts: dict[str, int] = {}

    def note_start(self, name: str) -> None:
        self.restarts[name] = self.restarts.get(name, -1) + 1

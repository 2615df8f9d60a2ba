"""The order in which waiting work is done: flows take turns, and in each, small jobs go first."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_PASSING_FACTOR = 16
"""Smaller jobs that come later may pass a job until so many times its size has been done."""


class JobQueue(Generic[_T]):
    """A flow is one tenant's jobs. Each gets an equal share, counted in the jobs' sizes."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, list[tuple[int, int, int, _T]]] = {}
        self._done: dict[Hashable, int] = {}
        """Of each flow that has jobs waiting. One that joins starts level with the last served."""
        self._level = 0
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def push(self, flow: Hashable, size: int, job: _T) -> None:
        due = self._done.setdefault(flow, self._level) + _PASSING_FACTOR * size
        heapq.heappush(self._jobs.setdefault(flow, []), (due, next(self._arrivals), size, job))

    def pop(self) -> tuple[int, _T]:
        """The next job's size, and the job."""
        flow = min(self._jobs, key=lambda each: self._done[each] + self._jobs[each][0][2])
        *_, size, job = heapq.heappop(self._jobs[flow])
        self._level = max(self._level, self._done[flow])
        self._done[flow] += size
        if not self._jobs[flow]:
            del self._jobs[flow], self._done[flow]
        return size, job

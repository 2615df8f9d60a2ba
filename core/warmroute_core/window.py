"""The rolling hit rate: cached over queried tokens, across the most recent requests."""

from collections import deque
from dataclasses import dataclass

DEFAULT_WINDOW_REQUESTS = 1000


@dataclass(slots=True)
class _Sample:
    time_s: float
    requests: int
    queries: int
    hits: int


class RollingWindow:
    """Keeps the fewest recent samples that cover `max_requests`. A sample is never split."""

    def __init__(self, max_requests: int = DEFAULT_WINDOW_REQUESTS) -> None:
        self.max_requests = max_requests
        self._samples: deque[_Sample] = deque()
        self._requests = self._queries = self._hits = 0

    def add(self, now_s: float, requests: int, queries: int, hits: int) -> None:
        if not requests and not queries:
            return
        # Engines count tokens when a request starts and the request when it ends, so tokens
        # stay in an open sample until a request closes it.
        if not self._samples or self._samples[-1].requests:
            self._samples.append(_Sample(now_s, 0, 0, 0))
        newest = self._samples[-1]
        newest.requests += requests
        newest.queries += queries
        newest.hits += hits
        self._requests += requests
        self._queries += queries
        self._hits += hits
        while self._requests - self._samples[0].requests >= self.max_requests:
            oldest = self._samples.popleft()
            self._requests -= oldest.requests
            self._queries -= oldest.queries
            self._hits -= oldest.hits

    def clear(self) -> None:
        self._samples.clear()
        self._requests = self._queries = self._hits = 0

    @property
    def hit_rate(self) -> float | None:
        """From 0 to 1, or None while there is nothing to measure."""
        return self._hits / self._queries if self._queries else None

    def span_s(self, now_s: float) -> float | None:
        """How far back the window reaches."""
        return now_s - self._samples[0].time_s if self._samples else None

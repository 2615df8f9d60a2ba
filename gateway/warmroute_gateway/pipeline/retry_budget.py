"""Keeps retries from adding to the load of a fleet that is already failing."""

import math

_LEAST = 10
_SHARE = 0.2
_WINDOW_S = 10.0


class RetryBudget:
    """Ten retries and a fifth of the requests, over about the last ten seconds."""

    def __init__(self) -> None:
        self._requests = self._retries = self._faded_s = 0.0

    def note_request(self, now_s: float) -> None:
        self._fade(now_s)
        self._requests += 1

    def spend(self, now_s: float) -> bool:
        self._fade(now_s)
        is_allowed = self._retries + 1 <= _LEAST + _SHARE * self._requests
        self._retries += is_allowed
        return is_allowed

    def _fade(self, now_s: float) -> None:
        kept, self._faded_s = math.exp((self._faded_s - now_s) / _WINDOW_S), now_s
        self._requests *= kept
        self._retries *= kept

"""Tells a bad replica from a bad request, so that no request can get healthy replicas ejected."""

import math
import time

from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.replica import Replica

_RECENT_S = 30.0


class Suspects:
    """The replicas that have failed one request. They are blamed only once another one has not."""

    def __init__(self) -> None:
        self._faults: dict[Replica, str] = {}

    def add(self, replica: Replica, fault: str) -> None:
        self._faults[replica] = fault

    def blame_all_but(self, server: Replica) -> None:
        """`server` has taken the request, so there was nothing wrong with it."""
        faults, self._faults = self._faults, {}
        for replica in faults.keys() - {server}:
            replica.note_failure()

    def is_request_at_fault(self, model: ServedModel) -> bool:
        """Whether two have failed alike, in a way that lately followed a request everywhere.

        Without the second part, two broken replicas would keep a request from a good one.
        """
        followed_at = model.request_faults.get(self._common_fault() or "", -math.inf)
        return time.monotonic() < followed_at + _RECENT_S

    def record_request_fault(self, model: ServedModel) -> None:
        """Every replica that could be tried has failed it."""
        if fault := self._common_fault():
            model.request_faults[fault] = time.monotonic()

    def _common_fault(self) -> str | None:
        kinds = set(self._faults.values())
        return kinds.pop() if len(kinds) == 1 and len(self._faults) > 1 else None

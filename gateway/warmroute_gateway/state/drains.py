"""Keeps this gateway's drains equal to the shared ones, in both directions."""

import time

from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.state.registers import Registers

DRAIN = "drain:"
"""With a replica's URL, it names a register."""
_ABSENCE_S = 3600.0


class Drains:
    def __init__(self, fleet: Fleet, registers: Registers) -> None:
        self._fleet, self._registers = fleet, registers
        self._drained: set[Replica] = set()
        self._left_at: dict[str, float] = {}
        """By URL, when each left the fleet drained. Others may list it, so its drain stays."""
        fleet.observers.append(self._observe)

    def set(self, replica: Replica, is_drained: bool) -> None:
        self._registers.set(DRAIN + replica.url, is_drained or None)
        self._apply(replica)

    def take_news(self, url: str) -> None:
        self._left_at.pop(url, None)
        for replica in self._fleet.replicas.values():
            if replica.url == url:
                self._apply(replica)

    def requests_in_flight(self) -> dict[str, int]:
        """This gateway's own, on each drained replica."""
        return {each.url: each.requests_in_flight for each in self._drained}

    def forget_absent(self) -> None:
        """Call now and then. A new replica may be given the address."""
        for url, left_at in list(self._left_at.items()):
            if time.monotonic() > left_at + _ABSENCE_S:
                del self._left_at[url]
                self._registers.set(DRAIN + url, None)

    def _observe(self, replica: Replica) -> None:
        if replica.is_removed:
            if replica in self._drained:
                self._drained.remove(replica)
                self._left_at[replica.url] = time.monotonic()
            return
        has_returned = self._left_at.pop(replica.url, None) is not None
        # A refusal shows that its process has ended, but only to one who has reached it before.
        has_ended = replica in self._drained and not replica.health.is_drained and replica.listing
        if has_returned or has_ended:
            self._registers.set(DRAIN + replica.url, None)
        self._apply(replica)

    def _apply(self, replica: Replica) -> None:
        if is_drained := bool(self._registers.get(DRAIN + replica.url)):
            self._drained.add(replica)
        else:
            self._drained.discard(replica)
        if replica.health.is_drained != is_drained:
            replica.drain(is_drained)

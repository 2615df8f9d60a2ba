"""When each replica is probed and scraped, so that a fleet's work is even and bounded.

Each replica has a *turn* at a fixed interval. In a small fleet every turn is a whole probe. In a
large one turns are further apart, and most are only a scrape, which also shows that it is alive.
"""

import itertools
import math
import random
from collections.abc import Sized

SMALL_FLEET = 50
"""The most replicas that are probed in each of the shortest intervals."""
_MAX_STRETCH = 4
"""Of the interval. Engines close a connection that has been idle for 5 s."""
_GROUPS = 40
"""A group's turns come together, since waking the process costs more than a request does."""
_ASKED_PROBES_PER_S, _FIRST_PROBES_PER_S = 250, 500
_BURST_S = SMALL_FLEET / _ASKED_PROBES_PER_S
_WATCH_SCRAPES_PER_S = 320


class ProbeSchedule:
    """Of one fleet. A replica is known by its place."""

    def __init__(self, fleet: Sized) -> None:
        """`fleet` is a live view."""
        self.watched: set[int] = set()
        """The places of those that are being scraped between their turns."""
        self._fleet = fleet
        self._places = itertools.count()
        self._offset = random.random()  # or all of a machine's gateways would ask at once
        self._booked_until_s = -math.inf

    @property
    def is_small(self) -> bool:
        return len(self._fleet) <= SMALL_FLEET

    def new_place(self) -> int:
        return next(self._places)

    def next_turn_at(self, place: int, after_s: float, shortest_interval_s: float) -> float:
        stretch = min(_MAX_STRETCH, max(1, len(self._fleet) / SMALL_FLEET))
        interval_s, phase = stretch * shortest_interval_s, self._offset + place % _GROUPS / _GROUPS
        # The margin keeps rounding from giving the same turn again.
        return (math.floor(after_s / interval_s - phase + 1e-6) + 1 + phase) * interval_s

    def is_probe_due(self, place: int, turn: int) -> bool:
        """`turn` counts that replica's turns."""
        turns_per_probe = max(1, math.ceil(len(self._fleet) / SMALL_FLEET / _MAX_STRETCH))
        return (turn + place // _GROUPS) % turns_per_probe == 0

    def book_probe(self, now_s: float, *, is_first: bool) -> float:
        """For one out of turn. Gives how long it must wait."""
        gap_s = 1 / (_FIRST_PROBES_PER_S if is_first else _ASKED_PROBES_PER_S)
        starts_at = max(self._booked_until_s, now_s - _BURST_S)
        self._booked_until_s = starts_at + gap_s
        return max(0.0, starts_at - now_s)

    def watch_interval_s(self) -> float:
        """The least time between the scrapes of one that is watched."""
        return len(self.watched) / _WATCH_SCRAPES_PER_S

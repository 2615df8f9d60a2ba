"""A logarithmic axis: where values fall on it, and which of them to label."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

_MARGIN = 0.04
_LEAST_DECADES = 0.1
"""So that even one value has an axis around it."""
_LEAST_GAP = 0.18
"""Between ticks, as a share of the axis. On a phone, that is just more than a label's width."""
_MOST_LABELLED_VALUES = 12


class LogScale:
    def __init__(self, values: Collection[float]) -> None:
        self._values = sorted(value for value in values if value > 0) or [1]
        low, high = math.log10(self._values[0]), math.log10(self._values[-1])
        self._decades = max(high - low, _LEAST_DECADES) * (1 + 2 * _MARGIN)
        self._start = (low + high - self._decades) / 2

    def share(self, value: float) -> float:
        """Of the way along. Zero has no place of its own, and goes at the start."""
        return (math.log10(value) - self._start) / self._decades if value > 0 else 0

    def ticks(self, label: Callable[[float], str]) -> list[float]:
        """As many as fit. Of choices that give as many, the roundest."""
        choices = ([t for t in each if 0 <= self.share(t) <= 1] for each in self._choices())
        return max((ticks for ticks in choices if self._fit(ticks, label)), key=len)

    def _choices(self) -> Iterator[list[float]]:
        if len(self._values) <= _MOST_LABELLED_VALUES:  # such as block sizes
            yield from (self._values[::stride] for stride in (1, 2, 3))
        powers = range(math.floor(self._start), math.ceil(self._start + self._decades) + 1)
        for stride in range(1, len(powers) + 1):
            yield [10.0**power for power in powers[::stride]]
        for digits in ((1, 3), (1, 2, 5)):
            yield [digit * 10.0**power for power in powers for digit in digits]
        # Within a decade or so, those are too few. Even steps are not.
        end = 10 ** (self._start + self._decades)
        for power, digit in itertools.product((0, -1, -2), (5, 2, 1)):
            step = digit * 10.0 ** (math.floor(math.log10(end)) + power)
            yield [step * count for count in range(1, int(end / step) + 1)]

    def _fit(self, ticks: list[float], label: Callable[[float], str]) -> bool:
        return all(
            self.share(right) - self.share(left) >= _LEAST_GAP and label(left) != label(right)
            for left, right in itertools.pairwise(ticks)
        )

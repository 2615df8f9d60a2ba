"""Puts a step's index arrays in one buffer, so that one copy takes them all to the device."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from warmroute_replica.model.tiles import Indices

_ALIGNMENT = 4
"""In elements. Triton would compile a kernel again for an array that is not on 16 bytes."""


class BufferLayout:
    def __init__(self, capacities: Mapping[str, int]) -> None:
        """The last array is copied only as far as it is used, so it may be generous."""
        self._spans: dict[str, slice] = {}
        self.size = 0
        for name, capacity in capacities.items():
            self._spans[name] = slice(self.size, self.size + capacity)
            self.size += -(-capacity // _ALIGNMENT) * _ALIGNMENT

    def pack(self, arrays: Mapping[str, Indices]) -> Indices | None:
        """None if one does not fit. Padding is -1 for `slots`, and zero elsewhere."""
        last = next(reversed(self._spans))
        packed = np.zeros(self._spans[last].start + arrays[last].size, np.int32)
        packed[self._spans["slots"]] = -1
        for name, span in self._spans.items():
            end = span.start + arrays[name].size
            if end > span.stop:
                return None
            packed[span.start : end] = arrays[name].ravel()
        return packed

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        return {name: memory[span] for name, span in self._spans.items()}

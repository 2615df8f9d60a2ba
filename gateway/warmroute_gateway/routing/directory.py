"""Which endpoints of a large fleet hold a prefix, found in one search.

It lists a sample of the keys that each endpoint holds. That is enough to say who is worth asking,
and the endpoint's own index then gives the exact length.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

_SAMPLE_TOKENS = 32
"""The mean distance between listed keys."""
_FEW = 8


class Directory:
    def __init__(self, block_size: int) -> None:
        self._stride = max(1, _SAMPLE_TOKENS // block_size)
        self._holders: dict[int, tuple[int, ...] | Counter[int]] = {}
        """Endpoints by number, once for each place where they hold the key.

        There are millions, and a tuple of numbers costs the garbage collector nothing.
        """

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, keys: Iterable[int], holder: int) -> None:
        for key in self._sample(keys):
            held = self._holders.get(key, ())
            if isinstance(held, Counter):
                held[holder] += 1
            else:
                held = (*held, holder)
                self._holders[key] = held if len(held) <= _FEW else Counter(held)

    def remove(self, keys: Iterable[int], holder: int) -> None:
        for key in self._sample(keys):
            held = self._holders[key]
            if isinstance(held, tuple):
                at = held.index(holder)
                held = self._holders[key] = held[:at] + held[at + 1 :]
            elif (places := held.pop(holder)) > 1:
                held[holder] = places - 1
            if not held:
                del self._holders[key]

    def holders(self, keys: list[int], most_each: int) -> Iterator[int]:
        """Those of its longest prefix, and then of half of that and so on. Some come twice."""
        blocks = self._depth(keys) + 1
        while blocks:
            held = self._holders.get(keys[self._next_sampled(keys, blocks - 1)], ())
            some = list(itertools.islice(held, most_each))
            if isinstance(held, Counter):  # a popular prefix's holders take turns
                for each in some:
                    held[each] = held.pop(each)
            yield from some
            blocks //= 2

    def _depth(self, keys: list[int]) -> int:
        """The place of the last key that is listed, or -1."""
        low, high = -1, len(keys)
        while high - low > 1:
            middle = (low + high) // 2
            at = self._next_sampled(keys, middle)
            if at < high and keys[at] in self._holders:
                low = at
            else:
                high = middle
        return low

    def _next_sampled(self, keys: list[int], at: int) -> int:
        while at < len(keys) and keys[at] % self._stride:
            at += 1
        return at

    def _sample(self, keys: Iterable[int]) -> list[int]:
        """By value, since an event does not say how deep in a prompt its blocks are."""
        stride = self._stride
        return [key for key in keys if not key % stride]


class DirectoryEntry:
    """One endpoint's way to keep the directory up to date. It does nothing until it is listed."""

    __slots__ = ("directory", "number")

    def __init__(self) -> None:
        self.directory: Directory | None = None
        self.number = 0

    def add(self, keys: Iterable[int]) -> None:
        if self.directory is not None:
            self.directory.add(keys, self.number)

    def remove(self, keys: Iterable[int]) -> None:
        if self.directory is not None:
            self.directory.remove(keys, self.number)

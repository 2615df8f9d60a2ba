"""The block pool: reference counts, and the free blocks in the order in which they are reused.

That is the lowest priority first, and among equals the one that has been free for longest.
"""

import heapq
import itertools
from collections import OrderedDict

_Rank = tuple[int, int, int]
"""A free block's priority, when it was freed, and the block."""


class BlockPool:
    """Block ids and their reference counts. A free block may still be cached."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self.priorities: dict[int, int] = {}
        """Those above zero."""
        self._releases = itertools.count()
        # Most blocks never have a priority, and for those a queue is cheaper than the heap.
        self._queue: OrderedDict[int, int] = OrderedDict.fromkeys(range(size), -1)
        self._ranks: dict[int, _Rank] = {}
        self._heap: list[_Rank] = []
        """Has ranks that are out of date too."""

    @property
    def free(self) -> int:
        """Blocks that no request holds, whether or not they are still cached."""
        return len(self._queue) + len(self._ranks)

    def take(self) -> int:
        """Reference the free block that is worth least. The caller evicts what it held."""
        block = self._take_ranked() if self._ranks else None
        if block is None:
            block, _ = self._queue.popitem(last=False)
        self.references[block] = 1
        return block

    def retain(self, block: int) -> None:
        if not self.references[block]:
            self._unqueue(block)
        self.references[block] += 1

    def release(self, block: int) -> None:
        """Drop one reference. With the last one, the block goes behind all of its priority."""
        if not self.references[block]:
            raise RuntimeError(f"block {block} was released twice")
        self.references[block] -= 1
        if self.references[block]:
            return
        if block in self.priorities:
            self._rank(block, next(self._releases))
        else:
            self._queue[block] = next(self._releases)

    def prioritise(self, block: int, priority: int) -> None:
        """It lasts until the block is next taken."""
        if self.priorities.get(block, 0) == priority:
            return
        if priority:
            self.priorities[block] = priority
        else:
            del self.priorities[block]
        if not self.references[block]:
            self._rank(block, self._unqueue(block))

    def reuse_first(self, block: int) -> None:
        """Say that a block holds nothing worth keeping. No effect while it is referenced."""
        if not self.references[block]:
            self._unqueue(block)
            self.priorities.pop(block, None)
            self._queue[block] = -1
            self._queue.move_to_end(block, last=False)

    def _unqueue(self, block: int) -> int:
        """Gives when it was freed."""
        return self._queue.pop(block) if block in self._queue else self._ranks.pop(block)[1]

    def _rank(self, block: int, freed: int) -> None:
        rank = self._ranks[block] = (self.priorities.get(block, 0), freed, block)
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * self.size:
            self._heap = sorted(self._ranks.values())

    def _take_ranked(self) -> int | None:
        """None if the head of the queue is worth less."""
        while self._ranks.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        if self._queue and (0, next(iter(self._queue.values()))) < self._heap[0]:
            return None
        block = heapq.heappop(self._heap)[2]
        del self._ranks[block]
        self.priorities.pop(block, None)
        return block

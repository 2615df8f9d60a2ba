"""The block pool: reference counts, and one queue that is both free list and eviction order."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self._queue: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))

    @property
    def free(self) -> int:
        """Blocks that no request holds, whether or not they are still cached."""
        return len(self._queue)

    def take(self) -> int:
        """Reference the free block that is worth least. The caller evicts what it held."""
        block, _ = self._queue.popitem(last=False)
        self.references[block] = 1
        return block

    def retain(self, block: int) -> None:
        if not self.references[block]:
            del self._queue[block]
        self.references[block] += 1

    def release(self, block: int) -> None:
        """Drop one reference. With the last one, the block joins the back of the queue."""
        if not self.references[block]:
            raise RuntimeError(f"block {block} was released twice")
        self.references[block] -= 1
        if not self.references[block]:
            self._queue[block] = None

    def reuse_first(self, block: int) -> None:
        """Say that a block holds nothing worth keeping. No effect while it is referenced."""
        if not self.references[block]:
            self._queue.move_to_end(block, last=False)

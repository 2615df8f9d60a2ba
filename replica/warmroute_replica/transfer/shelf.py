"""What the disk cache needs of the place where it is kept: a folder, or a bucket."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence


class Shelf(ABC):
    """Holds blocks by name, within a limit. Any thread may read it, and one does all the rest."""

    used_bytes = 0
    """By all who share it, as far as this replica knows."""
    readers = 1
    """How many blocks are best read at once."""

    @abstractmethod
    def has(self, name: int) -> bool:
        """Never raises."""

    @abstractmethod
    def read(self, name: int, block: memoryview) -> bool:
        """Fill `block`. False if it is damaged, and then it holds anything. Raises `OSError`."""

    @abstractmethod
    def write(
        self,
        prefix: Sequence[int],
        new: range,
        blocks: Mapping[int, memoryview],
        on_written: Callable[[int], None],
    ) -> None:
        """Note the use of `prefix` as far as `new`, and store those `blocks`. Raises `OSError`."""

    @abstractmethod
    def sweep(self) -> None:
        """Count what it holds, and delete what is over the limit."""

    @abstractmethod
    def erase(self) -> None:
        """Delete this model's blocks."""

    @abstractmethod
    def take_lost(self) -> list[int]:
        """The names that it has known, and has since found to be gone."""

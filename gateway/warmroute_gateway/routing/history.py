"""A model of one replica's cache: which blocks it holds, who uses them, and which go next.

It is a radix tree over keys, so a request costs time for its new blocks and its branch points,
not for its whole length.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


def prefix_length(keys: list[int], is_held: Callable[[int], bool], known: int = 0) -> int:
    """How many leading keys are held, given that a held key's ancestors are too."""
    if known >= len(keys) or not is_held(keys[known]):
        return known
    low, high = known + 1, len(keys)
    while low < high:  # `bisect` would need a Python function to negate `is_held`
        middle = (low + high) >> 1
        if is_held(keys[middle]):
            low = middle + 1
        else:
            high = middle
    return low


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive blocks that have always been used together."""

    keys: list[int]
    parent: "Run | None" = field(repr=False)
    end: int
    """Blocks from the start of the prompt to its own end."""
    users: int = 0
    """Requests in flight whose prompts pass through it."""
    used_s: float = 0.0
    """When its last user ended."""
    served: bool = False
    """Whether the replica is known to have computed it."""
    children: int = 0
    answer_end: int = 0
    """In tokens, if a prompt ended with this run: where the answer to it ended."""
    has_moved: bool = False
    """Whether the only chat that used it has since gone to another replica."""


class History:
    def __init__(self) -> None:
        self.runs: dict[int, Run] = {}
        """By each of their keys."""
        self.active_blocks = 0
        self._idle: OrderedDict[Run, None] = OrderedDict()  # oldest first, children before parents

    def __len__(self) -> int:
        return len(self.runs)

    def match(self, keys: list[int]) -> int:
        return prefix_length(keys, self.runs.__contains__)

    def ends_at_fork(self, keys: list[int]) -> bool:
        """Whether all that it has of this prompt is an opening that several chats share."""
        matched = self.match(keys)
        run = self.runs[keys[matched - 1]] if matched else None
        return run is None or (run.end == matched and run.children > 1)

    def note_move(self, keys: list[int]) -> None:
        """This prompt has gone to another replica, and its next turn will follow it there."""
        matched = self.match(keys)
        run = self.runs[keys[matched - 1]] if matched else None
        if run and run.end - matched > len(run.keys) / 2:
            return  # another chat's, which only starts in the same way
        while run and not run.users and run.children <= 1:
            run.has_moved = True
            run = run.parent

    def oldest_first(self) -> Iterator[Run]:
        """The idle runs, in the order that an LRU cache evicts them."""
        return iter(self._idle)

    def acquire(self, keys: list[int], after: int | None = None) -> Run | None:
        """Note that a request is using these blocks. Returns the tip, for `release`.

        They start a prompt, or else follow the key `after`, which must be held.
        """
        matched = self.match(keys)
        last = keys[matched - 1] if matched else after
        tip = None if last is None else self._ending_at(last)
        if matched < len(keys):
            new = keys[matched:]
            if tip:
                tip.children += 1
            tip = Run(new, tip, len(new) + (tip.end if tip else 0))
            self.runs.update(dict.fromkeys(new, tip))
        run = tip
        while run:
            if not run.users:
                self._idle.pop(run, None)
                self.active_blocks += len(run.keys)
                run.has_moved = False
            run.users += 1
            run = run.parent
        return tip

    def release(self, tip: Run | None, now_s: float, *, served: bool) -> None:
        """End a request. Blocks that only failed requests brought are taken back."""
        run = tip
        while run:
            run.users -= 1
            run.served |= served
            if not run.users:
                self.active_blocks -= len(run.keys)
                run.used_s = now_s
                self._idle[run] = None
                if not run.served:
                    self._shorten(run, len(run.keys))
            run = run.parent

    def add(self, keys: list[int], after: int | None, now_s: float) -> None:
        """Note blocks that no request of ours brought: generated ones, or another gateway's."""
        leaf = None if after is None else self.runs[after]
        is_growing = leaf and not (leaf.users or leaf.children) and leaf.keys[-1] == after
        if leaf and is_growing:  # or an answer would make a run for each of its blocks
            leaf.keys += keys
            leaf.end += len(keys)
            self.runs.update(dict.fromkeys(keys, leaf))
        self.release(self.acquire(keys, after), now_s, served=True)

    def evict(self, key: int) -> None:
        """Forget a block and the rest of its run, unless something still depends on them."""
        run = self.runs.get(key)
        if run and not (run.users or run.children):
            keys = run.keys
            self._shorten(run, 1 if keys[-1] == key else len(keys) - keys.index(key))

    def trim(self, max_blocks: int) -> None:
        """Evict the least recently used idle blocks until `max_blocks` are left."""
        while self._idle and (excess := len(self.runs) - max_blocks) > 0:
            self._shorten(next(iter(self._idle)), excess)

    def trim_older_than(self, time_s: float) -> None:
        while self._idle and (run := next(iter(self._idle))).used_s < time_s:
            self._shorten(run, len(run.keys))

    def _ending_at(self, key: int) -> Run:
        """The run whose last key is `key`, made by splitting one if need be.

        Its caller must put it in use: a new head has no place among the idle runs.
        """
        run = self.runs[key]
        if run.keys[-1] == key:
            return run
        cut = run.keys.index(key) + 1
        end = run.end - (len(run.keys) - cut)
        head = Run(run.keys[:cut], run.parent, end, run.users, run.used_s, run.served, 1)
        run.keys, run.parent = run.keys[cut:], head
        self.runs.update(dict.fromkeys(head.keys, head))
        return head

    def _shorten(self, run: Run, blocks: int) -> None:
        """Take blocks off the end of an idle leaf."""
        gone = run.keys[-blocks:]
        for key in gone:
            del self.runs[key]
        del run.keys[-blocks:]
        run.end -= len(gone)
        run.answer_end = 0
        if not run.keys:
            del self._idle[run]
            if run.parent:
                run.parent.children -= 1

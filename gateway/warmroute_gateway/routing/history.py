"""The prompts that this gateway has sent to one replica: a model of that replica's cache.

It is a radix tree over keys, so a request costs time for its new blocks and its branch points,
not for its whole length.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from warmroute_core.scope import Scope


def prefix_length(keys: list[int], is_held: Callable[[int], bool], known: int = 0) -> int:
    """How many leading keys are held, given that a held key's ancestors are too."""
    if known >= len(keys) or not is_held(keys[known]):
        return known
    return bisect_left(keys, True, known + 1, key=lambda key: not is_held(key))


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive blocks that have always been used together."""

    keys: list[int]
    parent: "Run | None" = field(repr=False)
    end: int
    """Blocks from the start of the prompt to its own end."""
    scope: Scope
    users: int = 0
    """Requests in flight whose prompts pass through it."""
    used_s: float = 0.0
    """When its last user ended."""
    served: bool = False
    """Whether any request through it has been answered."""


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

    def oldest_first(self) -> Iterator[Run]:
        """The idle runs, in the order that an LRU cache evicts them."""
        return iter(self._idle)

    def acquire(self, keys: list[int], scope: Scope) -> Run | None:
        """Note that a request is using these blocks. Returns the tip, for `release`."""
        matched = self.match(keys)
        tip = self._ending_at(keys[matched - 1], matched) if matched else None
        if matched < len(keys):
            tip = Run(keys[matched:], tip, len(keys), scope)
            self.runs.update(dict.fromkeys(tip.keys, tip))
        run = tip
        while run:
            if not run.users:
                self._idle.pop(run, None)
                self.active_blocks += len(run.keys)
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
                if run.served:
                    run.used_s = now_s
                    self._idle[run] = None
                else:
                    self._forget(run.keys)
            run = run.parent

    def trim(self, max_blocks: int) -> None:
        """Evict the least recently used idle blocks until `max_blocks` are left."""
        while self._idle and (excess := len(self.runs) - max_blocks) > 0:
            run = next(iter(self._idle))
            self._forget(run.keys[-excess:])
            if excess >= len(run.keys):
                del self._idle[run]
            else:
                del run.keys[-excess:]
                run.end -= excess

    def _ending_at(self, key: int, end: int) -> Run:
        """The run whose last key is `key`, made by splitting one if need be.

        Its caller must put it in use: a new head has no place among the idle runs.
        """
        run = self.runs[key]
        if run.end == end:
            return run
        cut = len(run.keys) - (run.end - end)
        head = Run(run.keys[:cut], run.parent, end, run.scope, run.users, run.used_s, run.served)
        run.keys, run.parent = run.keys[cut:], head
        self.runs.update(dict.fromkeys(head.keys, head))
        return head

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            del self.runs[key]

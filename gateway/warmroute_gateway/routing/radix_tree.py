"""A model of one endpoint's cache: which blocks it holds, who uses them, and which go next.

It is a radix tree over keys, so a request costs time for its new blocks and its branch points,
not for its whole length.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from warmroute_gateway.routing.directory import DirectoryEntry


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
class RadixNode:
    """Consecutive blocks that have always been used together."""

    keys: list[int]
    parent: "RadixNode | None" = field(repr=False)
    end: int
    """Blocks from the start of the prompt to its own end."""
    ref_count: int = 0
    """Requests in flight whose prompts pass through it."""
    used_at: float = 0.0
    """When its last user ended."""
    was_prefilled: bool = False
    """Whether the replica is known to have computed it."""
    children: int = 0
    answer_end: int = 0
    """In tokens, if a prompt ended with this node: where the answer to it ended."""
    has_moved: bool = False
    """Whether the only chat that used it has since gone to another replica."""


class RadixTree:
    def __init__(self, entry: DirectoryEntry | None = None) -> None:
        self._entry = entry or DirectoryEntry()
        self.nodes: dict[int, RadixNode] = {}
        """By each of their keys."""
        self.active_blocks = 0
        self._idle: OrderedDict[RadixNode, None] = OrderedDict()
        """Oldest first, and children before their parents."""

    def __len__(self) -> int:
        return len(self.nodes)

    def match(self, keys: list[int]) -> int:
        return prefix_length(keys, self.nodes.__contains__)

    def ends_at_fork(self, keys: list[int]) -> bool:
        """Whether all that it has of this prompt is an opening that several chats share."""
        matched = self.match(keys)
        node = self.nodes[keys[matched - 1]] if matched else None
        return node is None or (node.end == matched and node.children > 1)

    def note_move(self, keys: list[int]) -> None:
        """This prompt has gone to another replica, and its next turn will follow it there."""
        matched = self.match(keys)
        node = self.nodes[keys[matched - 1]] if matched else None
        if node and node.end - matched > len(node.keys) / 2:
            return  # another chat's, which only starts in the same way
        while node and not node.ref_count and node.children <= 1:
            node.has_moved = True
            node = node.parent

    def oldest_first(self) -> Iterator[RadixNode]:
        """The idle nodes, in the order that an LRU cache evicts them."""
        return iter(self._idle)

    def oldest_use(self) -> float:
        """Of the blocks that would go first. Infinite if all are in use."""
        return next(iter(self._idle)).used_at if self._idle else math.inf

    def acquire(self, keys: list[int], after: int | None = None) -> RadixNode | None:
        """Note that a request is using these blocks. Returns the last node, for `release`.

        They start a prompt, or else follow the key `after`, which must be held.
        """
        matched = self.match(keys)
        last = keys[matched - 1] if matched else after
        last_node = None if last is None else self._ending_at(last)
        if matched < len(keys):
            new = keys[matched:]
            if last_node:
                last_node.children += 1
            last_node = RadixNode(new, last_node, len(new) + (last_node.end if last_node else 0))
            self.nodes.update(dict.fromkeys(new, last_node))
            self._entry.add(new)
        node = last_node
        while node:
            if not node.ref_count:
                self._idle.pop(node, None)
                self.active_blocks += len(node.keys)
                node.has_moved = False
            node.ref_count += 1
            node = node.parent
        return last_node

    def release(self, last_node: RadixNode | None, now_s: float, *, was_prefilled: bool) -> None:
        """End a request. Blocks that only failed requests brought are taken back."""
        node = last_node
        while node:
            node.ref_count -= 1
            node.was_prefilled |= was_prefilled
            if not node.ref_count:
                self.active_blocks -= len(node.keys)
                node.used_at = now_s
                self._idle[node] = None
                if not node.was_prefilled:
                    self._shorten(node, len(node.keys))
            node = node.parent

    def add(self, keys: list[int], after: int | None, now_s: float) -> None:
        """Note blocks that no request of ours brought: generated ones, or another gateway's."""
        leaf = None if after is None else self.nodes[after]
        is_growing = leaf and not (leaf.ref_count or leaf.children) and leaf.keys[-1] == after
        if leaf and is_growing:  # or an answer would make a node for each of its blocks
            leaf.keys += keys
            leaf.end += len(keys)
            self.nodes.update(dict.fromkeys(keys, leaf))
            self._entry.add(keys)
        self.release(self.acquire(keys, after), now_s, was_prefilled=True)

    def evict(self, key: int) -> None:
        """Forget a block and the rest of its node, unless something still depends on them."""
        node = self.nodes.get(key)
        if node and not (node.ref_count or node.children):
            keys = node.keys
            self._shorten(node, 1 if keys[-1] == key else len(keys) - keys.index(key))

    def trim(self, max_blocks: int) -> None:
        """Evict the least recently used idle blocks until `max_blocks` are left."""
        while self._idle and (excess := len(self.nodes) - max_blocks) > 0:
            self._shorten(next(iter(self._idle)), excess)

    def trim_older_than(self, time_s: float) -> None:
        while self._idle and (node := next(iter(self._idle))).used_at < time_s:
            self._shorten(node, len(node.keys))

    def _ending_at(self, key: int) -> RadixNode:
        """The node whose last key is `key`, made by splitting one if need be.

        Its caller must put it in use: a new head has no place among the idle nodes.
        """
        node = self.nodes[key]
        if node.keys[-1] == key:
            return node
        cut = node.keys.index(key) + 1
        end = node.end - (len(node.keys) - cut)
        head = RadixNode(
            node.keys[:cut], node.parent, end, node.ref_count, node.used_at, node.was_prefilled, 1
        )
        node.keys, node.parent = node.keys[cut:], head
        self.nodes.update(dict.fromkeys(head.keys, head))
        return head

    def _shorten(self, node: RadixNode, blocks: int) -> None:
        """Take blocks off the end of an idle leaf."""
        gone = node.keys[-blocks:]
        for key in gone:
            del self.nodes[key]
        self._entry.remove(gone)
        del node.keys[-blocks:]
        node.end -= len(gone)
        node.answer_end = 0
        if not node.keys:
            del self._idle[node]
            if node.parent:
                node.parent.children -= 1

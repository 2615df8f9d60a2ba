"""Builds the tree of prompts from their tokens, or from the ids of their blocks."""

import bisect
from array import array
from typing import NamedTuple

from warmroute_loadtest.traces.trace import TokenSpan


class Insertion(NamedTuple):
    tip: TokenSpan
    shared: int
    """How many of its symbols an earlier prompt began with."""
    diverges: bool
    """Whether an earlier prompt went on differently from there."""


class PromptTree:
    """For one scope. A symbol is a token or a block's id, and stands for `unit` tokens."""

    def __init__(self, unit: int) -> None:
        self._unit = unit
        self._root = TokenSpan()
        self._symbols: dict[TokenSpan, array[int]] = {}
        self._children: dict[TokenSpan, dict[int, TokenSpan]] = {}

    def insert(self, symbols: "array[int]") -> Insertion:
        span, at = self._root, 0
        while at < len(symbols):
            children = self._children.setdefault(span, {})
            if not (child := children.get(symbols[at])):
                diverges = bool(children)
                child = children[symbols[at]] = span.then((len(symbols) - at) * self._unit)
                self._symbols[child] = symbols[at:]
                return Insertion(child, at, diverges)
            own = self._symbols[child]
            if (theirs := symbols[at : at + len(own)]) != own:
                child = children[symbols[at]] = self._split(child, _common_length(own, theirs))
            span, at = child, child.end // self._unit
        return Insertion(span, at, False)

    def _split(self, span: TokenSpan, length: int) -> TokenSpan:
        """Gives the new head. Requests that ended with `span` still do."""
        assert span.parent
        symbols, head = self._symbols[span], span.parent.then(length * self._unit)
        self._symbols[head], self._symbols[span] = symbols[:length], symbols[length:]
        self._children[head], span.parent = {symbols[length]: span}, head
        return head


def _common_length(first: "array[int]", second: "array[int]") -> int:
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(ends, True, key=lambda end: first[:end] != second[:end])

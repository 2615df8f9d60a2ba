"""Which cached prefixes are worth giving to other replicas. Each is named by its last entry.

These take a copy of the list of entries, parents first, and so can run beside the engine.
"""

from collections import Counter
from typing import NamedTuple

from warmroute_core.events import Tier
from warmroute_replica.cache.entry import Entry

_COPY_WEIGHT = 4
"""Of a block that a receiver would need, beside one that it has been given. It keeps the branches
of one chat together."""
_MAX_HOTTEST = 256


class SelectedPrefix(NamedTuple):
    last: Entry
    new_blocks: int
    """Those that no earlier prefix in its list has."""


def share_out(entries: list[Entry], receivers: int) -> list[list[SelectedPrefix]]:
    """Every prefix, in even shares. In each, the one that was used last comes first."""
    held = [*filter(_can_be_lent, entries)]
    parents = {each.parent for each in held}
    shares: list[list[SelectedPrefix]] = [[] for _ in range(receivers)]
    given: list[set[Entry]] = [set() for _ in range(receivers)]
    for leaf in sorted((e for e in held if e not in parents), key=lambda e: -e.used_at):
        new = [_up_to(leaf, each) for each in given]
        place = min(range(receivers), key=lambda n: len(given[n]) + _COPY_WEIGHT * len(new[n]))
        given[place].update(new[place])
        shares[place].append(SelectedPrefix(leaf, len(new[place])))
    return shares


def hottest(entries: list[Entry]) -> list[SelectedPrefix]:
    """Those at which hits have ended, by how many have reached them."""
    reached: Counter[Entry | None] = Counter()
    for entry in reversed(entries):
        if hits := reached[entry] + entry.hits:
            reached[entry] = hits
            reached[entry.parent] += hits
    ends = (each for each in entries if each.hits and _can_be_lent(each))
    selected, given = [], set[Entry]()
    for last in sorted(ends, key=lambda e: (-reached[e], -e.used_at))[:_MAX_HOTTEST]:
        if new := _up_to(last, given):
            given.update(new)
            selected.append(SelectedPrefix(last, len(new)))
    return selected


def packed_tokens(last: Entry) -> bytes:
    return b"".join(each.tokens for each in reversed(_up_to(last, set())))


def _can_be_lent(entry: Entry) -> bool:
    return bool(entry.pool_blocks) or Tier.HOST in entry.addresses


def _up_to(last: Entry | None, known: set[Entry]) -> list[Entry]:
    """It and its ancestors, as far as the first that is known."""
    path = []
    while last and last not in known:
        path.append(last)
        last = last.parent
    return path

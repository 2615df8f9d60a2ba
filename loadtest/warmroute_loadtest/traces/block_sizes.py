"""How many tokens an id stands for, in a trace that does not say."""

from collections.abc import Sequence
from typing import NamedTuple

from warmroute_loadtest.traces.records import Notes
from warmroute_loadtest.traces.trace import TraceError

MOONCAKE_BLOCK_SIZE = 512
_LARGEST = 2**16
_POWERS_OF_TWO = [2**power for power in range(17)]


class HashedLength(NamedTuple):
    tokens: int
    ids: int

    def fits(self, size: int) -> bool:
        """A last, partial block may have an id or not."""
        return self.ids in (self.tokens // size, -(-self.tokens // size))


def infer_block_size(lengths: Sequence[HashedLength], notes: Notes) -> int:
    """If no size fits all, the one that fits most, so that the odd line is the one blamed."""
    if all(each.fits(MOONCAKE_BLOCK_SIZE) for each in lengths):
        return MOONCAKE_BLOCK_SIZE
    least = max(tokens // (ids + 1) + 1 for tokens, ids in lengths)
    most = min([_LARGEST, *((tokens - 1) // (ids - 1) for tokens, ids in lengths if ids > 1)])
    if least > most:
        longest = max(lengths)
        tried = [MOONCAKE_BLOCK_SIZE, *_POWERS_OF_TWO, round(longest.tokens / longest.ids) or 1]
        return max(tried, key=lambda size: sum(each.fits(size) for each in lengths))
    # One writer gives every partial block an id, or none.
    with_partial = max(-(-tokens // ids) for tokens, ids in lengths)
    without = min(most, *(tokens // ids for tokens, ids in lengths))
    sizes = {*range(with_partial, most + 1), *range(least, without + 1)}
    sizes = sizes or {*range(least, most + 1)}
    span = f"blocks of {min(sizes)} to {max(sizes)}" if most < _LARGEST else "many block sizes"
    is_whole = with_partial == without and len({*lengths}) > 1
    if len(sizes) == 1 or is_whole:
        size = without if is_whole else min(sizes)
        notes[f"By the prompts' lengths, each id stands for {size} tokens."] += 1
    elif len(round_sizes := sizes.intersection(_POWERS_OF_TWO)) == 1:
        size = min(round_sizes)
        note = f"The prompts' lengths fit {span}, so each id is taken to stand for {size} tokens."
        notes[f"{note} --trace-block-size sets it."] += 1
    else:
        raise TraceError(f"its lengths and `hash_ids` fit {span}. Give --trace-block-size")
    return size

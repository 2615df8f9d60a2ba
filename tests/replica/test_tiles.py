import random
from array import array

import pytest

from tests.support.steps import random_spans, slots_of
from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.tiles import TileLimits, plan_tiles

UNSPLIT = TileLimits(tokens=16, busy_tiles=1, min_split_keys=64)


def decoding(*tables):
    return [
        AttentionSpan(row, 16 * len(table) - 1, 16 * len(table), array("i", table))
        for row, table in enumerate(tables)
    ]


def keys_read(plan):
    return sum(end - start for _, _, start, end, _ in plan.wide_tiles.tolist())


@pytest.mark.parametrize("seed", range(40))
def test_each_token_meets_each_of_its_keys_exactly_once(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 16, 128])
    spans = random_spans(rng, size, rng.randint(1, 20), longest=600)
    limits = TileLimits(rng.choice([1, 5, 64]), rng.choice([1, 40]), 64, rng.choice([0, 4]))
    plan = plan_tiles(spans, size, limits)
    met = {row: [] for row in range(len(plan.positions))}
    parts = {row: [] for row in met}
    for first, count, start, end, table in [*plan.wide_tiles, *plan.narrow_tiles]:
        assert 0 < count <= limits.tokens
        for entry in range(first, first + count):
            row = plan.entry_rows[entry]
            parts[row].append(plan.entry_parts[entry])
            seen = range(start, min(end, plan.positions[row] + 1))
            met[row] += [plan.tables[table + at // size] * size + at % size for at in seen]
    for span in spans:
        slots = slots_of(span, size)
        for row, position in enumerate(range(span.start, span.end), span.row):
            assert sorted(met[row]) == sorted(slots[: position + 1])
            assert plan.slots[row] == slots[position]
            assert sorted(parts[row]) == (list(range(*plan.part_starts[row : row + 2])) or [-1])
    assert (plan.narrow_tiles[:, 1] <= limits.narrow_tokens).all()


def test_shared_prefixes_are_read_once_at_every_level():
    system, manual = [*range(10)], [*range(10, 30)]
    tables = [*system, *manual, 50], [*system, 51], [*system, *manual, 52], [53, 54]
    distinct_blocks = len({block for table in tables for block in table})
    assert keys_read(plan_tiles(decoding(*tables), 16, UNSPLIT)) == 16 * distinct_blocks


def test_prefix_too_short_to_pay_is_not_shared():
    plan = plan_tiles(decoding([0, 1, 2], [0, 1, 3]), 16, UNSPLIT)
    assert plan.part_starts[-1] == 0


def test_one_long_context_is_split_to_occupy_the_device_and_many_are_not():
    limits = TileLimits(tokens=16, busy_tiles=32, min_split_keys=256)
    assert len(plan_tiles(decoding(range(2048)), 16, limits).wide_tiles) == 32
    many = decoding(*(range(at, at + 256) for at in range(0, 64 * 256, 256)))
    assert len(plan_tiles(many, 16, limits).wide_tiles) == 64

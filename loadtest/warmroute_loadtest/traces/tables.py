"""Reads CSV with any usual separator."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmroute_loadtest.traces.records import Notes, TraceRecord, spelling
from warmroute_loadtest.traces.trace import TraceError

_SEPARATORS = ",;\t|"
_MAX_CELL_CHARACTERS = 2**30


class TableHeader(NamedTuple):
    line: int
    separator: str


def find_header(head: list[tuple[int, str]], is_known: Callable[[str], bool]) -> TableHeader | None:
    """The first of these lines with the most columns that we know, as a title may come first."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    known = {
        TableHeader(number, separator): sum(is_known(spelling(cell)) for cell in cells)
        for (number, line), separator in itertools.product(head, _SEPARATORS)
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    }
    return max(known, key=known.__getitem__) if any(known.values()) else None


def read_table(
    lines: Iterator[tuple[int, str]], header: TableHeader, notes: Notes
) -> Iterator[TraceRecord]:
    """An empty cell is an absent field."""
    if "".join(line for _, line in itertools.islice(lines, header.line - 1)).strip():
        notes[f"The header is line {header.line}. What is above it is left out."] += 1
    texts = (line for _, line in lines)
    rows = csv.reader(texts, delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.line
    try:
        names = [name.strip() for name in next(rows)]
        [(name, count)] = Counter(map(spelling, filter(None, names))).most_common(1)
        if count > 1:
            raise TraceError(f"line {number}: {count} columns are named `{name}`")
        number = header.line + rows.line_num
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise TraceError(
                    f"line {number}: it has {len(cells)} cells, and the header has {len(names)}. "
                    f"Put quotes around a cell that has {header.separator!r} in it"
                )
            if any(cells[1:]) and spelling(cells[0]) in ("total", "totals", "grand_total"):
                raise TraceError(f"line {number}: it is a row of totals, not a request. Remove it")
            if fields := {name: cell for name, cell in zip(names, cells, strict=False) if cell}:
                yield TraceRecord(f"line {number}", fields, is_table_row=True)
            number = header.line + rows.line_num
    except csv.Error as error:
        raise TraceError(f"line {number}: a cell's quotes do not pair up ({error})") from None

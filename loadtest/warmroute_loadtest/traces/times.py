"""When a file's requests came, in seconds, whatever its unit."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from msgspec import Meta

from warmroute_loadtest.traces.records import Notes
from warmroute_loadtest.traces.trace import TraceError

Timestamp = Annotated[float, Meta(ge=-1e15, le=4e18)] | datetime
Delay = Annotated[float, Meta(ge=0, le=1e12)]

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""How many make a second."""
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_SECONDS = (1e9, 4e9)
"""From 2001 to 2096. As milliseconds, they would be a trace that starts on its twelfth day."""
_MAX_TIME_S = 1e12
_LIKELY_GAP_S = (0.002, 30)
"""The mean time between the requests of a trace that is worth recording."""
_FEW_REQUESTS = 20
_SPREADSHEET_DAYS, _MONTH_DAYS = (43_831, 54_789), 31
"""From 2020 to 2050, as a spreadsheet saves a date that has lost its format."""


class RecordedTime(NamedTuple):
    place: str
    timestamp: float | datetime | None
    session: object = None
    delay_ms: float | None = None
    """With no timestamp: after the request before it in its session."""
    unit: str | None = None
    """If its format has one of its own."""


def in_seconds(
    times: Sequence[RecordedTime], unit: str | None, usual: str | None, notes: Notes
) -> list[float]:
    """`unit` is the user's, and `usual` the format's. With neither, it is inferred."""
    if all(each.timestamp is None for each in times):
        notes["The requests have no timestamps, so their pace is one a second."] += 1
        if any(each.delay_ms for each in times):
            notes["The delays between turns are left out."] += 1
        return [*map(float, range(len(times)))]
    if not unit:
        _refuse_spreadsheet_dates(times)
    numbers = [t.timestamp for t in times if isinstance(t.timestamp, float) and not t.unit]
    may_be_unix = not unit and all(each >= _UNIX_SECONDS[0] for each in numbers)
    if numbers and not unit and not all(may_be_unix and _unix_unit(each) for each in numbers):
        usual = _chosen_unit(numbers, usual, notes)
    found, latest = [], dict[object, float]()
    for place, timestamp, session, delay_ms, own_unit in times:
        if isinstance(timestamp, datetime):
            time_s = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
        elif timestamp is not None:
            chosen = unit or own_unit or (may_be_unix and _unix_unit(timestamp)) or usual or "ms"
            if (time_s := timestamp / TIME_UNITS[chosen]) > _MAX_TIME_S:
                problem = f"{timestamp:g} is too large a time in {_UNIT_NAMES[chosen]}"
                raise TraceError(f"{place}: {problem}. Give milliseconds, or --time-unit")
        elif delay_ms is not None and session is not None and session in latest:
            time_s = latest[session] + delay_ms / 1000
        else:
            raise TraceError(f"{place}: it has no `timestamp`, though other lines do")
        latest[session] = time_s
        found.append(time_s)
    return found


def _refuse_spreadsheet_dates(times: Sequence[RecordedTime]) -> None:
    if not (days := [t.timestamp for t in times if isinstance(t.timestamp, float)]):
        return
    (least, most), first, last = _SPREADSHEET_DAYS, min(days), max(days)
    is_finer_than_ms = any(each != round(each, 3) for each in days)
    if least <= first < last <= min(most, first + _MONTH_DAYS) and is_finer_than_ms:
        raise TraceError(
            f"its times, such as {first}, look like a spreadsheet's count of days. Save them as "
            "in 2026-01-31 10:00:00, or give --time-unit if they are no dates"
        )


def _unix_unit(number: float) -> str | None:
    least, most = _UNIX_SECONDS
    return next(
        (unit for unit, per_s in TIME_UNITS.items() if least <= number / per_s <= most), None
    )


def _likely_units(numbers: list[float]) -> list[str]:
    """Those in which the requests come at a usual pace."""
    if not (span := max(numbers) - min(numbers)):
        return ["ms"]
    gap, (least, most) = span / (len(numbers) - 1), _LIKELY_GAP_S
    has_fractions = not all(each.is_integer() for each in numbers)
    if gap < least or (has_fractions and gap <= most):
        return ["s"]
    if has_fractions and gap <= 10 * most and all(each == round(each, 3) for each in numbers):
        return ["s", "ms"]
    units = [unit for unit, per_s in TIME_UNITS.items() if least <= gap / per_s <= most]
    return ["ms"] if units == ["ms", "us"] else units or ["ns"]


def _chosen_unit(numbers: list[float], usual: str | None, notes: Notes) -> str:
    likely = _likely_units(numbers)
    name = _UNIT_NAMES[likely[0]]
    is_odd = usual not in likely and (likely == ["s"] or len(numbers) > _FEW_REQUESTS)
    if usual == "ms":  # as documented, whatever the pace
        if is_odd:
            span = f"All the requests come within {(max(numbers) - min(numbers)) / 1000:.3g} s."
            doubt = f"If they are {name}, give --time-unit {likely[0]}."
            notes[f"{span} Times are milliseconds in this format. {doubt}"] += 1
        return usual
    if usual and not (is_odd and all(each.is_integer() for each in numbers)):
        notes[f"Times are {_UNIT_NAMES[usual]}, as is usual in this format."] += 1
        return usual
    if len(likely) > 1:
        raise TraceError(
            f"its timestamps, from {min(numbers):g} to {max(numbers):g}, could be {name} or "
            f"{_UNIT_NAMES[likely[1]]}. Give --time-unit {likely[0]} or --time-unit {likely[1]}"
        )
    notes[f"By their spacing, times are taken to be {name}. --time-unit sets it."] += 1
    return likely[0]

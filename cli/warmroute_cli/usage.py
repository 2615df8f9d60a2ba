"""`warmroute usage`: totals of usage logs, by day, tenant and model."""

import csv
import gzip
import io
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path

import click
import msgspec
from tabulate import tabulate

from warmroute_cli import options
from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_gateway.monitoring.usage_log import FORMAT_VERSION, UsageLine
from warmroute_loadtest.reports.units import printable

_NAMES = ("day", "tenant", "model")
_COUNTS = (
    *("requests", "failed_requests", "estimated_requests"),
    *("prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens"),
)
_TITLES = "Day Tenant Model Requests Failed Estimated Prompt Cached Uncached Output"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LINE_START = '{"version":'
_LONGEST_LINE_CHARS = 2**16
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Versioned(msgspec.Struct):
    version: int


_decode = msgspec.json.Decoder(UsageLine, strict=False).decode


@click.command(
    params=[
        click.Argument(["files"], nargs=-1, required=True, type=_FILE),
        options.JSON,
        options.CSV,
    ]
)
def usage(files: tuple[Path, ...], **forms: bool) -> None:
    """Total the FILES of --usage-log by day, tenant and model."""
    if forms["json"] and forms["csv"]:
        raise click.UsageError("Give --json or --csv, not both.")
    each_once = {path.resolve(): path for path in files}.values()
    rows = _rows(line for path in each_once for line in _read(path))
    total = {name: sum(row[name] for row in rows) for name in _COUNTS}
    if forms["json"]:
        click.echo(json.dumps({"rows": rows, "total": total}))
    elif forms["csv"]:
        writer = csv.DictWriter(table := io.StringIO(), (*_NAMES, *_COUNTS))
        writer.writeheader()
        writer.writerows(row | {name: _as_text(row[name]) for name in _NAMES} for row in rows)
        click.echo(table.getvalue().encode(), nl=False)
    else:
        click.echo(_table([*rows, {"day": "Total", "tenant": " ", "model": " "} | total]))


def _rows(lines: Iterator[UsageLine]) -> list[Json]:
    totals: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for line in lines:
        time = line.time.astimezone(UTC) if line.time.tzinfo else line.time
        counts = totals[str(time.date()), line.tenant or "", line.model or ""]
        counts["requests"] += 1
        counts["failed_requests"] += line.status >= 400
        counts["estimated_requests"] += line.estimated
        counts["prompt_tokens"] += line.prompt_tokens
        counts["cached_tokens"] += line.cached_tokens
        counts["uncached_tokens"] += line.prompt_tokens - line.cached_tokens
        counts["output_tokens"] += line.output_tokens
    return [
        {name: each or None for name, each in zip(_NAMES, key, strict=True)} | dict(counts)
        for key, counts in sorted(totals.items())
    ]


def _read(path: Path) -> Iterator[UsageLine]:
    number = 0
    try:
        opener = gzip.open if ".gz" in map(str.lower, path.suffixes) else open
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE_CHARS), ""), 1):
                if line := _parse(text, f"{path}, line {number}"):
                    yield line
    except EOFError:
        click.echo(f"Warning: {path} is cut off after line {number}.", err=True)
    except (OSError, zlib.error) as error:
        raise click.ClickException(f"Cannot read {path}: {error}.") from None


def _parse(text: str, place: str) -> UsageLine | None:
    """None for an empty line, and for one that a crash has torn."""
    is_too_long, text = len(text) == _LONGEST_LINE_CHARS, text.strip().strip("\0")
    if not text:
        return None
    raw = text.encode(errors="surrogateescape")  # a tear can fall within a character
    try:
        if (version := msgspec.json.decode(raw, type=_Versioned).version) != FORMAT_VERSION:
            problem = f"it has version {version}, and this release reads {FORMAT_VERSION}"
            raise click.ClickException(f"{place}: {problem}.")
        return _decode(raw)
    except (ValueError, RecursionError) as error:
        is_ours = _LINE_START.startswith(text[: len(_LINE_START)])
        if is_ours and "truncated" in str(error) and not is_too_long:
            click.echo(f"Warning: {place} is cut short, and is left out.", err=True)
            return None
        if raw.decode(errors="replace") != text:
            raise click.ClickException(f"{place}: it is not UTF-8 text, nor named .gz.") from None
        problem = f"it is not a line of a usage log ({error})"
        raise click.ClickException(f"{place}: {problem}. It begins {quote(text, 60)}") from None


def _as_text(name: str | None) -> str | None:
    """A spreadsheet would run a cell that begins as a formula does."""
    return f"'{name}" if name and name.lstrip(" ").startswith(_FORMULA_STARTS) else name


def _table(rows: list[Json]) -> str:
    cells = [
        [*(printable(row[name] or "-") for name in _NAMES), *(f"{row[n]:,}" for n in _COUNTS)]
        for row in rows
    ]
    sides = ["left"] * len(_NAMES) + ["right"] * len(_COUNTS)
    return tabulate(cells, _TITLES.split(), "plain", disable_numparse=True, colalign=sides)

"""A report as text."""

from collections.abc import Iterator

import click
from tabulate import tabulate

from warmroute_loadtest.reports.document import Document, Section
from warmroute_loadtest.reports.units import printable


def as_text(document: Document) -> str:
    headlines = [[*map(printable, each)] for each in document.headlines]
    lines = [click.style(printable(document.subtitle), bold=True), ""]
    lines += _indented(tabulate(headlines, tablefmt="plain", disable_numparse=True))
    for section in document.sections:
        lines += ["", click.style(section.title, bold=True), *_lines_of(section)]
    return "\n".join([*lines, *(f"\n{printable(note)}" for note in document.notes)])


def _lines_of(section: Section) -> Iterator[str]:
    yield from _indented(click.wrap_text(printable(section.text), 96))
    if section.rows:
        rows = [[*map(printable, row)] for row in section.rows]
        sides = ["left" if at < section.text_columns else "right" for at in range(len(rows[0]))]
        table = tabulate(rows, section.columns, "plain", disable_numparse=True, colalign=sides)
        yield from _indented(table)


def _indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.splitlines()]

"""A report's content, apart from how it is shown."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Unit = Literal["share", "tokens", "seconds"]


class Headline(NamedTuple):
    label: str
    value: str
    detail: str = ""


class Axis(NamedTuple):
    """Tokens and seconds are drawn on a logarithmic scale."""

    label: str
    unit: Unit


class Curves(NamedTuple):
    x: Axis
    y: Axis
    lines: list[tuple[str, list[tuple[float, float]]]]
    """Each with its name."""


class Bars(NamedTuple):
    label: str
    shares: list[tuple[str, float]]


@dataclass(slots=True)
class Section:
    title: str
    text: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    plots: list[Curves | Bars] = field(default_factory=list)
    text_columns: int = 1
    """The others are numbers."""


@dataclass(slots=True)
class Document:
    title: str
    subtitle: str
    headlines: list[Headline]
    sections: list[Section]
    notes: list[str]

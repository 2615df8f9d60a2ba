"""Draws a report's plots as SVG, which the page's style sheet sizes and colours.

Every place is a percentage of the plot and nothing is scaled, so its text is as large on a phone
as on a desk.
"""

import itertools
from html import escape

from warmroute_loadtest.reports import units
from warmroute_loadtest.reports.document import Bars, Curves
from warmroute_loadtest.reports.log_scale import LogScale

_COLOURS = 6
"""The style sheet has so many. Further lines repeat them, with dashes."""
_MOST_MARKED_POINTS = 50
_SHARES = (0, 0.25, 0.5, 0.75, 1)
_BAR_ROW_PX = 40


def as_figure(plot: Curves | Bars) -> str:
    """The contents of a `<figure>`."""
    return _curves(plot) if isinstance(plot, Curves) else _bars(plot)


def _curves(plot: Curves) -> str:
    label = units.seconds if plot.x.unit == "seconds" else units.count
    scale = LogScale({x for _, points in plot.lines for x, _ in points})
    shapes = [_row_rule(share) for share in _SHARES]
    shapes += [_column_rule(scale.share(tick), label(tick)) for tick in scale.ticks(label)]
    # The first is the one that the headlines are of, so it goes on top.
    for number, (_, points) in reversed([*enumerate(plot.lines)]):
        shapes.append(_line(number, [(100 * scale.share(x), 100 - 100 * y) for x, y in points]))
    legend = "".join(
        f'<li><i class="{_style(number)}"></i>{escape(name)}</li>'
        for number, (name, _) in enumerate(plot.lines)
    )
    return (
        (f"<ul>{legend}</ul>" if len(plot.lines) > 1 else "")
        + f"<small>{escape(plot.y.label)}</small>"
        + _svg(f"{plot.y.label}, by {plot.x.label.lower()}", 'class="curves"', shapes)
        + f"<figcaption>{escape(plot.x.label)}</figcaption>"
    )


def _line(number: int, places: list[tuple[float, float]]) -> str:
    # A polyline takes no percentages, so it has a canvas of its own that is stretched to fit.
    points = " ".join(itertools.starmap("{:.2f},{:.2f}".format, places))
    marked = places if len(places) <= _MOST_MARKED_POINTS else []
    return (
        f'<g class="{_style(number)}">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{points}"/></svg>'
        + "".join(f'<circle cx="{x:.2f}%" cy="{y:.2f}%" r="2.5"/>' for x, y in marked)
        + "</g>"
    )


def _bars(plot: Bars) -> str:
    shapes = [_column_rule(share, f"{share:.0%}") for share in _SHARES]
    for number, (name, share) in enumerate(plot.shares):
        top_px = number * _BAR_ROW_PX
        shapes.append(
            f'<text class="name" y="{top_px + 14}">{units.share(share)}'
            f'<tspan dx="8">{escape(name)}</tspan></text>'
            f'<rect class="{_style(number)}" y="{top_px + 19}" width="{share:.2%}" height="14"/>'
        )
    size = f'class="bars" height="{len(plot.shares) * _BAR_ROW_PX}"'
    return _svg(plot.label, size, shapes) + f"<figcaption>{escape(plot.label)}</figcaption>"


def _svg(description: str, attributes: str, shapes: list[str]) -> str:
    body = "".join(shapes)
    return f'<svg role="img" aria-label="{escape(description)}" {attributes}>{body}</svg>'


def _row_rule(share: float) -> str:
    y = f"{1 - share:.2%}"
    text = f'<text x="-8" y="{y}" dy="4" text-anchor="end">{share:.0%}</text>'
    return f'<line x2="100%" y1="{y}" y2="{y}"/>{text}'


def _column_rule(share: float, label: str) -> str:
    x = f"{share:.2%}"
    text = f'<text x="{x}" y="100%" dy="18" text-anchor="middle">{label}</text>'
    return f'<line x1="{x}" x2="{x}" y2="100%"/>{text}'


def _style(number: int) -> str:
    return f"colour{number % _COLOURS}{' dashed' * (number >= _COLOURS)}"

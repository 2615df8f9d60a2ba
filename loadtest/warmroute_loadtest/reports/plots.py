"""Draws a report's plots as SVG."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warmroute_loadtest.reports import units
from warmroute_loadtest.reports.document import Bars, Curves, Unit

_COLOURS = ("#e8590c", "#9a948c", "#3b7ddd", "#12a5b5", "#2f9e6e", "#8f5ae0")
_INK, _LINE = "#6f6961", "#e8e4de"
_FORMATS: dict[Unit, Callable[[float], str]] = {
    "share": "{:.0%}".format,
    "tokens": units.count,
    "seconds": units.seconds,
}
_MOST_MARKED_POINTS, _MOST_LABELLED_POINTS = 50, 12


def as_svg(plot: Curves | Bars) -> str:
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "warmroute", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure((6.2, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.spines[:].set_visible(False)
        axes.tick_params(which="both", length=0, labelcolor=_INK, labelsize=9)
        axes.set_axisbelow(True)
        if isinstance(plot, Curves):
            _draw_curves(axes, plot)
        else:
            _draw_bars(axes, plot)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _draw_curves(axes: Axes, plot: Curves) -> None:
    for (name, points), colour in zip(plot.lines, _COLOURS, strict=False):
        marker = "o" if len(points) <= _MOST_MARKED_POINTS else ""
        xs, ys = zip(*points, strict=True)
        layer = 3 if colour == _COLOURS[0] else 2  # the first is the one that the headlines are of
        axes.plot(xs, ys, color=colour, label=name, lw=2, marker=marker, ms=3.5, zorder=layer)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    if len(xs) <= _MOST_LABELLED_POINTS:
        axes.set_xticks(xs)
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_ylim(-0.02, 1.02)
    axes.grid(color=_LINE)
    for axis, (label, unit) in ((axes.xaxis, plot.x), (axes.yaxis, plot.y)):
        axis.set_major_formatter(_formatter(unit))
        axis.set_label_text(label, color=_INK)
    if len(plot.lines) > 1:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8, frameon=False)


def _formatter(unit: Unit) -> ticker.Formatter:
    return ticker.FuncFormatter(lambda value, _: _FORMATS[unit](value))


def _draw_bars(axes: Axes, plot: Bars) -> None:
    names, shares = zip(*plot.shares, strict=True)
    bars = axes.barh(range(len(names)), shares, 0.6, color=_COLOURS, tick_label=names)
    axes.bar_label(bars, [*map(units.share, shares)], padding=4, fontsize=9)
    axes.set(xlim=(0, 1.12), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set_xlabel(plot.label, color=_INK)
    axes.grid(axis="x", color=_LINE)
    axes.invert_yaxis()

"""Runs some subjects in turn, and prints their medians beside the first one's."""

import statistics
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import click
import uvloop
from tabulate import tabulate

ROUNDS = click.Option(["--rounds"], type=click.IntRange(min=1), default=3, show_default=True)
Measure = Callable[[], Coroutine[Any, Any, dict[str, float]]]


def compare(subjects: Mapping[str, Measure], rounds: int) -> None:
    runs: list[list[dict[str, float]]] = [[] for _ in subjects]
    for round_number in range(1, rounds + 1):
        for own, (name, measure) in zip(runs, subjects.items(), strict=True):
            own.append(uvloop.run(measure()))
            figures = "; ".join(f"{figure} {value:.4g}" for figure, value in own[-1].items())
            click.echo(f"Round {round_number}, {name}: {figures}", err=True)
    rows = []
    for figure in runs[0][0]:
        values = [[run[figure] for run in own] for own in runs]
        first = statistics.median(values[0])
        rows.append([figure, _cell(values[0], 0), *(_cell(each, first) for each in values[1:])])
    for number, name in enumerate(subjects, 1):
        click.echo(f"{number}: {name}")
    headers = [f"Median of {rounds}", *map(str, range(1, len(subjects) + 1))]
    click.echo(tabulate(rows, headers, disable_numparse=True))


def _cell(values: list[float], base: float) -> str:
    median = statistics.median(values)
    spread = f" [{min(values):.4g} to {max(values):.4g}]" if len(set(values)) > 1 else ""
    return f"{median:.4g}{spread}" + (f" ({median / base:.2f}x)" if base else "")

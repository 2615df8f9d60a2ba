"""Shares simulations out among the cores."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable, Sequence
from typing import TypeVar

from warmroute_core.host import usable_cores
from warmroute_loadtest.progress import progress
from warmroute_loadtest.simulation.fleet import Scenario

_WORTH_A_PROCESS = 10_000
"""Requests, over all the runs."""

_Result = TypeVar("_Result")


def for_each(
    title: str, work: Callable[[Scenario], _Result], scenarios: Sequence[Scenario], requests: int
) -> dict[Scenario, _Result]:
    """On every core, if they are worth it at so many `requests` each."""
    workers = min(usable_cores(), len(scenarios))
    if workers <= 1 or len(scenarios) * requests < _WORTH_A_PROCESS:
        return {each: work(each) for each in progress(title, "fleets", scenarios)}
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
        results = progress(title, "fleets", pool.map(work, scenarios), len(scenarios))
        return dict(zip(scenarios, results, strict=True))

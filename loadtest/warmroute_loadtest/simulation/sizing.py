"""Finds the fewest replicas that meet a target for the time to first token."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmroute_core.bodies import Json
from warmroute_loadtest.simulation.fleet import BlockTrace, Scenario, SimulatedFleet
from warmroute_loadtest.simulation.hardware import PRESETS, Hardware


class TtftTarget(NamedTuple):
    ttft_s: float
    percentile: float
    most_replicas: int


class FleetSize(NamedTuple):
    """Both are None if no fleet is enough."""

    fewest_replicas: int | None
    at_fewest: Json | None
    """The figures of such a fleet."""


def figures_if_met(
    traffic: BlockTrace, hardware: Hardware, scenario: Scenario, target: TtftTarget
) -> Json | None:
    """A run that has missed `target` ends there, since an overloaded fleet is slow to simulate."""
    fleet = SimulatedFleet(traffic, hardware, scenario)
    most_late = round(len(traffic.arrivals) * (1 - target.percentile / 100), 6)
    return fleet.figures() if fleet.run(target.ttft_s, most_late) else None


def size_fleet(
    samples: Sequence[BlockTrace], hardware: Hardware, scenario: Scenario, target: TtftTarget
) -> FleetSize:
    """The size must meet it on each of `samples`. Its figures are the first one's."""

    @functools.cache
    def figures(sample: int, replicas: int) -> Json | None:
        sized = dataclasses.replace(scenario, replicas=replicas)
        return figures_if_met(samples[sample], hardware, sized, target)

    def meets_all(replicas: int) -> bool:
        return all(figures(sample, replicas) for sample in range(len(samples)))

    for_first = _least(lambda replicas: bool(figures(0, replicas)), 1, target.most_replicas)
    fewest = for_first and _least(meets_all, for_first, target.most_replicas)
    return FleetSize(fewest, figures(0, fewest) if fewest else None)


def purchase_for(scenario: Scenario, hardware: Hardware) -> Json:
    """What to buy. Only a preset says which GPU that is, and how many bytes a token takes."""
    preset = next((each for each in PRESETS.values() if each.describes(hardware)), None)

    def in_gib(tokens: int) -> int | None:
        return math.ceil(tokens * preset.token_bytes / 2**30) if preset else None

    return {
        "replicas": scenario.replicas,
        "gpu": preset.gpu if preset else None,
        "model": preset.model if preset else None,
        "host_tokens": scenario.host_tokens,
        "host_gib": in_gib(scenario.host_tokens),
        "disk_tokens": scenario.disk_tokens,
        "disk_gib": in_gib(scenario.disk_tokens),
    }


def _least(is_enough: Callable[[int], bool], least: int, most: int) -> int | None:
    """None if `most` is too few.

    It strides up from `least`, since a fleet that is too small fails early, and since under round
    robin a small one can hit where a large one does not.
    """
    too_few, enough, stride = least - 1, least, 1
    while not is_enough(enough):
        if enough == most:
            return None
        too_few, enough, stride = enough, min(most, enough + stride), 2 * stride
    return bisect.bisect_left(range(enough), True, too_few + 1, key=is_enough)

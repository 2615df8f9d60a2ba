"""Whether some of a fleet should only prefill, and how much of it."""

import dataclasses
from collections.abc import Mapping

from warmroute_core.bodies import Json
from warmroute_loadtest.simulation.fleet import Scenario

_PREFILL_SHARES = (1 / 8, 1 / 4, 1 / 2)
_WORTH_SPLITTING = 0.02


def splits_of(whole: Scenario) -> list[Scenario]:
    counts = {max(1, round(share * whole.replicas)) for share in _PREFILL_SHARES}
    return [
        dataclasses.replace(whole, prefill_replicas=n) for n in sorted(counts) if n < whole.replicas
    ]


def advise_split(whole: Json, splits: Mapping[Scenario, Json | None]) -> Json:
    """The one at which answers end soonest, or none if in doubt.

    A split that missed the target has no figures.
    """
    runs = [dataclasses.asdict(split) | figures for split, figures in splits.items() if figures]
    sound = [each for each in runs if each["answered"] and each["failed"] <= whole["failed"]]
    best = min(sound, key=lambda each: each["mean_total_s"], default=None)
    if best and best["mean_total_s"] >= (1 - _WORTH_SPLITTING) * whole["mean_total_s"]:
        best = None
    return {
        "runs": runs,
        "too_slow": [split.prefill_replicas for split, figures in splits.items() if not figures],
        "prefill_replicas": best["prefill_replicas"] if best else 0,
    }

"""Compares policies and tiers on one trace, and finds how many replicas each needs."""

import bisect
import concurrent.futures
import dataclasses
import math
import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass

from warmroute_core.bodies import Json
from warmroute_core.host import usable_cores
from warmroute_gateway.routing.policies import POLICIES
from warmroute_loadtest.figures import RunResult, figures_of
from warmroute_loadtest.progress import progress
from warmroute_loadtest.simulation.fleet import (
    BlockTrace,
    Scenario,
    SimulatedFleet,
    cut_into_blocks,
)
from warmroute_loadtest.simulation.hardware import Hardware
from warmroute_loadtest.traces.trace import Trace

_HOST_POOLS, _DISK_POOLS = 4, 16
_PREFILL_SHARES = (1 / 8, 1 / 4, 1 / 2)
_WORTH_SPLITTING = 0.02
_BUSY_SHARE = 0.7
_MEAN_PROMPT_BLOCKS = 256
"""Blocks are made larger until prompts have about so many. That costs under half a point."""
_SEARCH_REACH, _LEAST_REACH = 4, 16
_TOLERABLE_WIND_DOWN = 0.1
_WORTH_A_PROCESS = 10_000
"""Requests, over all the runs."""


@dataclass(frozen=True, slots=True)
class StudyConfig:
    """Each field is the option of the same name, and its default is the option's."""

    replicas: int | None = None
    policy: tuple[str, ...] = ()
    block_size: int = 16
    host_tokens: int | None = None
    disk_tokens: int | None = None
    pulls: bool = True
    ttft_target: float | None = None
    percentile: float = 90.0


def simulate(trace: Trace, hardware: Hardware, config: StudyConfig) -> Json:
    summary = trace.summary()
    block_size = trace.nearest_block_size(config.block_size)
    while summary["prompt_tokens"] / summary["requests"] > 2 * _MEAN_PROMPT_BLOCKS * block_size:
        block_size *= 2
    traffic, uncached = cut_into_blocks(trace, block_size), _replicas_with_no_cache(trace, hardware)
    scenarios = _scenarios(config, config.replicas or uncached, hardware.pool_tokens)
    most = max(_LEAST_REACH, _SEARCH_REACH * uncached, config.replicas or 0)
    jobs = [(traffic, hardware, each, config, most) for each in scenarios]
    untargeted = dataclasses.replace(config, ttft_target=None)
    jobs += [(traffic, hardware, each, untargeted, most) for each in _split_scenarios(scenarios[0])]
    workers = min(usable_cores(), len(jobs))
    if workers == 1 or len(jobs) * summary["requests"] < _WORTH_A_PROCESS:
        results = [_study(job) for job in progress("Simulating", "fleets", jobs)]
    else:
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
            results = [*progress("Simulating", "fleets", pool.map(_study, jobs), len(jobs))]
    results, split_runs = results[: len(scenarios)], results[len(scenarios) :]
    notes = [*trace.notes, *_caveats(trace, hardware, results)]
    if not config.replicas:
        notes.append(f"{uncached} replicas could serve this with no cache. Try other --replicas.")
    target = {"ttft_s": config.ttft_target, "percentile": config.percentile, "most_replicas": most}
    return summary | {
        "hardware": dataclasses.asdict(hardware),
        "block_size": block_size,
        "recorded_hit_rate": trace.recorded_hit_rate(),
        "target": target if config.ttft_target else None,
        "runs": results,
        "split": {"runs": split_runs, "prefill_replicas": _best_split(results[0], split_runs)},
        "notes": notes,
    }


def _replicas_with_no_cache(trace: Trace, hardware: Hardware) -> int:
    work_s = sum(
        hardware.prefill_s(0, each.prompt.end)
        + each.output_tokens * (hardware.token_s + hardware.context_s * each.prompt.end)
        for each in trace.requests
    )
    duration_s = max(trace.requests[-1].time_s, 60)
    return max(2, math.ceil(work_s / duration_s / _BUSY_SHARE))


def _scenarios(config: StudyConfig, replicas: int, pool_tokens: int) -> list[Scenario]:
    """Each policy with the tiers that were asked for, and then the first with other tiers."""
    policies = list(dict.fromkeys(config.policy or POLICIES))
    tiers = config.host_tokens or 0, config.disk_tokens or 0
    others = [(0, 0)] if any(tiers) else []
    if config.host_tokens is None and config.disk_tokens is None:
        host_tokens = _HOST_POOLS * pool_tokens
        others = [(host_tokens, 0), (host_tokens, _DISK_POOLS * pool_tokens)]
    return [
        *(Scenario(policy, replicas, *tiers, config.pulls) for policy in policies),
        *(Scenario(policies[0], replicas, *each, config.pulls) for each in others),
    ]


def _split_scenarios(whole: Scenario) -> list[Scenario]:
    counts = {max(1, round(share * whole.replicas)) for share in _PREFILL_SHARES}
    return [
        dataclasses.replace(whole, prefill_replicas=n) for n in sorted(counts) if n < whole.replicas
    ]


def _best_split(whole: Json, split_runs: list[Json]) -> int:
    """How many replicas should only prefill, for answers to end soonest. Zero if in doubt."""
    sound = [each for each in split_runs if each["answered"] and each["failed"] <= whole["failed"]]
    best = min(sound, key=lambda each: each["mean_total_s"], default=None)
    if best and best["mean_total_s"] < (1 - _WORTH_SPLITTING) * whole["mean_total_s"]:
        return int(best["prefill_replicas"])
    return 0


def _caveats(trace: Trace, hardware: Hardware, runs: list[Json]) -> Iterator[str]:
    if len({each.scope.model for each in trace.requests}) > 1:
        yield "The trace has several models. They are simulated as sharing one fleet."
    for tier in (each.label for each in hardware.slow_tiers):
        if any(each[f"{tier}_tokens"] for each in runs):
            yield f"The {tier} tier is never read: --{tier}-token-s is no less than --token-s."
    share = (runs[0].get("at_fewest") or runs[0])["wind_down_share"]
    if share > _TOLERABLE_WIND_DOWN:
        yield (
            f"The trace is short beside its sessions: {share:.0%} of the requests come after the "
            "last session has begun. Steady traffic may need more replicas. Try more --requests."
        )


def _study(job: tuple[BlockTrace, Hardware, Scenario, StudyConfig, int]) -> Json:
    traffic, hardware, scenario, config, most = job
    requests, target_s = len(traffic.arrivals), config.ttft_target

    def figures(fleet: SimulatedFleet, run: RunResult) -> Json:
        total_s = sum(each.total_s for each in run.answers) / max(1, len(run.answers))
        return figures_of(run) | {
            "mean_total_s": total_s,
            "wind_down_share": fleet.sent_in_wind_down / requests,
        }

    run = (fleet := SimulatedFleet(traffic, hardware, scenario)).run()
    assert run
    by_size = {scenario.replicas: figures(fleet, run)}
    result = dataclasses.asdict(scenario) | by_size[scenario.replicas]
    if not target_s:
        return result
    most_late = round(requests * (1 - config.percentile / 100), 6)

    def is_enough(replicas: int) -> bool:
        fleet = SimulatedFleet(traffic, hardware, dataclasses.replace(scenario, replicas=replicas))
        if run := fleet.run(target_s, most_late):
            by_size[replicas] = figures(fleet, run)
        return run is not None

    late = run.errors.total() + sum(each.first_token_s > target_s for each in run.answers)
    low, high = (1, scenario.replicas) if late <= most_late else (scenario.replicas + 1, most + 1)
    fewest = bisect.bisect_left(range(high), True, low, key=is_enough)
    if fewest > most:
        return result | {"fewest_replicas": None, "at_fewest": None}
    return result | {"fewest_replicas": fewest, "at_fewest": by_size[fewest]}

"""Compares policies and tiers on one trace, and recommends a fleet."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from warmroute_core.bodies import Json
from warmroute_gateway.routing.policies import POLICIES
from warmroute_loadtest.simulation.fleet import (
    BlockTrace,
    Scenario,
    SimulatedFleet,
    cut_into_blocks,
)
from warmroute_loadtest.simulation.hardware import Hardware
from warmroute_loadtest.simulation.parallel import for_each
from warmroute_loadtest.simulation.sizing import (
    FleetSize,
    TtftTarget,
    figures_if_met,
    purchase_for,
    size_fleet,
)
from warmroute_loadtest.simulation.splits import advise_split, splits_of
from warmroute_loadtest.traces.trace import Trace

_HOST_POOLS, _DISK_POOLS = 4, 16
_BUSY_SHARE = 0.7
_MEAN_PROMPT_BLOCKS = 256
"""Blocks are made larger until prompts have about so many. That costs under half a point."""
_SEARCH_REACH, _LEAST_REACH = 4, 16
_TOLERABLE_WIND_DOWN = 0.1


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

    @property
    def has_tiers(self) -> bool:
        """Whether it says what they are, even as none."""
        return self.host_tokens is not None or self.disk_tokens is not None

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(self.policy or POLICIES))

    @property
    def recommended_policy(self) -> str:
        return "auto" if self.ttft_target and "auto" in self.policies else self.policies[0]


class _Findings(NamedTuple):
    runs: list[Json]
    split: Json
    recommendation: Json | None = None


def simulate(samples: Sequence[Trace], hardware: Hardware, config: StudyConfig) -> Json:
    """The figures are of the first of `samples`. The others must confirm a recommendation."""
    trace, block_size = samples[0], _block_size(samples[0], config.block_size)
    study = _Study([cut_into_blocks(each, block_size) for each in samples], hardware)
    uncached = _replicas_with_no_cache(trace, hardware)
    scenarios = _scenarios(config, config.replicas or uncached, hardware.pool_tokens)
    target = _target(config, uncached)
    found = study.size(scenarios, target, config) if target else study.compare(scenarios)
    notes = [*trace.notes, *_caveats(trace, hardware, found)]
    if not (config.replicas or target):
        notes.append(f"{uncached} replicas could serve this with no cache. Try other --replicas.")
    return trace.summary() | {
        "hardware": asdict(hardware),
        "block_size": block_size,
        "recorded_hit_rate": trace.recorded_hit_rate(),
        "target": target._asdict() | {"samples": len(samples)} if target else None,
        **found._asdict(),
        "notes": notes,
    }


class _Study:
    def __init__(self, samples: list[BlockTrace], hardware: Hardware) -> None:
        self._samples, self._hardware = samples, hardware
        self._requests = len(samples[0].arrivals)
        self._known: dict[Scenario, Json | None] = {}
        """The figures that sizing has given on its way."""

    def compare(
        self, scenarios: list[Scenario], to_split: int = 0, target: TtftTarget | None = None
    ) -> _Findings:
        """Runs each of them, and the splits of one. A split must meet `target`."""
        splits = splits_of(scenarios[to_split])
        work = partial(_run, self._samples[0], self._hardware, target)
        unknown = [each for each in (*scenarios, *splits) if each not in self._known]
        ran = self._known | for_each("Simulating", work, unknown, self._requests)
        runs = [asdict(each) | figures for each in scenarios if (figures := ran[each])]
        return _Findings(runs, advise_split(runs[to_split], {each: ran[each] for each in splits}))

    def size(self, scenarios: list[Scenario], target: TtftTarget, config: StudyConfig) -> _Findings:
        """Recommends one, and compares them at its size unless another was asked for."""
        sizes = self._sizes(scenarios, target)
        chosen = _cheapest(sizes, config)
        at, recommendation = scenarios.index(chosen), None
        if fewest := sizes[chosen].fewest_replicas:
            baseline = replace(chosen, policy="round-robin")
            in_turn = sizes.get(baseline) or self._sizes([baseline], target)[baseline]
            recommendation = purchase_for(replace(chosen, replicas=fewest), self._hardware)
            recommendation |= {"run": at, "round_robin_replicas": in_turn.fewest_replicas}
            scenarios = [replace(each, replicas=config.replicas or fewest) for each in scenarios]
        is_enough = fewest and fewest <= scenarios[at].replicas
        runs, split, _ = self.compare(scenarios, at, target if is_enough else None)
        runs = [run | size._asdict() for run, size in zip(runs, sizes.values(), strict=True)]
        return _Findings(runs, split, recommendation)

    def _sizes(self, scenarios: list[Scenario], target: TtftTarget) -> dict[Scenario, FleetSize]:
        work = partial(size_fleet, self._samples, self._hardware, target=target)
        sizes = for_each("Sizing", work, scenarios, self._requests * len(self._samples))
        for scenario, (fewest, figures) in sizes.items():
            if fewest:
                self._known[replace(scenario, replicas=fewest)] = figures
        return sizes


def _run(
    traffic: BlockTrace, hardware: Hardware, target: TtftTarget | None, scenario: Scenario
) -> Json | None:
    """None for a split that misses `target`. Any other fleet is run to its end."""
    if target and scenario.prefill_replicas:
        return figures_if_met(traffic, hardware, scenario, target)
    (fleet := SimulatedFleet(traffic, hardware, scenario)).run()
    return fleet.figures()


def _block_size(trace: Trace, asked: int) -> int:
    block_size = trace.nearest_block_size(asked)
    mean_tokens = statistics.fmean(each.prompt.end for each in trace.requests)
    while mean_tokens > 2 * _MEAN_PROMPT_BLOCKS * block_size:
        block_size *= 2
    return block_size


def _target(config: StudyConfig, uncached_replicas: int) -> TtftTarget | None:
    most = max(_LEAST_REACH, _SEARCH_REACH * uncached_replicas, config.replicas or 0)
    return TtftTarget(config.ttft_target, config.percentile, most) if config.ttft_target else None


def _cheapest(sizes: dict[Scenario, FleetSize], config: StudyConfig) -> Scenario:
    """Which to recommend. Unless tiers were asked for, one is added only if it saves a replica."""
    own = [each for each in sizes if each.policy == config.recommended_policy]
    if config.has_tiers:
        return own[0]
    return min(own, key=lambda each: sizes[each].fewest_replicas or math.inf)


def _replicas_with_no_cache(trace: Trace, hardware: Hardware) -> int:
    work_s = sum(
        hardware.prefill_s(0, each.prompt.end)
        + each.output_tokens * (hardware.token_s + hardware.context_s * each.prompt.end)
        for each in trace.requests
    )
    duration_s = max(trace.requests[-1].time_s, 60)
    return max(2, math.ceil(work_s / duration_s / _BUSY_SHARE))


def _scenarios(config: StudyConfig, replicas: int, pool_tokens: int) -> list[Scenario]:
    """Each policy with the tiers asked for, and then the first and the recommended with others."""
    tiers = config.host_tokens or 0, config.disk_tokens or 0
    others = [(0, 0)] if any(tiers) else []
    if not config.has_tiers:
        host_tokens = _HOST_POOLS * pool_tokens
        others = [(host_tokens, 0), (host_tokens, _DISK_POOLS * pool_tokens)]
    leads = dict.fromkeys([config.policies[0], config.recommended_policy])
    return [
        *(Scenario(policy, replicas, *tiers, config.pulls) for policy in config.policies),
        *(Scenario(policy, replicas, *each, config.pulls) for policy in leads for each in others),
    ]


def _caveats(trace: Trace, hardware: Hardware, found: _Findings) -> Iterator[str]:
    runs, advice = found.runs, found.recommendation
    if len({each.scope.model for each in trace.requests}) > 1:
        yield "The trace has several models. They are simulated as sharing one fleet."
    for tier in (each.label for each in hardware.slow_tiers):
        if any(each[f"{tier}_tokens"] for each in runs):
            yield f"The {tier} tier is never read: --{tier}-token-s is no less than --token-s."
    share = (runs[advice["run"]]["at_fewest"] if advice else runs[0])["wind_down_share"]
    if share > _TOLERABLE_WIND_DOWN:
        yield (
            f"The trace is short beside its sessions: {share:.0%} of the requests come after the "
            "last session has begun. Steady traffic may need more replicas. Try more --requests."
        )

"""Compares policies and tiers on one trace, and recommends a fleet."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from warmroute_core.bodies import Json
from warmroute_gateway.routing.policies import POLICIES
from warmroute_loadtest.simulation.fleet import BlockTrace, Scenario, cut_into_blocks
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


def simulate(samples: Sequence[Trace], hardware: Hardware, config: StudyConfig) -> Json:
    """The figures are of the first of `samples`. The others must confirm a recommendation."""
    trace, block_size = samples[0], _block_size(samples[0], config.block_size)
    uncached = _replicas_with_no_cache(trace, hardware)
    target = _target(config, uncached)
    study = _Study([cut_into_blocks(each, block_size) for each in samples], hardware, target)
    scenarios = _scenarios(config, config.replicas or uncached, hardware.pool_tokens)
    sizes = study.size(scenarios)
    chosen = _cheapest(scenarios, sizes, config) if sizes else 0
    recommendation = study.recommend(scenarios, sizes, chosen) if sizes else None
    if recommendation and not config.replicas:
        scenarios = [replace(each, replicas=recommendation["replicas"]) for each in scenarios]
    runs, split = study.run(scenarios, chosen)
    for run, size in zip(runs, sizes, strict=False):
        run |= size._asdict()
    notes = [*trace.notes, *_caveats(trace, hardware, runs, runs[chosen])]
    if not (config.replicas or target):
        notes.append(f"{uncached} replicas could serve this with no cache. Try other --replicas.")
    return trace.summary() | {
        "hardware": asdict(hardware),
        "block_size": block_size,
        "recorded_hit_rate": trace.recorded_hit_rate(),
        "target": target._asdict() | {"samples": len(samples)} if target else None,
        "recommendation": recommendation,
        "runs": runs,
        "split": split,
        "notes": notes,
    }


class _Study:
    """Runs fleets on the samples, but none whose figures sizing has given."""

    def __init__(
        self, samples: list[BlockTrace], hardware: Hardware, target: TtftTarget | None
    ) -> None:
        self._samples, self._hardware, self._target = samples, hardware, target
        self._requests = len(samples[0].arrivals)
        self._figures: dict[Scenario, Json | None] = {}

    def size(self, scenarios: list[Scenario]) -> list[FleetSize]:
        """Empty if there is no target."""
        if not self._target:
            return []
        work = partial(size_fleet, self._samples, self._hardware, target=self._target)
        sizes = for_each("Sizing", work, scenarios, self._requests * len(self._samples))
        for scenario, (fewest, figures) in sizes.items():
            if fewest:
                self._figures[replace(scenario, replicas=fewest)] = figures
        return [*sizes.values()]

    def recommend(
        self, scenarios: list[Scenario], sizes: list[FleetSize], chosen: int
    ) -> Json | None:
        if not (fewest := sizes[chosen].fewest_replicas):
            return None
        baseline = replace(scenarios[chosen], policy="round-robin")
        by_scenario = dict(zip(scenarios, sizes, strict=True))
        in_turn = by_scenario.get(baseline) or self.size([baseline])[0]
        purchase = purchase_for(replace(scenarios[chosen], replicas=fewest), self._hardware)
        return {"run": chosen} | purchase | {"round_robin_replicas": in_turn.fewest_replicas}

    def run(self, scenarios: list[Scenario], chosen: int) -> tuple[list[Json], Json]:
        """Gives the figures of each, and the advice on splitting the chosen one."""
        splits, figures = splits_of(scenarios[chosen]), self._figures
        work = partial(_run, self._samples[0], self._hardware, self._target)
        unknown = [each for each in (*scenarios, *splits) if each not in figures]
        figures |= for_each("Simulating", work, unknown, self._requests)
        runs = [asdict(each) | (figures[each] or {}) for each in scenarios]
        return runs, advise_split(runs[chosen], {each: figures[each] for each in splits})


def _run(
    traffic: BlockTrace, hardware: Hardware, target: TtftTarget | None, scenario: Scenario
) -> Json | None:
    """A split is of no interest once it has missed the target. Any other fleet is compared."""
    is_split = scenario.prefill_replicas > 0
    return figures_if_met(traffic, hardware, scenario, target if is_split else None)


def _block_size(trace: Trace, asked: int) -> int:
    block_size = trace.nearest_block_size(asked)
    mean_tokens = statistics.fmean(each.prompt.end for each in trace.requests)
    while mean_tokens > 2 * _MEAN_PROMPT_BLOCKS * block_size:
        block_size *= 2
    return block_size


def _target(config: StudyConfig, uncached_replicas: int) -> TtftTarget | None:
    most = max(_LEAST_REACH, _SEARCH_REACH * uncached_replicas, config.replicas or 0)
    return TtftTarget(config.ttft_target, config.percentile, most) if config.ttft_target else None


def _cheapest(scenarios: list[Scenario], sizes: list[FleetSize], config: StudyConfig) -> int:
    """Which to recommend. Unless tiers were asked for, one is added only if it saves a replica."""
    policy = "auto" if "auto" in config.policy else scenarios[0].policy
    own = [at for at, each in enumerate(scenarios) if each.policy == policy]
    if config.has_tiers:
        return own[0]
    return min(own, key=lambda at: sizes[at].fewest_replicas or math.inf)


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
    if not config.has_tiers:
        host_tokens = _HOST_POOLS * pool_tokens
        others = [(host_tokens, 0), (host_tokens, _DISK_POOLS * pool_tokens)]
    return [
        *(Scenario(policy, replicas, *tiers, config.pulls) for policy in policies),
        *(Scenario(policies[0], replicas, *each, config.pulls) for each in others),
    ]


def _caveats(trace: Trace, hardware: Hardware, runs: list[Json], chosen: Json) -> Iterator[str]:
    if len({each.scope.model for each in trace.requests}) > 1:
        yield "The trace has several models. They are simulated as sharing one fleet."
    for tier in (each.label for each in hardware.slow_tiers):
        if any(each[f"{tier}_tokens"] for each in runs):
            yield f"The {tier} tier is never read: --{tier}-token-s is no less than --token-s."
    share = (chosen.get("at_fewest") or chosen)["wind_down_share"]
    if share > _TOLERABLE_WIND_DOWN:
        yield (
            f"The trace is short beside its sessions: {share:.0%} of the requests come after the "
            "last session has begun. Steady traffic may need more replicas. Try more --requests."
        )

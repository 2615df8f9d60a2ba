"""What the report of `simulate` says."""

from warmroute_core.bodies import Json
from warmroute_loadtest.reports import parts
from warmroute_loadtest.reports.document import Document, Headline, Section
from warmroute_loadtest.reports.units import count, seconds

_NO_FIGURES = ["-"] * len(parts.FIGURES)


def of_simulation(found: Json) -> Document:
    hardware, target, advice = found["hardware"], found["target"], found["recommendation"]
    runs = list(found["runs"])
    runs.insert(0, runs.pop(advice["run"] if advice else 0))
    names, first = [*map(_scenario_name, runs)], runs[0]
    size, shown = (advice["replicas"], first["at_fewest"]) if advice else (first["replicas"], first)
    percentile = target["percentile"] if target else 90
    headlines = parts.run_headlines(shown, f"{names[0]}, on a fleet of {size}", percentile)
    overview = parts.overview(
        f"Policies and tiers, on a fleet of {first['replicas']}", "Fleet", names, runs
    )
    overview.text = (
        f"Each modelled replica has {count(hardware['pool_tokens'])} tokens of KV, "
        f"{count(1 / hardware['token_s'])} tokens a second of prefill, steps of "
        f"{seconds(hardware['step_s'])} and {hardware['scheduling_policy']} scheduling."
    )
    sections = [overview, parts.by_size(names[:1], [shown])]
    sections += _split(first, found["split"], target)
    if size != first["replicas"]:  # the only plots are of the recommended fleet
        overview.plots = []
        sections.insert(
            0, parts.overview(f"The recommended fleet of {size}", "Fleet", names[:1], [shown])
        )
    if target:
        headlines[:0] = _recommendation(advice, target) if advice else [_no_fleet(first, target)]
        sections.insert(1, _sizes(names, runs, target))
    return parts.document("Simulation", found, headlines, [*sections, *parts.errors(names, runs)])


def _aim(target: Json) -> str:
    return f"for a p{target['percentile']:g} first token within {seconds(target['ttft_s'])}"


def _no_fleet(run: Json, target: Json) -> Headline:
    reason = f"of up to {target['most_replicas']} replicas will do {_aim(target)}"
    if run["errors"]:
        reason += f". {run['failed']:,} failed, most often with: {run['errors'][0]['error']}"
    return Headline("Recommended", "No fleet", reason)


def _recommendation(advice: Json, target: Json) -> list[Headline]:
    def fleet(replicas: int) -> str:
        return f"{replicas} {advice['gpu'] or 'replica'}{'s' * (replicas > 1)}"

    def amount(tier: str) -> str:
        gib = advice[f"{tier}_gib"]
        return f"{gib:,} GiB" if gib else f"{count(advice[f'{tier}_tokens'])} tokens"

    tiers = f"{amount('host')} of host memory" if advice["host_tokens"] else "no host memory"
    tiers += f" and {amount('disk')} of disk" if advice["disk_tokens"] else ""
    serving = f"serving {advice['model']} " if advice["model"] else ""
    in_turn = advice["round_robin_replicas"]
    reach = "" if in_turn else f"of up to {fleet(target['most_replicas'])} will do, "
    return [
        Headline(
            "Recommended",
            fleet(advice["replicas"]),
            f"each {serving}with {tiers} for KV, {_aim(target)}",
        ),
        Headline(
            "Under round robin",
            fleet(in_turn) if in_turn else "No fleet",
            f"{reach}with the same memory",
        ),
    ]


def _sizes(names: list[str], runs: list[Json], target: Json) -> Section:
    rows = [
        [name, str(run["fewest_replicas"]), *parts.figures(run["at_fewest"])]
        if run["at_fewest"]
        else [name, f"none up to {target['most_replicas']}", *_NO_FIGURES]
        for name, run in zip(names, runs, strict=True)
    ]
    text = ""
    if target["samples"] > 1:
        text = (
            f"A size must meet it under each of {target['samples']} seeds. The figures are the "
            "first seed's, under which fewer may do."
        )
    columns = ["Fleet", "Replicas", *parts.FIGURES]
    return Section(f"Fewest replicas {_aim(target)}", text, columns, rows)


def _split(whole: Json, split: Json, target: Json | None) -> list[Section]:
    def ratio(prefill: int) -> str:
        return (
            f"{prefill} prefill, {whole['replicas'] - prefill} decode" if prefill else "not split"
        )

    best = split["prefill_replicas"]
    fleet = f"a fleet of {whole['replicas']}"
    advice = f"Split {fleet}: {ratio(best)}." if best else f"Do not split {fleet}."
    cells = {
        run["prefill_replicas"]: [seconds(run["mean_total_s"]), *parts.figures(run)]
        for run in (whole, *split["runs"])
    }
    cells |= {each: ["misses the target", *_NO_FIGURES] for each in split["too_slow"]}
    rows = [[ratio(prefill), *cells[prefill]] for prefill in sorted(cells)]
    text = f"{advice} A split must end answers over 2% sooner on average to be advised."
    if target:
        text += (
            " It must also meet the target, if the fleet is large enough for that. Splits are run "
            "once, and are never recommended in place of a whole fleet."
        )
    section = Section(
        "Prefill apart from decode", text, ["Fleet", "Mean answer", *parts.FIGURES], rows
    )
    return [section] if rows[1:] else []


def _scenario_name(run: Json) -> str:
    tiers = [f"{count(run[f'{t}_tokens'])} {t}" for t in ("host", "disk") if run[f"{t}_tokens"]]
    return " + ".join([run["policy"], *tiers])

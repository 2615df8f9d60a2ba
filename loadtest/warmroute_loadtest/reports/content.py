"""What each command's report says. It is made from the command's JSON and nothing else."""

from warmroute_core.bodies import Json
from warmroute_loadtest.reports.document import Axis, Bars, Curves, Document, Headline, Section
from warmroute_loadtest.reports.units import count, duration, place, seconds, share

_HIT_RATE = Axis("Hit rate", "share")
_FIGURES = ("Hit rate", "Mean TTFT", "p50", "p90", "p99", "Per token", "Failed")
_CACHE_ROWS, _PLATEAU = 10, 0.995


def of_analysis(found: Json) -> Document:
    best, sizes, blocks = found["max_hit_rate"], found["by_cache_size"], found["by_block_size"]
    headlines = [
        Headline("Highest hit rate", share(best), f"with blocks of {found['block_size']} tokens"),
        Headline(
            "Prefill speed-up",
            f"{found['max_prefill_speed_up']:.1f}x at most",
            f"{found['modelled_prefill_speed_up']:.1f}x for a modelled 8B on an H100",
        ),
    ]
    if enough := found["enough_cache_tokens"]:
        headlines.append(
            Headline("Cache needed", f"{count(enough)} tokens", "for 95% of those hits")
        )
    end = next(at for at, each in enumerate(sizes, 1) if each["hit_rate"] >= _PLATEAU * best)
    shown = sizes[:end][-_CACHE_ROWS:]
    sections = [
        Section(
            "By cache size",
            "As one cache for the whole fleet, which evicts the least recently used.",
            ["Tokens", "Hit rate"],
            [[count(each["cache_tokens"]), share(each["hit_rate"])] for each in shown],
            [Curves(Axis("Cache size, in tokens", "tokens"), _HIT_RATE, [("", _points(sizes))])],
            text_columns=0,
        ),
        Section(
            "By block size",
            "Only whole blocks hit. A size of 1 is a radix tree's."
            if blocks[0]["block_size"] == 1
            else f"The trace tells nothing finer than its blocks of {blocks[0]['block_size']}.",
            ["Tokens", "Hit rate"],
            [[str(each["block_size"]), share(each["hit_rate"])] for each in blocks],
            [Curves(Axis("Block size, in tokens", "tokens"), _HIT_RATE, [("", _points(blocks))])],
            text_columns=0,
        ),
    ]
    if found["spoilers"]:
        lost = sum(each["tokens"] for each in found["spoilers"]) / found["prompt_tokens"]
        where = place(found["spoilers"][0]["field"], found["spoilers"][0]["offset"])
        headlines.insert(
            1, Headline("Lost to changing text", f"about {lost:.0%}", f"most at {where}")
        )
    if found["spoilers"] is not None:
        sections.insert(0 if found["spoilers"] else len(sections), _divergences(found))
    return _document("What caching can give", found, headlines, sections)


def _points(rows: list[Json]) -> list[tuple[float, float]]:
    return [(size, rate) for size, rate in map(dict.values, rows)]


def _divergences(found: Json) -> Section:
    title = "Where changing text spoils reuse"
    if not found["spoilers"]:
        return Section(title, "Nowhere: no text comes again behind a prefix that differs.")
    rows = [
        [
            place(each["field"], each["offset"]),
            f"{each['prompts']:,}",
            count(each["tokens"]),
            share(each["tokens"] / found["prompt_tokens"]),
        ]
        for each in found["spoilers"]
    ]
    advice = (
        "Prompts differ at each place, so the familiar text that follows cannot hit. Move what "
        "changes to the prompt's end, and analyse again: only a prompt's first such place shows. "
        "The counts are estimates, and are low for short prompts."
    )
    return Section(title, advice, ["Place", "Prompts", "Tokens lost", "Of all tokens"], rows)


def of_simulation(found: Json) -> Document:
    runs, hardware, target = found["runs"], found["hardware"], found["target"]
    names, first = [*map(_scenario_name, runs)], runs[0]
    size = first.get("fewest_replicas") or first["replicas"]
    headlines = _run_headlines(first.get("at_fewest") or first, f"{names[0]}, on a fleet of {size}")
    overview = _overview("Policies and tiers", "Fleet", names, runs)
    overview.text = (
        f"{first['replicas']} modelled replicas. Each has {count(hardware['pool_tokens'])} tokens "
        f"of KV, {count(1 / hardware['token_s'])} tokens a second of prefill, steps of "
        f"{seconds(hardware['step_s'])} and {hardware['scheduling_policy']} scheduling."
    )
    sections = [
        overview,
        *_split(first, found["split"]),
        _by_size(names[:1], runs[:1]),
        *_errors(names, runs),
    ]
    if target:
        aim = f"for a p{target['percentile']:g} first token within {seconds(target['ttft_s'])}"
        rows = [
            [name, str(run["fewest_replicas"]), *_figures(run["at_fewest"])]
            if run["at_fewest"]
            else [name, f"over {target['most_replicas']}", *["-"] * len(_FIGURES)]
            for name, run in zip(names, runs, strict=True)
        ]
        headlines.insert(0, Headline("Fewest replicas", rows[0][1], aim))
        sections.insert(
            0, Section(f"Fewest replicas {aim}", "", ["Fleet", "Replicas", *_FIGURES], rows)
        )
    return _document("Simulation", found, headlines, sections)


def _split(whole: Json, split: Json) -> list[Section]:
    def ratio(prefill: int) -> str:
        return (
            f"{prefill} prefill, {whole['replicas'] - prefill} decode" if prefill else "not split"
        )

    best = split["prefill_replicas"]
    advice = f"Split this fleet: {ratio(best)}." if best else "Do not split this fleet."
    rows = [
        [ratio(run["prefill_replicas"]), seconds(run["mean_total_s"]), *_figures(run)]
        for run in (whole, *split["runs"])
    ]
    text = f"{advice} A split must end answers over 2% sooner on average to be advised."
    section = Section("Prefill apart from decode", text, ["Fleet", "Mean answer", *_FIGURES], rows)
    return [section] if split["runs"] else []


def _scenario_name(run: Json) -> str:
    tiers = [f"{count(run[f'{t}_tokens'])} {t}" for t in ("host", "disk") if run[f"{t}_tokens"]]
    return " + ".join([run["policy"], *tiers])


def of_replay(found: Json) -> Document:
    runs = found["runs"]
    names = [each["url"] for each in runs]
    overview = _overview("Results", "Server", names, runs)
    at_once = found["concurrency"]
    overview.text = f"Turn by turn, {at_once} at once." if at_once else "At the trace's pace."
    overview.text += f" {found['rounds']} rounds, each from cold." if found["rounds"] > 1 else ""
    overview.text += f" Lengths are divided by {found['shrink']:g}." if found["shrink"] != 1 else ""
    headlines = _run_headlines(runs[0], names[0])
    if len(runs) == 2 and all(each["answered"] for each in runs):
        ratio = runs[1]["ttft_s"]["mean"] / runs[0]["ttft_s"]["mean"]
        headlines.append(Headline("Mean first token", f"{ratio:.2f}x", f"as long at {names[1]}"))
    sections = [overview, _by_size(names, runs), _throughput(names, runs), *_errors(names, runs)]
    total_s = sum(each["duration_s"] for each in runs)
    subtitle = f"{_name_and_size(found)}, replayed in {duration(total_s)}"
    return Document("Replay", subtitle, headlines, sections, found["notes"])


def _run_headlines(run: Json, detail: str) -> list[Headline]:
    mean, _, p90, _ = _spread(run["ttft_s"])
    headlines = [
        Headline("Hit rate", share(run["hit_rate"]), detail),
        Headline("First token", f"{mean} mean", f"{p90} at p90"),
    ]
    if run["failed"]:
        headlines.append(Headline("Failed", f"{run['failed']:,}", "left out of the other figures"))
    return headlines


def _spread(times: Json | None) -> list[str]:
    return [seconds(times[each] if times else None) for each in ("mean", "p50", "p90", "p99")]


def _figures(run: Json) -> list[str]:
    gap = _spread(run["time_per_output_token_s"])[0]
    return [share(run["hit_rate"]), *_spread(run["ttft_s"]), gap, f"{run['failed']:,}"]


def _overview(title: str, subject: str, names: list[str], runs: list[Json]) -> Section:
    rows, lines, rates = [], [], []
    for name, run in zip(names, runs, strict=True):
        rows.append([name, *_figures(run)])
        if times_s := run["ttft_quantiles_s"]:
            lines.append((name, [(s, at / (len(times_s) - 1)) for at, s in enumerate(times_s)]))
        if run["hit_rate"] is not None:
            rates.append((name, run["hit_rate"]))
    section = Section(title, "", [subject, *_FIGURES], rows)
    if lines:
        axes = Axis("Time to first token", "seconds"), Axis("Requests within that", "share")
        section.plots.append(Curves(*axes, lines))
    if len(rates) == len(runs) > 1:
        section.plots.append(Bars("Hit rate", rates))
    return section


def _by_size(names: list[str], runs: list[Json]) -> Section:
    rows = []
    for name, run in zip(names, runs, strict=True):
        for group in run["by_prompt_size"]:
            least, under = count(group["from_tokens"]), group["under_tokens"]
            size = f"{least} to {count(under)}" if under else f"{least} or more"
            figures = f"{group['requests']:,}", share(group["hit_rate"]), *_spread(group["ttft_s"])
            rows.append([name, size, *figures])
    columns = ["", "Prompt tokens", "Requests", "Hit rate", "Mean TTFT", "p50", "p90", "p99"]
    return Section("By prompt size", "" if rows else "Nothing was answered.", columns, rows, [], 2)


def _throughput(names: list[str], runs: list[Json]) -> Section:
    kinds = "requests", "prompt_tokens", "output_tokens"
    rows = [
        [name, *(count(run[f"{kind}_per_second"]) for kind in kinds)]
        for name, run in zip(names, runs, strict=True)
    ]
    columns = ["Server", "Requests", "Prompt tokens", "Output tokens"]
    return Section("Throughput", "A second, over the whole run.", columns, rows)


def _errors(names: list[str], runs: list[Json]) -> list[Section]:
    rows = [
        [name, each["error"], f"{each['requests']:,}"]
        for name, run in zip(names, runs, strict=True)
        for each in run["errors"]
    ]
    return [Section("Errors", "", ["", "Error", "Requests"], rows, [], 2)] if rows else []


def _name_and_size(found: Json) -> str:
    return f"{found['trace']}: {found['requests']:,} request{'s' * (found['requests'] > 1)}"


def _document(title: str, found: Json, headlines: list[Headline], parts: list[Section]) -> Document:
    if (recorded := found.get("recorded_hit_rate")) is not None:
        headlines.append(Headline("Recorded hit rate", share(recorded), "as the replicas reported"))
    subtitle = (
        f"{_name_and_size(found)} over {duration(found['duration_s'])}, "
        f"with {count(found['prompt_tokens'])} prompt tokens"
    )
    return Document(title, subtitle, headlines, parts, found["notes"])

"""What the commands' reports have in common. Each is made from its command's JSON alone."""

import math

from warmroute_core.bodies import Json
from warmroute_loadtest.reports.document import Axis, Bars, Curves, Document, Headline, Section
from warmroute_loadtest.reports.units import count, duration, seconds, share

FIGURES = ("Hit rate", "Mean TTFT", "p50", "p90", "p99", "Per token", "Failed")


def document(
    title: str, found: Json, headlines: list[Headline], sections: list[Section]
) -> Document:
    if (recorded := found.get("recorded_hit_rate")) is not None:
        headlines.append(Headline("Recorded hit rate", share(recorded), "as the replicas reported"))
    subtitle = (
        f"{name_and_size(found)} over {duration(found['duration_s'])}, "
        f"with {count(found['prompt_tokens'])} prompt tokens"
    )
    return Document(title, subtitle, headlines, sections, found["notes"])


def name_and_size(found: Json) -> str:
    return f"{found['trace']}: {found['requests']:,} request{'s' * (found['requests'] > 1)}"


def run_headlines(run: Json, detail: str, percentile: float = 90) -> list[Headline]:
    """`percentile` is taken to the nearest half above."""
    headlines = [Headline("Hit rate", share(run["hit_rate"]), detail)]
    if times_s := run["ttft_quantiles_s"]:
        steps = len(times_s) - 1
        at = math.ceil(percentile * steps / 100)
        tail = f"{seconds(times_s[at])} at p{100 * at / steps:g}"
        headlines.append(Headline("First token", f"{seconds(run['ttft_s']['mean'])} mean", tail))
    if run["failed"]:
        headlines.append(Headline("Failed", f"{run['failed']:,}", "left out of the other figures"))
    return headlines


def figures(run: Json) -> list[str]:
    gap = _spread(run["time_per_output_token_s"])[0]
    return [share(run["hit_rate"]), *_spread(run["ttft_s"]), gap, f"{run['failed']:,}"]


def overview(title: str, subject: str, names: list[str], runs: list[Json]) -> Section:
    rows, lines, rates = [], [], []
    for name, run in zip(names, runs, strict=True):
        rows.append([name, *figures(run)])
        if times_s := run["ttft_quantiles_s"]:
            lines.append((name, [(s, at / (len(times_s) - 1)) for at, s in enumerate(times_s)]))
        if run["hit_rate"] is not None:
            rates.append((name, run["hit_rate"]))
    section = Section(title, "", [subject, *FIGURES], rows)
    if lines:
        axes = Axis("Time to first token", "seconds"), Axis("Requests within that", "share")
        section.plots.append(Curves(*axes, lines))
    if len(rates) == len(runs) > 1:
        section.plots.append(Bars("Hit rate", rates))
    return section


def by_size(names: list[str], runs: list[Json]) -> Section:
    rows = []
    for name, run in zip(names, runs, strict=True):
        for group in run["by_prompt_size"]:
            least, under = count(group["from_tokens"]), group["under_tokens"]
            size = f"{least} to {count(under)}" if under else f"{least} or more"
            cells = f"{group['requests']:,}", share(group["hit_rate"]), *_spread(group["ttft_s"])
            rows.append([name, size, *cells])
    columns = ["Of", "Prompt tokens", "Requests", "Hit rate", "Mean TTFT", "p50", "p90", "p99"]
    return Section("By prompt size", "" if rows else "Nothing was answered.", columns, rows, [], 2)


def errors(names: list[str], runs: list[Json]) -> list[Section]:
    rows = [
        [name, each["error"], f"{each['requests']:,}"]
        for name, run in zip(names, runs, strict=True)
        for each in run["errors"]
    ]
    return [Section("Errors", "", ["Of", "Error", "Requests"], rows, [], 2)] if rows else []


def _spread(times: Json | None) -> list[str]:
    return [seconds(times[each] if times else None) for each in ("mean", "p50", "p90", "p99")]

"""`warmroute analyze`, `simulate` and `replay`."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import uvloop

from warmroute_cli import options, process, reports
from warmroute_cli.admin import AdminClient
from warmroute_cli.params import COUNT, CREDENTIAL, POSITIVE, URL, Number, Options
from warmroute_core.errors import StartupError
from warmroute_gateway.routing.policies import POLICIES
from warmroute_loadtest import analysis
from warmroute_loadtest.replay import driver
from warmroute_loadtest.reports.analysis import of_analysis
from warmroute_loadtest.reports.document import Document
from warmroute_loadtest.reports.page import as_html
from warmroute_loadtest.reports.replay import of_replay
from warmroute_loadtest.reports.simulation import of_simulation
from warmroute_loadtest.reports.terminal import as_text
from warmroute_loadtest.simulation import study
from warmroute_loadtest.simulation.hardware import PRESETS, Hardware, from_stats
from warmroute_loadtest.traces.load import TraceConfig, load_samples, load_trace
from warmroute_loadtest.traces.times import TIME_UNITS
from warmroute_loadtest.traces.trace import TraceError
from warmroute_loadtest.traces.workloads import DEFAULT_REQUESTS, WORKLOADS

# A prefix of their own, or variables that were set for a server would change a plan unnoticed.
option = Options(TraceConfig, study.StudyConfig, driver.ReplayConfig, prefix="WARMROUTE_PLAN_")

_FACTOR: dict[str, Any] = {"type": Number(1e-6, 1e6), "metavar": "X"}
_SECONDS: dict[str, Any] = {"type": Number(0, 1e6, min_open=True), "metavar": "SECONDS"}
_ANY_SECONDS = _SECONDS | {"type": Number(0, 1e6)}
_TRACE_HELP = (
    "TRACE is a file or a folder: a gateway's recording, a hashed trace such as Mooncake's, OpenAI "
    "or Anthropic requests, a LiteLLM log, or a data set of aiperf's or guidellm's. "
    f"Or it is a workload: {', '.join(WORKLOADS)}."
)

_TRACE: list[click.Parameter] = [
    click.Argument(["trace"]),
    option(
        "--requests",
        f"Use only the first so many. A workload has {DEFAULT_REQUESTS:,}, times its --speed, "
        "and more when a fleet is sized.",
        type=POSITIVE,
    ),
    option("--speed", "Multiplies the rate of requests.", **_FACTOR),
    option("--seed", "Of a workload.", type=COUNT),
    option("--tokenizer", "A name or folder, for real requests. By default, their model's."),
    options.CHAT_TEMPLATE,
    option(
        "--trace-block-size",
        "Tokens for each of its hash_ids. By default, inferred.",
        type=POSITIVE,
    ),
    option(
        "--time-unit", "Of its timestamps. By default, inferred.", type=click.Choice(TIME_UNITS)
    ),
    option(
        "--report", "Write an HTML report too.", type=click.Path(dir_okay=False, path_type=Path)
    ),
    options.JSON,
]
_BLOCK_SIZE = option("--block-size", "Tokens in a KV block.", type=POSITIVE)
_HARDWARE = [
    option("--preset", "The replicas' speeds.", type=click.Choice(PRESETS), default="h100-8b"),
    option("--stats", "Take them, and the fleet, from this admin port instead.", type=URL),
    options.ADMIN_TOKEN,
    option("--model", "Which of that gateway's models."),
    option("--pool-tokens", "Each replica's KV pool.", type=POSITIVE),
    option("--step-tokens", "Tokens computed in one step.", type=POSITIVE),
    option("--step-s", "The shortest step.", **_SECONDS),
    option("--token-s", "To compute a token.", **_SECONDS),
    option("--depth-s", "More, for each token before it.", **_ANY_SECONDS),
    option("--context-s", "More for a step, for each token of its streams.", **_ANY_SECONDS),
    option("--host-token-s", "To copy a token from host memory.", **_SECONDS),
    option("--disk-token-s", "To copy a token from disk.", **_SECONDS),
    option("--peer-token-s", "To fetch a token from another replica.", **_SECONDS),
    option("--scheduling-policy", "Stock vLLM's is fcfs.", type=click.Choice(["cheapest", "fcfs"])),
]


@click.command(params=[*_TRACE, _BLOCK_SIZE], epilog=_TRACE_HELP)
def analyze(**values: Any) -> None:
    """Show how much caching can give a trace."""
    with _planning(values) as source:
        found = analysis.analyze(load_trace(source), values["block_size"])
        _show(found, of_analysis, values)


@click.command(
    params=[
        *_TRACE,
        option(
            "--replicas", "By default, as recommended, or else enough with no cache.", type=POSITIVE
        ),
        option(
            "--policy", "Repeatable. By default, all.", type=click.Choice(POLICIES), multiple=True
        ),
        option("--host-tokens", "Each replica's host tier.", type=COUNT),
        option("--disk-tokens", "Each replica's disk tier.", type=COUNT),
        option(
            "--pulls/--no-pulls", "Whether replicas fetch prefixes from each other, as ours do."
        ),
        option("--ttft-target", "Recommend the fewest replicas that meet it.", **_SECONDS),
        option("--percentile", "Of the requests, for that.", type=Number(1, 100), metavar="P"),
        _BLOCK_SIZE,
        *_HARDWARE,
    ],
    epilog=_TRACE_HELP,
)
def simulate(**values: Any) -> None:
    """Run a trace on modelled replicas, under each policy and tier."""
    with _planning(values) as source:
        samples = load_samples(source) if values["ttft_target"] else [load_trace(source)]
        hardware, fleet = _hardware(values)
        taken = {name: value for name, value in fleet.items() if values[name] is None}
        if taken.keys() - {"replicas"}:
            samples[0].notes.append(
                "The replicas' tiers are taken to be as large as what they hold now."
            )
        config = options.make_config(study.StudyConfig, values | taken)
        _show(study.simulate(samples, hardware, config), of_simulation, values)


@click.command(
    params=[
        *_TRACE,
        option("--url", "Give two to compare them.", type=URL, multiple=True, required=True),
        option("--model", "By default, the server's first."),
        option("--api-key", "For every request.", type=CREDENTIAL),
        option("--concurrency", "Ignore the times, and run so many chats at once.", type=POSITIVE),
        option("--shrink", "Divides the lengths of made-up prompts and answers.", **_FACTOR),
        option("--rounds", "Runs on each server. By default, one for each URL.", type=POSITIVE),
        option("--timeout", "For each request.", **_SECONDS),
    ],
    epilog=_TRACE_HELP,
)
def replay(**values: Any) -> None:
    """Send a trace to an OpenAI-compatible server. Fails if any request does."""
    if len(values["url"]) > 2:
        raise click.UsageError("Give --url once, or twice to compare.")
    with _planning(values) as source:
        trace = load_trace(source)
        gc.freeze()  # or a collection that walks the trace would be timed as the server's
        found = uvloop.run(driver.replay(trace, options.make_config(driver.ReplayConfig, values)))
    _show(found, of_replay, values)
    if not found["finished"] or any(each["failed"] for each in found["runs"]):
        sys.exit(1)


@contextlib.contextmanager
def _planning(values: dict[str, Any]) -> Iterator[TraceConfig]:
    """Checks --report first, and turns what cannot be read or reached into a message."""
    report = values["report"]
    if report and not report.parent.is_dir():
        raise click.UsageError(f"The folder of --report, {report.parent}, does not exist.")
    if report and report.resolve() == Path(values["trace"]).resolve():
        raise click.UsageError("--report would overwrite the trace.")
    process.prepare_libraries()
    try:
        yield options.make_config(TraceConfig, values)
    except (TraceError, StartupError) as error:
        raise click.ClickException(str(error)) from None


def _hardware(values: dict[str, Any]) -> tuple[Hardware, dict[str, int]]:
    hardware, fleet = PRESETS[values["preset"]].hardware, dict[str, int]()
    if values["stats"]:
        stats = AdminClient(values["stats"], values["admin_token"], "--stats").ask("GET", "/stats")
        hardware, fleet = from_stats(stats, values["model"])
    names = [field.name for field in dataclasses.fields(Hardware)]
    hardware = dataclasses.replace(
        hardware, **{n: values[n] for n in names if values[n] is not None}
    )
    if not hardware.pool_tokens:
        raise StartupError("The replicas do not say how large their pools are. Give --pool-tokens.")
    return hardware, fleet


def _show(
    found: dict[str, Any], describe: Callable[[dict[str, Any]], Document], values: dict[str, Any]
) -> None:
    document = describe(found)
    if values["json"]:
        reports.show_json(found)
    else:
        click.echo(as_text(document))
    if report := values["report"]:
        try:
            report.write_text(as_html(document), encoding="utf-8", errors="replace")
        except OSError as error:
            raise click.ClickException(f"Cannot write {report}: {error.strerror}.") from None

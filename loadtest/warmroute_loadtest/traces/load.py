"""Opens a trace of any kind."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from warmroute_loadtest.progress import progress
from warmroute_loadtest.traces.bodies import read_bodies
from warmroute_loadtest.traces.hashed import read_hashed
from warmroute_loadtest.traces.lines import read_lines
from warmroute_loadtest.traces.texts import PromptTokenizer
from warmroute_loadtest.traces.trace import Trace, TraceError
from warmroute_loadtest.traces.workloads import DEFAULT_REQUESTS, WORKLOADS, make_workload

_MOST_LENGTHENING = 20
_LIKELY_GAP_S = 0.002


@dataclass(frozen=True, slots=True)
class TraceConfig:
    """Each field is the option of the same name, and its default is the option's."""

    trace: str
    requests: int | None = None
    speed: float = 1.0
    seed: int = 0
    tokenizer: str | None = None
    chat_template: str | None = None


def load_trace(config: TraceConfig) -> Trace:
    """Raises `TraceError`, or `StartupError` for a tokenizer."""
    path, workload = Path(config.trace), config.trace.lower().replace("_", "-")
    if workload in WORKLOADS and not path.is_file():
        # So that it lasts as long: a short burst would need fewer replicas than steady traffic.
        requests = round(DEFAULT_REQUESTS * min(max(1, config.speed), _MOST_LENGTHENING))
        trace = make_workload(workload, config.requests or requests, config.seed)
    elif not path.exists():
        known = ", ".join(WORKLOADS)
        raise TraceError(f"{config.trace} is neither a file nor one of the workloads: {known}.")
    else:
        try:
            trace = _read_file(path, config)
        except TraceError as error:
            raise TraceError(f"{config.trace}, {str(error).removesuffix('.')}.") from None
    trace.requests = trace.requests[: config.requests]
    start_s = trace.requests[0].time_s
    if 0 < (span_s := trace.requests[-1].time_s - start_s) < _LIKELY_GAP_S * len(trace.requests):
        trace.notes.append(f"All the requests come within {span_s:.2g} s. Times are milliseconds.")
    for request in trace.requests:
        request.time_s = (request.time_s - start_s) / config.speed
    return trace


def _read_file(path: Path, config: TraceConfig) -> Trace:
    rest = read_lines(path)
    if not (first := next(rest, None)):
        raise TraceError("line 1: the file has no requests")
    lines = progress("Reading", "lines", itertools.chain([first], rest))
    if first.fields.keys() & {"hash_ids", "input_length"}:
        return read_hashed(path.name, lines)
    reader = PromptTokenizer(config.tokenizer, config.chat_template)
    return read_bodies(path.name, lines, reader, config.requests)

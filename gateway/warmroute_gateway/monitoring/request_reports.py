"""Works out why each request's tokens hit or missed, and reports that in a few small values."""

from collections import defaultdict
from collections.abc import Callable

import msgspec

from warmroute_core.bodies import parse_object
from warmroute_gateway.monitoring.changes import ChangeDetector
from warmroute_gateway.monitoring.outcomes import HITS, divide_prompt
from warmroute_gateway.monitoring.positions import FieldPosition, locate
from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.recent import STRIDE, PrefixHistory
from warmroute_gateway.state.channel import WireMessage


class RequestRecord(msgspec.Struct, array_like=True, gc=False):
    """What `/explain` keeps of a request."""

    model: str
    adapter: str | None
    tenant: str | None
    replica: str
    attempts: int
    held_s: float | None
    time_to_first_token_s: float | None
    predicted_cached_tokens: int
    reported_cached_tokens: int | None
    outcomes: dict[str, int]
    divergence: FieldPosition | None
    candidates: dict[str, int]
    """The tokens that each replica had cached when it was sent."""


class FailureReport(WireMessage):
    """Of an attempt."""

    model: str
    kind: str


class EndReport(WireMessage):
    model: str
    tenant: str
    status: int
    is_unreadable: bool
    held_s: float | None


class AnswerReport(WireMessage):
    id: str
    model: str
    ttft_s: float | None
    output_token_s: float | None
    record: RequestRecord | None = None
    """None if it had no prompt that could be read."""
    is_predictable: bool = False
    hit_tokens: int = 0
    """As the gateway counts tokens."""


Report = FailureReport | EndReport | AnswerReport


class RequestReporter(Listener):
    """A worker's reports go to its main process, where they are counted."""

    def __init__(self, report: Callable[[Report], None]) -> None:
        self._report = report
        self._changes: defaultdict[str, ChangeDetector] = defaultdict(ChangeDetector)

    def on_failed_attempt(self, attempt: Attempt, kind: str, reason: str) -> None:
        self._report(FailureReport(attempt.request.model.name, kind))

    def on_end(self, info: RequestInfo) -> None:
        request, tenant = info.request, info.tenant.name if info.tenant else ""
        model, is_unreadable = (
            (request.model.name, request.is_unreadable) if request else ("", False)
        )
        self._report(EndReport(model, tenant, info.status, is_unreadable, info.held_s()))

    def on_served(self, served: Served) -> None:
        request, leg, info = served.request, served.plan.leg, served.info
        report = AnswerReport(
            info.incoming.id, request.model.name, served.ttft_s, served.output_token_s
        )
        if request.routing.prompt.length:
            outcomes, scope = divide_prompt(served), leg.prompt.scope
            divergence = self._find_change(served, outcomes) if "new" in outcomes else None
            hits = sum([outcomes.get(each, 0) for each in HITS])
            report.hit_tokens = leg.prompt.length * hits // sum(outcomes.values())
            report.is_predictable = request.is_predictable
            report.record = RequestRecord(
                scope.model,
                scope.adapter,
                served.tenant,
                leg.endpoint.name,
                len(info.attempts),
                info.held_s(),
                served.ttft_s,
                leg.endpoint.in_engine_tokens(leg),
                served.usage.cached_tokens if served.usage else None,
                outcomes,
                divergence,
                {each.name: tokens for each, tokens in served.plan.candidates.items()},
            )
        self._report(report)

    def _find_change(self, served: Served, outcomes: dict[str, int]) -> FieldPosition | None:
        """Move to `prompt_changed` whatever of `new` has been seen behind another prefix."""
        request, prompt, total = served.request, served.plan.leg.prompt, sum(outcomes.values())
        seen_bytes = _seen_bytes(prompt, 1 - outcomes["new"] / total)
        if seen_bytes >= len(prompt.text):
            return None
        change = self._changes[request.model.name].examine(
            prompt, seen_bytes, request.model.capacity_tokens
        )
        if not change or _only_adds(request.routing.history, request.model.chain.block_size):
            return None
        tokens = min(outcomes["new"], total * change.moved_bytes // prompt.text_bytes)
        outcomes["prompt_changed"], outcomes["new"] = tokens, outcomes["new"] - tokens
        if not served.raw:
            return FieldPosition("body")
        body = parse_object(served.raw)
        return locate(body, prompt.text, change.diverges_at, is_exact=change.is_exact)


def _seen_bytes(prompt: Prompt, seen_share: float) -> int:
    """How much of its text is known to have come before, behind the same prefix."""
    seen_bytes = int(prompt.text_bytes * seen_share)
    return seen_bytes if prompt.by_text else min(seen_bytes, prompt.recalled_bytes)


def _only_adds(history: PrefixHistory, block_size: int) -> bool:
    """Whether it goes on from the end of an earlier prompt. If so, nothing has changed."""
    earlier = history.previous
    return earlier is not None and earlier.reach_tokens < history.seen_tokens + STRIDE * block_size

"""OpenTelemetry spans: one for a request, and under it one for each hold and each attempt.

They carry names and numbers only. An error's message could repeat a prompt, so it stays out.
"""

from dataclasses import dataclass

from opentelemetry.trace import Span, SpanKind

from warmroute_core.tracing import Attributes, Tracing
from warmroute_gateway.monitoring.outcomes import MISSES
from warmroute_gateway.monitoring.request_reports import RequestRecord
from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.pipeline.read import ParsedRequest


@dataclass(slots=True)
class _RequestSpans:
    request: Span
    attempts: list[Span]
    served: Served | None = None


class SpanWriter(Listener):
    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._open: dict[int, _RequestSpans] = {}

    def on_start(self, info: RequestInfo) -> None:
        incoming = info.incoming
        span = self._tracing.start_request(incoming.path, incoming.headers, incoming.arrived_at)
        self._open[id(info)] = _RequestSpans(span, [])

    def on_attempt(self, info: RequestInfo, attempt: Attempt) -> None:
        spans = self._open[id(info)]
        self._add_hold(spans, info, info.attempts[:-1], attempt.began_at)
        span = self._tracing.start("attempt", spans.request, attempt.began_at, SpanKind.CLIENT)
        spans.attempts.append(span)
        attempt.trace_headers = self._tracing.headers_for(span)

    def on_end(self, info: RequestInfo, served: Served | None) -> None:
        spans = self._open[id(info)]
        spans.served = served
        if not info.attempts:
            self._add_hold(spans, info, [], info.ended_at)
        for number, (span, attempt) in enumerate(zip(spans.attempts, info.attempts, strict=True)):
            if attempt.failure:
                error: str | None = attempt.failure[0]
            else:
                error = "refused" if attempt.was_refused else None
            self._tracing.end(span, attempt.ended_at, _of_attempt(attempt, number), error)

    def finish(self, info: RequestInfo, record: RequestRecord) -> None:
        """Call for each request, once the causes of its misses are known."""
        spans = self._open.pop(id(info))
        attributes = _of_record(record) | {"warmroute.request_id": info.incoming.id}
        if request := info.request:
            attributes |= _of_request(request)
        if info.attempts:
            attributes["gen_ai.provider.name"] = info.attempts[-1].replica.engine
        if served := spans.served:
            counted = served.usage.prompt_tokens if served.usage else 0
            attributes["gen_ai.usage.input_tokens"] = counted or sum(record.outcomes.values())
            attributes["gen_ai.usage.output_tokens"] = served.output_tokens
        self._tracing.end_request(
            spans.request, info.incoming.path, info.ended_at, record.status, attributes
        )

    def _add_hold(
        self, spans: _RequestSpans, info: RequestInfo, earlier: list[Attempt], ended_at: float
    ) -> None:
        if (began_at := earlier[-1].ended_at if earlier else info.routed_at) is not None:
            self._tracing.end(self._tracing.start("hold", spans.request, began_at), ended_at, {})


def _of_request(request: ParsedRequest) -> Attributes:
    routing, choice = request.routing, request.choice
    return {
        "gen_ai.request.model": choice.alias or choice.name,
        "gen_ai.response.model": choice.name,
        "gen_ai.request.stream": routing.streamed,
        "gen_ai.request.max_tokens": routing.max_tokens and min(routing.max_tokens, 2**53),
        "gen_ai.request.choice.count": routing.sequences if routing.sequences > 1 else None,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
        "warmroute.batch": routing.is_batch,
    }


def _of_record(record: RequestRecord) -> Attributes:
    misses = {cause: n for cause, n in record.outcomes.items() if cause in MISSES and n}
    return {
        "gen_ai.response.id": record.answer_id,
        "gen_ai.response.time_to_first_chunk": record.time_to_first_token_s,
        "gen_ai.usage.cache_read.input_tokens": record.reported_cached_tokens,
        "warmroute.tenant": record.tenant,
        "warmroute.replica": record.replica,
        "warmroute.predicted_cached_tokens": record.predicted_cached_tokens,
        "warmroute.miss.cause": max(misses, key=misses.__getitem__, default=None),
        **{f"warmroute.miss.{cause}_tokens": tokens for cause, tokens in misses.items()},
    }


def _of_attempt(attempt: Attempt, number: int) -> Attributes:
    usage, endpoint = attempt.usage, attempt.endpoint
    return {
        "gen_ai.provider.name": attempt.replica.engine,
        "gen_ai.request.model": attempt.request.choice.name,
        "http.request.resend_count": number or None,
        "warmroute.replica": endpoint.name,
        "warmroute.predicted_cached_tokens": endpoint.in_engine_tokens(attempt.plan.leg),
        "warmroute.reported_cached_tokens": usage.cached_tokens if usage else None,
    }

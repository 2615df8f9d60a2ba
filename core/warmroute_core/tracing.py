"""Makes spans and sends them over OTLP, from a thread. It needs the `otel` extra."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

log = logging.getLogger(__name__)

Attributes = dict[str, str | bool | int | float | None]
"""Those that are None are left out."""

_FLUSH_S = 3.0
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/responses"), "chat"),
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}


class Tracing:
    """Its instants are those of `time.monotonic`."""

    def __init__(self, endpoint: str | None, service: str) -> None:
        """With no `endpoint`, the OTEL_* variables name one."""
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": service}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_QuietExporter(_exporter(endpoint))))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()

    def start_request(self, path: str, headers: Mapping[str, str], began_at: float) -> Span:
        """It goes on with the caller's trace, if the headers name one."""
        parent, start = self._propagator.extract(headers), _unix_ns(began_at)
        return self._tracer.start_span(f"POST {path}", parent, SpanKind.SERVER, start_time=start)

    def end_request(
        self, span: Span, path: str, ended_at: float, status: int, attributes: Attributes
    ) -> None:
        operation, model = _OPERATIONS.get(path), attributes.get("gen_ai.request.model")
        if operation and model:
            span.update_name(f"{operation} {model}")
        own: Attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "warmroute"}
        own |= {"http.request.method": "POST", "http.route": path}
        own["http.response.status_code"] = status
        self.end(span, ended_at, own | attributes, str(status) if status >= 400 else None)

    def start(
        self, name: str, parent: Span, began_at: float, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        context = set_span_in_context(parent)
        return self._tracer.start_span(name, context, kind, start_time=_unix_ns(began_at))

    def end(
        self, span: Span, ended_at: float, attributes: Attributes, error: str | None = None
    ) -> None:
        span.set_attributes({name: each for name, each in attributes.items() if each is not None})
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end(_unix_ns(ended_at))

    def headers_for(self, span: Span) -> dict[str, str]:
        """For a request whose own spans are to come under this one."""
        headers: dict[str, str] = {}
        self._propagator.inject(headers, set_span_in_context(span))
        return headers

    def close(self) -> None:
        """Blocks while it sends what is left, and soon gives up on a dead collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_FLUSH_S)


class _QuietExporter(SpanExporter):
    """Logs the start and the end of an outage, where the library would log every try."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._is_failing = False
        for noisy in ("opentelemetry.exporter", "opentelemetry.sdk._shared_internal"):
            logging.getLogger(noisy).setLevel(logging.CRITICAL)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        if (is_failing := result is SpanExportResult.FAILURE) and not self._is_failing:
            log.warning(
                "The OTLP collector does not take spans, so they are dropped. Check its address, "
                "and whether it speaks HTTP (port 4318) or gRPC (grpc://HOST:4317)."
            )
        elif self._is_failing and not is_failing:
            log.info("The OTLP collector takes spans again")
        self._is_failing = is_failing
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _exporter(endpoint: str | None) -> SpanExporter:
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", general)
    if protocol == "grpc" or (endpoint or "").startswith("grpc://"):
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint and endpoint.replace("grpc://", "http://"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    if endpoint and urlsplit(endpoint).path in ("", "/"):
        endpoint = endpoint.removesuffix("/") + "/v1/traces"
    return http.OTLPSpanExporter(endpoint)


def _unix_ns(instant: float) -> int:
    return time.time_ns() - int(1e9 * (time.monotonic() - instant))

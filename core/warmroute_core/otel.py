"""Whether a server sends OpenTelemetry spans. If not, it imports nothing for them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from warmroute_core.errors import StartupError

if TYPE_CHECKING:
    from warmroute_core.tracing import Tracing

log = logging.getLogger(__name__)

_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_LACKS_EXTRA = "needs the `otel` extra. In warmroute's folder, run: pip install '.[otel]'"


@contextlib.asynccontextmanager
async def open_tracing(endpoint: str | None, service: str) -> "AsyncIterator[Tracing | None]":
    tracing = _new_tracing(endpoint, service) if _is_wanted(endpoint) else None
    try:
        yield tracing
    finally:
        if tracing:
            await asyncio.to_thread(tracing.close)


def _is_wanted(endpoint: str | None) -> bool:
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    is_off |= os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    return bool(endpoint or any(map(os.environ.get, _VARIABLES))) and not is_off


def _new_tracing(endpoint: str | None, service: str) -> "Tracing | None":
    try:
        from warmroute_core.tracing import Tracing

        return Tracing(endpoint, service)
    except ImportError:
        if endpoint:
            raise StartupError(f"--otlp-traces-endpoint {_LACKS_EXTRA}") from None
        # A cluster may set those variables in every pod, so they must not stop one.
        log.warning("No spans are sent, though an OTEL_* variable asks. That %s", _LACKS_EXTRA)
        return None

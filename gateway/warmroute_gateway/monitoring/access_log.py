"""Logs each failed attempt and each 5xx, and with `--enable-log-requests` every request."""

import logging

from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served

log = logging.getLogger(__name__)


class AccessLog(Listener):
    def __init__(self, *, logs_all: bool) -> None:
        self._logs_all = logs_all

    def on_failed_attempt(self, attempt: Attempt, kind: str, reason: str) -> None:
        log.warning("%s failed this request: %s", attempt.endpoint.name, reason)

    def on_end(self, info: RequestInfo, served: Served | None) -> None:
        if info.status < 500 and not self._logs_all:
            return
        fields = {
            "path": info.incoming.path,
            "status": info.status,
            "seconds": round(info.ended_at - info.incoming.arrived_at, 3),
            "tenant": info.tenant.name if info.tenant else None,
            "replica": info.attempts[-1].endpoint.name if info.attempts else None,
        }
        line = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        level = logging.WARNING if info.status >= 500 else logging.INFO
        log.log(level, line, extra={"fields": fields})

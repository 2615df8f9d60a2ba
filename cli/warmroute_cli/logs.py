"""A process's log, as plain lines or as JSON Lines. A request's lines carry its id."""

import json
import logging
from datetime import UTC, datetime

from warmroute_core.web import request_id


class _PlainFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        time, identifier = self.formatTime(record, "%H:%M:%S"), request_id.get()
        about = f"[{identifier}] " if identifier else ""
        return f"{time} {self._process} {record.levelname} {about}{record.message}"


class _JsonFormatter(_PlainFormatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "process": self._process,
            "level": record.levelname,
            "request_id": request_id.get() or None,
            "message": record.getMessage(),
            "exception": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


FORMATS = {"plain": _PlainFormatter, "json": _JsonFormatter}


def set_up(process: str, format: str) -> None:
    """Each line names its `process`, since several share one terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[format](process))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("cli", "core", "gateway", "replica"):
        logging.getLogger(f"warmroute_{package}").setLevel(logging.INFO)


def adopt_hub_log() -> None:
    """For a process that downloads models, or huggingface_hub says everything twice."""
    from huggingface_hub.utils import logging as hub_logging

    hub_logging.get_logger("huggingface_hub").handlers.clear()

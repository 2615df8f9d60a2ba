"""Control traffic: what the gateway itself asks of a replica, and how that can fail."""

import contextlib
import errno
from collections.abc import AsyncGenerator, Mapping
from typing import Protocol

import msgspec

from warmroute_core.errors import quote

RANK_HEADER = "x-data-parallel-rank"
PROBE_TIMEOUT_S = 4.0
ERRORS = (OSError, ValueError)
"""What a request, or the reading of its answer, can raise."""


class StatusError(ValueError):
    def __init__(self, request: str, status: int, body: bytes) -> None:
        hint = ". Check --upstream-key and --secret" if status in (401, 403) else ""
        super().__init__(f"{request} gave status {status}{hint}")
        self.status = status
        self.body = body


class Control(Protocol):
    """A client of one replica. `fleet/client.py` is the real one."""

    url: str

    async def ask(
        self,
        path: str,
        body: object = None,
        *,
        timeout_s: float = PROBE_TIMEOUT_S,
        with_secret: bool = False,
        rank: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """A GET, or a POST of `body`. Raises `StatusError` unless the answer is a 200."""

    def stream(self, path: str, silence_s: float) -> AsyncGenerator[bytes]:
        """A GET with the secret, whose answer need never end. Its first piece is empty."""


def is_refusal(error: Exception) -> bool:
    """Nothing listens there, so its process has ended or is about to."""
    return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED


def is_own_shortage(error: Exception) -> bool:
    """The gateway is out of files, which says nothing about a replica."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def is_silence(error: Exception) -> bool:
    """The process is frozen, or its machine has gone."""
    is_lost = isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return is_lost or isinstance(error, TimeoutError)


def reason_for(error: Exception) -> str:
    if not isinstance(error, StatusError):
        return str(error) or "it does not answer"
    detail = error.body.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        detail = msgspec.json.decode(error.body)["error"]["message"]
    return f"{error}: {quote(detail, 400)}"

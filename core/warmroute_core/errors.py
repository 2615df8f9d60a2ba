"""Errors that a user is meant to read."""

from collections.abc import Iterable, Mapping

import msgspec

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class StartupError(Exception):
    """A command cannot start. The message says why, and is shown with no traceback."""


class ApiError(Exception):
    """A failed request, shaped as OpenAI's errors are. As in vLLM, `code` is the HTTP status."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.headers = headers

    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": str(self),
            "type": _TYPES.get(self.status, kind),
            "param": self.param,
            "code": self.status,
        }
        return msgspec.json.encode({"error": error})

    def typed_body(self) -> bytes:
        """The same, as Anthropic's API and Responses wrap it."""
        return b'{"type":"error",' + self.body()[1:]

    def event(self) -> bytes:
        """The end of a stream that failed after its status was sent."""
        return b"data: %b\n\ndata: [DONE]\n\n" % self.body()

    def named_event(self) -> bytes:
        """The same, for the APIs whose events have names: Anthropic's, and Responses."""
        return b"event: error\ndata: %b\n\n" % self.typed_body()


def quote(value: object, limit: int = 100) -> str:
    """A user's value, short and escaped enough for a message or a log line."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, headers={"Retry-After": "1"})


def too_busy(message: str, retry_after_s: int) -> ApiError:
    return ApiError(message, status=429, headers={"Retry-After": str(retry_after_s)})


def unknown_model(name: object, served: Iterable[str]) -> ApiError:
    return ApiError(
        f"The model {quote(name)} does not exist. Served here: {', '.join(served)}.",
        "model",
        status=404,
    )

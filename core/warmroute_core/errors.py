"""Errors that a user is meant to read."""

from collections.abc import Iterable, Mapping

import msgspec

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {
    402: "billing_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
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
        return msgspec.json.encode({"error": self._described(_TYPES, "server_error")})

    def anthropic_body(self, request_id: str) -> bytes:
        error = self._described(_ANTHROPIC_TYPES, "api_error")
        return msgspec.json.encode({"type": "error", "error": error, "request_id": request_id})

    def event(self) -> bytes:
        """The end of a stream that failed after its status was sent."""
        return b"data: %b\n\ndata: [DONE]\n\n" % self.body()

    def named_event(self) -> bytes:
        """The same, for the Responses API. Some of its clients read it flat, and some nested."""
        error = self._described(_TYPES, "server_error")
        flat = error | {"type": "error", "code": error["type"], "sequence_number": 0}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(flat | {"error": error})

    def anthropic_event(self, request_id: str) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.anthropic_body(request_id)

    def _described(self, types: Mapping[int, str], server_type: str) -> dict[str, object]:
        kind = server_type if self.status >= 500 else "invalid_request_error"
        return {
            "message": str(self),
            "type": types.get(self.status, kind),
            "param": self.param,
            "code": self.status,
        }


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

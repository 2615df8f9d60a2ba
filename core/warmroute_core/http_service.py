"""What a port serves: one handler, under the conventions that `web.py` gives an application."""

import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from warmroute_core.errors import ApiError, quote
from warmroute_core.http1.messages import JSON_TYPE, HttpRequest, HttpResponse
from warmroute_core.overload.manager import Allowance, OverloadManager, current_allowance
from warmroute_core.web import Shutdown, as_api_error, error_parts, request_id, set_request_id


@dataclass(frozen=True, slots=True)
class HttpService:
    handler: Callable[[HttpRequest], Awaitable[HttpResponse | None]]
    """It gives None if it has streamed its answer."""
    overload: OverloadManager
    shutdown: Shutdown

    async def answer(self, request: HttpRequest) -> HttpResponse | None:
        """Each request needs a task of its own, for its id and its allowance."""
        set_request_id(request.headers.get("x-request-id"))
        current_allowance.set(allowance := Allowance(self.overload))
        try:
            if "expect" in request.headers:
                _meet_expectation(request)
            return await self.handler(request)
        except Exception as raised:
            error = as_api_error(raised, request)
            traceback.clear_frames(raised.__traceback__)  # they hold its body, perhaps in a cycle
            headers, body = error_parts(error, request.path, request_id.get())
            return HttpResponse(error.status, [JSON_TYPE, *headers.items()], body)
        finally:
            allowance.close()


def _meet_expectation(request: HttpRequest) -> None:
    if (expected := request.headers["expect"]) and request.is_http_1_1:
        if expected.lower() != "100-continue":
            message = f"`Expect` is {quote(expected)}. Send 100-continue, or leave it out."
            raise ApiError(message, status=417)
        if not request.transport.is_closing():
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

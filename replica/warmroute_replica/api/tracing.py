"""An OpenTelemetry span for each request that generates. It holds no text."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from aiohttp import web

from warmroute_core.errors import ApiError
from warmroute_core.web import request_id
from warmroute_replica.api.responder import Responder

if TYPE_CHECKING:
    from warmroute_core.tracing import Attributes, Tracing

_NoteResponder = Callable[[Responder], None]
Trace = Callable[[web.Request], contextlib.AbstractContextManager[_NoteResponder]]
"""Call what it gives with the request's responder, once there is one."""


@contextlib.contextmanager
def traced(tracing: "Tracing | None", request: web.Request) -> Iterator[_NoteResponder]:
    if not tracing:
        yield lambda _: None
        return
    began_at, responders, status = time.monotonic(), list[Responder](), 499
    span = tracing.start_request(request.path, request.headers, began_at)
    try:
        yield responders.append
        status = 200
    except Exception as error:
        if not isinstance(error, ConnectionError):
            status = error.status if isinstance(error, ApiError) else 500
        raise
    finally:
        attributes = _of_answer(responders[0], began_at) if responders else {}
        attributes["warmroute.request_id"] = request_id.get()
        tracing.end_request(span, request.path, time.monotonic(), status, attributes)


def _of_answer(responder: Responder, began_at: float) -> "Attributes":
    prompts = [each.sequence for each in responder.choices if each.choice == 0]
    scope, first_at = responder.choices[0].request.scope, responder.first_output_at
    return {
        "gen_ai.request.model": scope.adapter or scope.model,
        "gen_ai.request.stream": responder.is_streamed,
        "gen_ai.response.time_to_first_chunk": first_at and first_at - began_at,
        "gen_ai.usage.input_tokens": sum(each.prompt_tokens for each in prompts),
        "gen_ai.usage.cache_read.input_tokens": sum(each.cached_tokens or 0 for each in prompts),
        "gen_ai.usage.output_tokens": responder.output_tokens,
    }

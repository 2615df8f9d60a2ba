"""The HTTP conventions that every warmroute server keeps: JSON bodies, errors and request ids."""

import logging
import os
import re
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from warmroute_core.errors import ApiError, quote

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_object_decoder = msgspec.json.Decoder(dict[str, Any])


def new_application() -> web.Application:
    return web.Application(middlewares=[_shape_errors], client_max_size=MAX_BODY_BYTES)


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        return _object_decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request body is not a valid JSON object: {error}") from None


def json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def metrics_response(registry: CollectorRegistry) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=generate_latest(registry), headers=headers)


def request_id(request: web.Request) -> str:
    """The client's `x-request-id` when it is safe to repeat in a header or a log, or a new one."""
    given = request.headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else os.urandom(16).hex()


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)
    except web.HTTPClientError as raised:
        allow = {"Allow": raised.headers["Allow"]} if "Allow" in raised.headers else None
        message = f"{raised.reason}: {request.method} {quote(request.path)}"
        error = ApiError(message, status=raised.status, headers=allow)
    except web.RequestPayloadError as raised:
        error = ApiError(f"The request body cannot be read: {raised}")
    except ConnectionError:
        error = ApiError("The client closed the connection.", status=499)
    except Exception:
        log.exception("%s %s failed", request.method, quote(request.path))
        error = ApiError("Internal error. The server's log has the cause.", status=500)
    return web.Response(
        status=error.status,
        body=error.body(),
        content_type="application/json",
        headers={"x-request-id": request_id(request), **(error.headers or {})},
    )

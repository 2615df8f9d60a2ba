"""The HTTP conventions that every warmroute server keeps: bodies, errors, request ids and trust."""

import asyncio
import base64
import contextvars
import hmac
import ipaddress
import logging
import random
import re
import socket
import traceback
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote
from warmroute_core.http1.messages import HttpRequest
from warmroute_core.overload.manager import Allowance, OverloadManager, current_allowance
from warmroute_core.uploads import read_body

log = logging.getLogger(__name__)

SECRET_HEADER = "x-warmroute-secret"
"""How a gateway gives the deployment's secret, since `Authorization` may hold the upstream key."""

request_id = contextvars.ContextVar("request_id", default="")
"""The client's `x-request-id` when it is safe to repeat in a header or a log, or a new one."""
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?")
_ids = random.Random()
"""Ids need not be secret, and this makes no system call."""
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="warmroute"'}


class Shutdown:
    """What a server must know to stop without failing a request."""

    def __init__(self) -> None:
        self.has_begun = False
        self.on_begin: list[Callable[[], None]] = []
        self.before_close: list[Callable[[], Awaitable[None]]] = []
        """It takes new connections until each of these has returned."""
        self.requests: set[object] = set()
        """Unfinished POSTs. No GET is worth waiting for, and one never ends."""

    def begin(self) -> None:
        self.has_begun = True
        for callback in self.on_begin:
            callback()

    def refuse_if_begun(self) -> None:
        if self.has_begun:
            raise ApiError("This server is shutting down.", status=503)


SHUTDOWN = web.AppKey("shutdown", Shutdown)
OVERLOAD = web.AppKey("overload", OverloadManager)


def new_application(overload: OverloadManager | None = None) -> web.Application:
    shutdown, overload = Shutdown(), overload or OverloadManager()

    @web.middleware
    async def conventions(request: web.Request, handler: Handler) -> web.StreamResponse:
        set_request_id(request.headers.get("x-request-id"))
        if request.method == "POST" and (task := asyncio.current_task()):
            shutdown.requests.add(task)
            task.add_done_callback(shutdown.requests.discard)
        current_allowance.set(allowance := Allowance(overload))
        try:
            response = await handler(request)
        except Exception as raised:
            response = error_response(as_api_error(raised, request), request.path)
            traceback.clear_frames(raised.__traceback__)  # they hold its body, perhaps in a cycle
        finally:
            allowance.close()
        if shutdown.has_begun:
            response.force_close()
        return response

    app = web.Application(middlewares=[conventions])
    app[SHUTDOWN], app[OVERLOAD] = shutdown, overload
    return app


def new_request_id() -> str:
    return f"{_ids.getrandbits(128):032x}"


def set_request_id(given: str | None) -> None:
    request_id.set(given if given and _REQUEST_ID.fullmatch(given) else new_request_id())


async def read_object(request: web.Request) -> Json:
    raw, allowance = await read_body(request), current_allowance.get()
    try:
        return await allowance.parse(raw)
    finally:
        allowance.release_parsed()


def refuse_if_stopping(request: web.Request) -> None:
    request.app[SHUTDOWN].refuse_if_begun()


def resets_external(request: web.Request) -> bool:
    """Whether a reset is to cover disk caches too, which other replicas may share."""
    value = request.query.get("reset_external", "false")
    if value.lower() not in ("true", "1", "false", "0"):
        raise ApiError(f"`reset_external` is {quote(value)}. Send true or false.", "reset_external")
    return value.lower() in ("true", "1")


def json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def metrics_response(registry: Collector) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=generate_latest(registry), headers=headers)


def error_response(error: ApiError, path: str = "") -> web.Response:
    headers, body = error_parts(error, path, request_id.get() or new_request_id())
    return web.Response(
        status=error.status, body=body, content_type="application/json", headers=headers
    )


def error_parts(error: ApiError, path: str, identifier: str) -> tuple[dict[str, str], bytes]:
    """The headers and the JSON body of its answer, in the shape of that path's API."""
    headers = {"x-request-id": identifier, **(error.headers or {})}
    if path.startswith("/v1/messages"):
        return headers | {"request-id": identifier}, error.anthropic_body(identifier)
    return headers, error.body()


def as_api_error(raised: Exception, request: web.Request | HttpRequest) -> ApiError:
    if isinstance(raised, ApiError):
        return raised
    if isinstance(raised, web.HTTPClientError):
        allow = {"Allow": raised.headers["Allow"]} if "Allow" in raised.headers else None
        message = f"{raised.reason}: {request.method} {quote(request.path)}"
        return ApiError(message, status=raised.status, headers=allow)
    if isinstance(raised, ConnectionError):
        return ApiError("The client closed the connection.", status=499)
    log.error("%s %s failed", request.method, quote(request.path), exc_info=raised)
    return ApiError("Internal error. The server's log has the cause.", status=500)


def bearer_token(request: web.BaseRequest | HttpRequest) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _password(request: web.BaseRequest) -> str:
    """What a browser asks its user for. It then sends that unasked, so it can only read."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if request.method != "GET" or scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return ""


def _names_this_machine(request: web.BaseRequest) -> bool:
    """A page whose name has been pointed at loopback, or a local proxy, gives another `Host`."""
    if not (match := _HOST.fullmatch(request.headers.get("Host", "localhost").lower())):
        return False
    name = match[1] or match[2]
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.removesuffix(".") in ("localhost", socket.gethostname().lower())
    return address.is_loopback or address.is_unspecified


def is_trusted(request: web.BaseRequest, token: str | None) -> bool:
    """Whether it has the token, or comes from this machine and not from a web page open there."""
    is_local = request.remote and ipaddress.ip_address(request.remote).is_loopback
    if is_local and "Origin" not in request.headers and _names_this_machine(request):
        return True
    given = request.headers.get(SECRET_HEADER) or bearer_token(request) or _password(request)
    return bool(token and hmac.compare_digest(given.encode(errors="replace"), token.encode()))


def guarded(handler: Handler, token: str | None, flag: str) -> Handler:
    """For routes that show prompts or change a server. `flag` is the option that sets `token`."""

    async def check_first(request: web.Request) -> web.StreamResponse:
        if not is_trusted(request, token):
            message = f"From another machine or host name, {request.path} needs {flag}"
            message += " as a bearer token."
            if "Authorization" in request.headers:
                message += " The one given is not it." if token else " None has been set."
            raise ApiError(message, status=401, headers=_CHALLENGE if token else None)
        return await handler(request)

    return check_first

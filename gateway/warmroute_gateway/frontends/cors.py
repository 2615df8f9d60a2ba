"""`--allowed-origins`: lets the pages of those origins call the client port."""

from collections.abc import Awaitable, Callable, Collection

from warmroute_core.errors import ApiError, quote
from warmroute_core.http1.messages import HeaderLines, HttpRequest, HttpResponse

Handler = Callable[[HttpRequest], Awaitable[HttpResponse | None]]

_EXPOSED = "*, x-request-id, retry-after, x-warmroute-replica, x-warmroute-model"
_ENGINES_OWN = ("access-control-allow-origin", "access-control-allow-credentials")
_PREFLIGHT = (
    ("access-control-allow-methods", "GET, POST, DELETE"),
    ("access-control-allow-private-network", "true"),
    ("access-control-max-age", "600"),
)


def with_cors(handler: Handler, origins: Collection[str]) -> Handler:
    async def handle(request: HttpRequest) -> HttpResponse | None:
        origin = request.headers.get("origin", "")
        is_allowed = bool(origin) and ("*" in origins or origin in origins)
        request.amend_headers = lambda headers: _amended(headers, origin if is_allowed else None)
        if request.method != "OPTIONS" or "access-control-request-method" not in request.headers:
            return await handler(request)
        if not is_allowed:
            raise ApiError(f"The origin {quote(origin)} is not in --allowed-origins.", status=403)
        asked = _as_header(request.headers.get("access-control-request-headers", ""))
        return HttpResponse(204, [*_PREFLIGHT, ("access-control-allow-headers", asked)])

    return handle


def _amended(headers: HeaderLines, origin: str | None) -> HeaderLines:
    """An engine's own headers go, since most allow every origin."""
    kept = [each for each in headers if each[0] not in _ENGINES_OWN]
    kept.append(("vary", "origin"))
    if origin:
        kept.append(("access-control-allow-origin", _as_header(origin)))
        kept.append(("access-control-expose-headers", _EXPOSED))
    return kept


def _as_header(text: str) -> str:
    return text if text.isascii() and text.isprintable() else ""

"""Which headers cross the gateway."""

from collections.abc import Iterable

from warmroute_core.uploads import ENCODINGS
from warmroute_core.web import SECRET_HEADER
from warmroute_gateway.engines.control import RANK_HEADER
from warmroute_gateway.engines.registry import DIALECTS

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "content-length",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "x-request-id",  # set anew in each direction
    }
)
_ABOUT_THE_BODY = {"accept-encoding", "expect", "host"}
_CREDENTIALS = {"api-key", "authorization", "cookie", "x-api-key", SECRET_HEADER}
_NOT_TO_REPLICA = _HOP_BY_HOP | _ABOUT_THE_BODY | _CREDENTIALS
_STEERING = tuple(start for each in DIALECTS.values() for start in each.steering_headers)


def lines_to_replica(
    headers: Iterable[tuple[str, str]], request_id: str, rank: int | None, *, is_tenant: bool
) -> str:
    kept = [
        (name, value)
        for name, value in _without(_NOT_TO_REPLICA, [(n.lower(), value) for n, value in headers])
        if not (name == "content-encoding" and value.lower() in ENCODINGS)
        and not (is_tenant and name.startswith(_STEERING))
    ]
    kept += [("accept-encoding", "identity"), ("x-request-id", request_id)]
    if rank is not None:
        kept = [*(each for each in kept if each[0] != RANK_HEADER), (RANK_HEADER, str(rank))]
    return "".join([f"{name}: {value}\r\n" for name, value in kept])


def to_client(headers: list[tuple[str, str]], private_address: str | None) -> list[tuple[str, str]]:
    """`headers` have their names in lower case."""
    kept = _without(_HOP_BY_HOP, headers)
    if private_address is None:
        return kept
    return [(n, v) for n, v in kept if private_address not in v and not n.startswith(_STEERING)]


def _without(dropped: frozenset[str], headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    for name, value in headers:
        if name == "connection":  # it can name further headers that are for this hop alone
            dropped = dropped.union(option.strip() for option in value.lower().split(","))
    return [header for header in headers if header[0] not in dropped]

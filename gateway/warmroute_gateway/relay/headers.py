"""Which headers cross the gateway."""

from collections.abc import Iterable

from warmroute_core.web import SECRET_HEADER
from warmroute_gateway.engines.control import RANK_HEADER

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
# The body has been read and decompressed by the time it goes on.
_ABOUT_THE_BODY = {"accept-encoding", "content-encoding", "expect", "host"}
_CREDENTIALS = {"api-key", "authorization", "cookie", "x-api-key", SECRET_HEADER}
_NOT_TO_REPLICA = _HOP_BY_HOP | _ABOUT_THE_BODY | _CREDENTIALS


def lines_to_replica(headers: Iterable[tuple[str, str]], request_id: str, rank: int | None) -> str:
    kept = _without(_NOT_TO_REPLICA, [(name.lower(), value) for name, value in headers])
    kept += [("accept-encoding", "identity"), ("x-request-id", request_id)]
    if rank is not None:
        kept = [*(each for each in kept if each[0] != RANK_HEADER), (RANK_HEADER, str(rank))]
    return "".join([f"{name}: {value}\r\n" for name, value in kept])


def to_client(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """`headers` have their names in lower case."""
    return _without(_HOP_BY_HOP, headers)


def _without(dropped: frozenset[str], headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    for name, value in headers:
        if name == "connection":  # it can name further headers that are for this hop alone
            dropped = dropped.union(option.strip() for option in value.lower().split(","))
    return [header for header in headers if header[0] not in dropped]

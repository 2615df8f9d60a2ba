"""Which headers cross the gateway."""

from warmroute_core.http1.messages import HeaderLines
from warmroute_core.peers import PEER_HEADERS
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
_CREDENTIALS = {"api-key", "authorization", "cookie", "x-api-key", SECRET_HEADER, *PEER_HEADERS}
_NOT_TO_REPLICA = _HOP_BY_HOP | _ABOUT_THE_BODY | _CREDENTIALS
_STEERING = tuple(start for each in DIALECTS.values() for start in each.steering_headers)


def lines_to_replica(
    headers: HeaderLines, request_id: str, rank: int | None, *, is_tenant: bool
) -> str:
    dropped = _with_this_hops(_NOT_TO_REPLICA, headers)
    own = f"accept-encoding: identity\r\nx-request-id: {request_id}\r\n"
    if rank is not None:
        dropped, own = dropped | {RANK_HEADER}, f"{own}{RANK_HEADER}: {rank}\r\n"
    kept = [
        f"{name}: {value}\r\n"
        for name, value in headers
        if name not in dropped
        and not (name == "content-encoding" and value.lower() in ENCODINGS)
        and not (is_tenant and name.startswith(_STEERING))
    ]
    return "".join(kept) + own


def to_client(
    headers: HeaderLines, own: dict[str, str], private_address: str | None
) -> HeaderLines:
    """`own` are the gateway's, which replace any of the same names."""
    dropped = _with_this_hops(_HOP_BY_HOP, headers)
    kept = [each for each in headers if each[0] not in dropped and each[0] not in own]
    if private_address is not None:
        kept = [(n, v) for n, v in kept if private_address not in v and not n.startswith(_STEERING)]
    kept += own.items()
    return kept


def _with_this_hops(dropped: frozenset[str], headers: HeaderLines) -> frozenset[str]:
    """`Connection` can name further headers that are for this hop alone."""
    for name, value in headers:
        if name == "connection" and value != "keep-alive":
            dropped = dropped.union(option.strip() for option in value.lower().split(","))
    return dropped

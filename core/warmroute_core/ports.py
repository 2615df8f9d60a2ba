"""Claims on ports, for this process or for its children."""

import socket
import sys

from warmroute_core.errors import StartupError

_reserved: list[socket.socket] = []


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Claim a port before slow work starts. Connections are refused until it is listened on."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        claimed = socket.socket(family, kind)
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
    except (OSError, UnicodeError) as error:
        message = f"Cannot listen on {host} port {port}: {error}. Change --host or {flag}."
        raise StartupError(message) from error
    return claimed


def reserve_ports(count: int, flag: str = "--port") -> list[int]:
    """Loopback ports that, on Linux, no one who asks for a free one gets while this process lives.

    A child takes seconds to start, or to restart. Linux lets it listen on a port that is still
    bound here; other systems do not, so there the ports are let go.
    """
    claims = [bind("127.0.0.1", 0, flag) for _ in range(count)]
    for claim in claims:  # for a child that sets this in place of SO_REUSEADDR
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    ports = [claim.getsockname()[1] for claim in claims]
    if sys.platform == "linux":
        _reserved.extend(claims)
    else:
        for claim in claims:
            claim.close()
    return ports

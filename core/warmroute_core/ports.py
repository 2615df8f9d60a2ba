"""Loopback ports for child processes to listen on."""

import socket
import sys

_reserved: list[socket.socket] = []


def reserve_ports(count: int) -> list[int]:
    """On Linux, no one who asks for a free port gets one of these while this process lives.

    A child takes seconds to start, or to restart. Linux lets it listen on a port that is still
    bound here; other systems do not, so there the ports are let go.
    """
    claims = [socket.socket() for _ in range(count)]
    for claim in claims:
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        claim.bind(("127.0.0.1", 0))
    ports = [claim.getsockname()[1] for claim in claims]
    if sys.platform == "linux":
        _reserved.extend(claims)
    else:
        for claim in claims:
            claim.close()
    return ports

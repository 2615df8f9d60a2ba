"""Where other gateways can reach this one."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit


def own_url(host: str, port: int, store_url: str) -> str:
    """Of a port that is bound to `host`. Blocks, and may use DNS."""
    if ipaddress.ip_address(host).is_unspecified:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # A store that is down may have no address, and then this machine's name has to do.
        names = urlsplit(store_url).hostname or "", socket.gethostname()
        found = filter(None, (_address_towards(name, family) for name in names))
        host = next(found, "::1" if ":" in host else "127.0.0.1")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _address_towards(name: str, family: socket.AddressFamily) -> str | None:
    """Of this machine. Connecting a datagram socket chooses one, and sends nothing."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((name, 6379))
        address: str = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None

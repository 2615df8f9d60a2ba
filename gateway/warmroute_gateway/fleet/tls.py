"""Whom the gateway trusts to vouch for a replica at an https:// URL."""

import functools
import ssl


@functools.cache
def upstream_tls(ca_certs: str | None) -> ssl.SSLContext:
    """The system's authorities, and any in that file. Raises `OSError`."""
    context = ssl.create_default_context()
    if ca_certs:
        context.load_verify_locations(ca_certs)
    return context

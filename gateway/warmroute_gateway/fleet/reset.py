"""Empties the replicas' caches."""

import asyncio
import contextlib

from warmroute_gateway.engines.control import ERRORS, PROBE_TIMEOUT_S
from warmroute_gateway.fleet.replica import Replica

_EVENT_WAIT_S = 1.0


async def reset_cache(replica: Replica, *, external: bool) -> str | None:
    """Gives the reason if it failed. If not, the replica's rolling windows have been cleared.

    `external` covers the tiers that other replicas may share.
    """
    if not (replica.listing and replica.health.answers_probes):
        return "it does not answer"
    endpoints = list(replica.endpoints.values())
    for endpoint in endpoints:
        endpoint.was_reset.clear()
    try:
        await replica.dialect.reset_cache(replica.control, external=external)
    except ERRORS as error:
        return str(error) or "it does not answer"
    for endpoint in endpoints:
        if endpoint.index.is_subscribed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(endpoint.was_reset.wait(), _EVENT_WAIT_S)
        if not endpoint.was_reset.is_set():
            endpoint.index.clear()
            endpoint.note_reset()
    await asyncio.wait([replica.probe_soon()], timeout=4 * PROBE_TIMEOUT_S)
    return None

"""Empties the replicas' caches."""

import asyncio
import contextlib

from warmroute_gateway.fleet.control import ERRORS, PROBE_TIMEOUT_S, StatusError
from warmroute_gateway.fleet.dialects import VLLM, WARMROUTE
from warmroute_gateway.fleet.replica import Replica

_EVENT_WAIT_S = 1.0
_ERASE_TIMEOUT_S = 120.0


async def reset_cache(replica: Replica, *, external: bool) -> str | None:
    """Gives the reason if it failed. If not, the replica's rolling windows have been cleared.

    `external` covers the tiers that other replicas may share.
    """
    if not (replica.listing and replica.health.answers_probes):
        return "it does not answer"
    dialect, ranks = replica.listing.dialect, list(replica.ranks.values())
    if dialect.reset_route is None:
        return "its engine has no route for that"
    for rank in ranks:
        rank.was_reset.clear()
    query = "?reset_external=true" if external and dialect in (WARMROUTE, VLLM) else ""
    try:
        answer = await replica.control.ask(
            dialect.reset_route + query,
            {},
            timeout_s=_ERASE_TIMEOUT_S if query else PROBE_TIMEOUT_S,
            with_secret=dialect is WARMROUTE,
        )
    except ERRORS as error:
        if dialect is VLLM and isinstance(error, StatusError) and error.status == 404:
            return "vLLM has that route only with VLLM_SERVER_DEV_MODE=1"
        return str(error) or "it does not answer"
    if dialect is VLLM and b"false" in answer:
        return "vLLM refuses while requests hold blocks"
    for rank in ranks:
        if rank.endpoint.index.follows_events:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(rank.was_reset.wait(), _EVENT_WAIT_S)
        if not rank.was_reset.is_set():
            rank.endpoint.index.clear()
            rank.note_reset()
    await asyncio.wait([replica.probe_soon()], timeout=4 * PROBE_TIMEOUT_S)
    return None

"""Follows the event stream of one of our own replicas."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp

from warmroute_core.events import EVENTS_PATH, HEARTBEAT_S, AllBlocksCleared, EventDecoder
from warmroute_gateway.routing.target import Target

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=15 * HEARTBEAT_S)
"""Generous, because the snapshot waits for the step under way."""


async def follow_events(
    http: aiohttp.ClientSession,
    url: str,
    secret: str | None,
    target: Target,
    on_reset: Callable[[], None],
) -> None:
    """Keep the target's mirror equal to the replica's cache, until cancelled."""
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    warned = False
    while True:
        try:
            async with http.get(url + EVENTS_PATH, headers=headers, timeout=_TIMEOUT) as response:
                if response.status == 401:
                    raise ValueError("give the gateway and the replica the same --secret")
                response.raise_for_status()
                target.follows_events, warned = True, False
                decoder = EventDecoder()
                async for data in response.content.iter_any():
                    for event in decoder.feed(data):
                        target.apply(event)
                        if isinstance(event, AllBlocksCleared):
                            on_reset()
                    await asyncio.sleep(0)  # a large snapshot must not hold up requests
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # A stream that was working and broke is tried again before anything is said.
            if not (warned or target.follows_events):
                warned = True
                log.warning(
                    "No KV events from %s, so its cache is inferred from our own requests: %s",
                    target.name,
                    str(error) or type(error).__name__,
                )
        finally:
            target.follows_events = False
            target.mirror.clear()
        await asyncio.sleep(_RETRY_S)

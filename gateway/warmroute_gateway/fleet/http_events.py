"""Follows the event stream of one of our own replicas."""

import asyncio
import contextlib
import logging

from warmroute_core.events import EVENTS_PATH, HEARTBEAT_S, EventDecoder
from warmroute_gateway.engines.control import ERRORS
from warmroute_gateway.fleet.replica import Replica

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_SILENCE_S = 15 * HEARTBEAT_S
"""Generous, because the snapshot waits for the step under way."""


async def follow(replica: Replica) -> None:
    """Keep the announced blocks equal to the replica's cache, until cancelled."""
    [endpoint], control = replica.endpoints.values(), replica.control
    index, warned = endpoint.index, False
    endpoint.publishes_events = True
    while True:
        try:
            decoder = EventDecoder()
            async with contextlib.aclosing(control.stream(EVENTS_PATH, _SILENCE_S)) as stream:
                await anext(stream)
                index.is_subscribed, index.saw_every_event, warned = True, True, False
                async for data in stream:
                    endpoint.apply_all(decoder.feed(data))
                    if data.endswith(b"\n"):
                        endpoint.caught_up.set()
                    await asyncio.sleep(0)  # a large snapshot must not hold up requests
        except ERRORS as error:
            endpoint.are_events_due = True
            # A stream that was working and broke is tried again before anything is said.
            if not (warned or index.is_subscribed):
                warned = True
                log.warning(
                    "No KV events from %s, so its cache is inferred from our own requests: %s",
                    endpoint.name,
                    str(error) or type(error).__name__,
                )
        finally:
            endpoint.caught_up.set()
            index.is_subscribed = False
            index.announced.clear()
        await asyncio.sleep(_RETRY_S)

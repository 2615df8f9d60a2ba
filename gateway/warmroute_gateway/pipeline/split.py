"""Carries out a plan with two legs: the prompt on a prefill replica, and the answer on another."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.peers import NamedPeer
from warmroute_gateway.engines.dialect import Bootstrap
from warmroute_gateway.fleet.adapters import Adapters
from warmroute_gateway.pipeline.apis import RESPONSES
from warmroute_gateway.pipeline.attempt import (
    Attempt,
    PrefillError,
    Reply,
    Transport,
    UnreachableError,
    UpstreamError,
)

_DRAIN_S = 30.0
_draining: set[asyncio.Task[Reply | None]] = set()
"""Prefill legs whose decode legs have finished first."""


async def run_split(
    decode: Attempt, prefill: Attempt, transport: Transport, overrides: Json, adapters: Adapters
) -> Reply | None:
    """As `Attempt.run`. It settles `prefill`, and the caller `decode`."""
    is_alike = decode.adapter_version(adapters) == prefill.adapter_version(adapters)
    if decode.replica.kv.must_split:
        if not is_alike:
            raise PrefillError(f"{prefill.endpoint.name} has other weights for the adapter")
        return await _side_by_side(decode, prefill, transport, overrides, adapters)
    dialect = prefill.replica.dialect
    asked = overrides | _one_token(prefill) | dialect.prefill_fields
    reply = await _prefill(prefill, transport, asked, adapters) if is_alike else None
    decode.plan.end_prefill(was_prefilled=False)
    if reply and prefill.was_prefilled:
        hit = prefill.usage.cached_tokens if prefill.usage else None
        if decode.replica.kv.pulls:
            decode.peer, decode.is_split = NamedPeer(prefill.replica.url, hit or 0), True
        elif fields := dialect.decode_fields(reply.body):
            overrides, decode.true_hit, decode.is_split = overrides | fields, hit, True
    return await decode.run(transport.send, overrides, adapters)


def _one_token(prefill: Attempt) -> Json:
    whole: Json = {"stream": False, "stream_options": msgspec.UNSET}
    if prefill.api is RESPONSES:
        return whole | {"max_output_tokens": 1, "store": False}
    limits = ("max_tokens", "max_completion_tokens", "min_tokens")
    return whole | dict.fromkeys(limits[: 3 if prefill.api.has_choices else 1], 1)


async def _prefill(
    prefill: Attempt, transport: Transport, overrides: Json, adapters: Adapters
) -> Reply | None:
    """None if it gave no answer. Its load is released, however it ends."""
    replica = prefill.replica
    try:
        reply = await prefill.run(transport.send_aside, overrides, adapters)
        status = prefill.error_status or (reply.status if reply else 200)
        if status == 200:
            replica.note_success()
        elif status >= 500 or status == 429:
            prefill.failure = "error", f"status {status}"
            if status >= 500:
                replica.note_failure()
        return reply
    except UpstreamError as error:
        prefill.failure = "no_answer", str(error)
        if isinstance(error, UnreachableError):
            replica.mark_unreachable(str(error))
        replica.probe_soon()
        return None
    finally:
        prefill.ended_at = time.monotonic()
        prefill.plan.end_prefill(was_prefilled=prefill.was_prefilled)


async def _side_by_side(
    decode: Attempt, prefill: Attempt, transport: Transport, overrides: Json, adapters: Adapters
) -> Reply | None:
    """Each waits for the other, so if one fails, the other is hung up on."""
    overrides = overrides | prefill.replica.dialect.bootstrap_fields(_bootstrap_of(prefill))
    decode.is_split = True
    prefilling = asyncio.create_task(_prefill(prefill, transport, overrides, adapters))
    try:
        async with asyncio.timeout(None) as interruption:
            watch = _on_failure(prefill, decode, interruption)
            prefilling.add_done_callback(watch)
            try:
                reply = await decode.run(transport.send, overrides, adapters)
            finally:
                prefilling.remove_done_callback(watch)
    except TimeoutError:
        if not prefill.failure:  # it is the request that is bad
            decode.was_refused = True
            return prefilling.result()
        raise PrefillError(
            f"its prefill on {prefill.endpoint.name} failed: {prefill.failure[1]}"
        ) from None
    finally:
        if decode.is_whole:
            _let_finish(prefilling)
        else:
            prefilling.cancel()
    return reply


def _on_failure(
    prefill: Attempt, decode: Attempt, interruption: asyncio.Timeout
) -> Callable[[object], None]:
    def interrupt(_: object) -> None:
        if not prefill.was_prefilled and decode.first_token_at is None:
            with contextlib.suppress(RuntimeError):  # the decode leg has only just ended
                interruption.reschedule(0)

    return interrupt


def _let_finish(prefilling: asyncio.Task[Reply | None]) -> None:
    if not prefilling.done():
        _draining.add(prefilling)
        prefilling.add_done_callback(_draining.discard)
        asyncio.get_running_loop().call_later(_DRAIN_S, prefilling.cancel)


def _bootstrap_of(prefill: Attempt) -> Bootstrap:
    replica, endpoint = prefill.replica, prefill.endpoint
    ranks = sum(model is endpoint.model for model, _ in replica.endpoints)
    host = urlsplit(replica.url).hostname or ""
    return Bootstrap(host, replica.kv.bootstrap_port, endpoint.rank or 0, max(1, ranks))

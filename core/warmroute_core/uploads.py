"""Reads a request's body from its connection, within the server's budget for bodies."""

import asyncio
import functools
import time
from typing import cast

from aiohttp import compression_utils, web

from warmroute_core.bodies import MAX_BODY_BYTES
from warmroute_core.errors import ApiError
from warmroute_core.http1.messages import HttpRequest
from warmroute_core.overload.manager import Allowance, current_allowance

ENCODINGS = ("br", "deflate", "gzip", "zstd")
"""A body in one of these is inflated."""
MAX_PAUSE_S = 60.0
"""How long a body may stop arriving, and how far it may fall behind `_LEAST_BYTES_PER_S`."""
_LEAST_BYTES_PER_S = 1024
_BRISK_BYTES_PER_S, _BRISK_LAG_S = 2**17, 0.5
"""An upload that falls so far behind that pace is *slow*, and has room for twice what has come."""
_SIZE_STEPS = (2**16, 2**19, 2**22, MAX_BODY_BYTES)
"""A body of unknown size is given room for each in turn."""
_SLICE_BYTES = 2**16
"""An inflater copies what is left of its input at each call, and limits the members in it."""


async def read_body(request: web.Request | HttpRequest) -> bytes:
    """The server must not inflate it: aiohttp would do so on the loop, even after a refusal."""
    allowance = current_allowance.get()
    try:
        body = await _receive(request, allowance)
    except web.RequestPayloadError:
        raise _unreadable() from None
    allowance.admit()  # only now, so that no slow upload keeps another request out
    if (encoding := request.headers.get("content-encoding", "").lower()) in ENCODINGS:
        body = await _inflate(body, encoding, allowance)
    if len(body) != request.content_length:
        allowance.hold(len(body))
    return body


async def _receive(request: web.Request | HttpRequest, allowance: Allowance) -> bytes:
    content, declared = request.content, request.content_length
    if (room := _SIZE_STEPS[0] if declared is None else declared) > MAX_BODY_BYTES:
        raise _too_large()
    await allowance.reserve(room)
    if declared is not None and content.is_eof():
        return content.read_nowait()
    body, waited_s = bytearray(), 0.0  # it grows in place, where pieces would have to be joined
    is_slow = False

    def slow_room() -> int:
        return min(declared or MAX_BODY_BYTES, max(_SIZE_STEPS[0], 2 * len(body)))

    def give_back_room() -> None:
        nonlocal is_slow, room
        is_slow, room = True, min(room, slow_room())
        allowance.hold(room)

    while not content.at_eof():
        lead_s, timer = _BRISK_LAG_S + len(body) / _BRISK_BYTES_PER_S - waited_s, None
        if room > slow_room():
            timer = asyncio.get_running_loop().call_later(lead_s, give_back_room)
        patience_s = MAX_PAUSE_S + min(0.0, len(body) / _LEAST_BYTES_PER_S - waited_s)
        began_at = time.monotonic()
        try:
            async with asyncio.timeout(patience_s):
                body += await content.readany()
        except TimeoutError:
            fault = "came too slowly" if patience_s < MAX_PAUSE_S else "stopped"
            raise ApiError(f"The request body {fault} for {MAX_PAUSE_S:g} s.", status=408) from None
        finally:
            if timer:
                timer.cancel()
        waited_s += time.monotonic() - began_at
        if len(body) > MAX_BODY_BYTES:
            raise _too_large()
        if len(body) > room:
            room = slow_room() if is_slow else next(n for n in _SIZE_STEPS if n >= len(body))
            await allowance.reserve(room)
    return cast("bytes", body)


async def _inflate(packed: bytes, encoding: str, allowance: Allowance) -> bytes:
    for room in _SIZE_STEPS:
        if 2 * room < len(packed):
            continue
        allowance.hold(len(packed))
        await allowance.reserve(len(packed) + room)
        work = functools.partial(_inflate_up_to, packed, encoding, room)
        if (body := await allowance.in_thread(room // 16, work)) is not None:
            if _is_cut_off(body):
                message = f"The request body is cut off once inflated as {encoding}."
                raise ApiError(f"{message} Check its Content-Encoding and its Content-Length.")
            return body
    raise _too_large()


def _inflate_up_to(packed: bytes, encoding: str, room: int) -> bytes | None:
    """None if it takes more room. Some clients leave zlib's header out of `deflate`."""
    inflater: compression_utils.DecompressionBaseHandler
    if encoding == "br":
        inflater = compression_utils.BrotliDecompressor()
    elif encoding == "zstd":
        inflater = compression_utils.ZSTDDecompressor()
    else:
        is_bare = encoding == "deflate" and bool(packed) and packed[0] & 0xF != 8
        inflater = compression_utils.ZLibDecompressor(encoding, suppress_deflate_header=is_bare)
    body = bytearray()
    try:
        for start in range(0, len(packed), _SLICE_BYTES):
            piece = packed[start : start + _SLICE_BYTES]
            body += inflater.decompress_sync(piece, min(room + 1, 2**20))
            while len(body) <= room and inflater.data_available:
                body += inflater.decompress_sync(b"", 2**20)
            if len(body) > room:
                return None
    except Exception:  # each library has its own
        raise _unreadable() from None
    return cast("bytes", body)


def _is_cut_off(inflated: bytes) -> bool:
    """An inflater cannot tell: it just gives what it has. UTF-16 and UTF-32 have zeros."""
    return inflated.startswith(b"{") and inflated[-64:].rstrip(b"\0 \t\r\n")[-1:] not in b"}"


def _too_large() -> ApiError:
    return ApiError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)


def _unreadable() -> ApiError:
    return ApiError("The request body cannot be read. Check its Content-Encoding and its chunks.")

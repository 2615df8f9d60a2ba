"""Reads a request's JSON body, within limits that bound what one request can cost."""

import asyncio
import gc
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from warmroute_core.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
MAX_PAUSE_S = 60.0
MAX_DEPTH = 128
MAX_SEPARATORS = 4_000_000
"""Three bytes of JSON can become a hundred in memory, so a body's size alone is no bound."""

Json = dict[str, Any]

_object_decoder = msgspec.json.Decoder(Json)
_S = TypeVar("_S", bound=msgspec.Struct)


async def read_body(request: web.Request) -> bytes:
    """Piece by piece: `request.read()` would inflate a compressed body 64 MiB at a time."""
    pieces, size, content = [], 0, request.content
    try:
        while max(size, request.content_length or 0) <= MAX_BODY_BYTES:
            if content.is_eof():
                pieces.append(content.read_nowait())
            else:
                async with asyncio.timeout(MAX_PAUSE_S):
                    pieces.append(await content.readany())
            size += len(pieces[-1])
            if content.at_eof() and size <= MAX_BODY_BYTES:
                return b"".join(pieces)
    except TimeoutError:
        raise ApiError(f"The request body stopped for {MAX_PAUSE_S:g} s.", status=408) from None
    except web.RequestPayloadError:
        message = "The request body cannot be read. Check its Content-Encoding and its chunks."
        raise ApiError(message) from None
    raise ApiError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)


def parse_object(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_SEPARATORS and sum(map(raw.count, b",[{")) > MAX_SEPARATORS:
        message = f"The request body has over {MAX_SEPARATORS:,} commas and opening brackets."
        raise ApiError(message, status=413)
    try:
        body = _object_decoder.decode(raw)
    except ValueError as error:
        raise ApiError(f"The request body is not a valid JSON object: {error}") from None
    except RecursionError:
        body = None
    if body is None or _is_too_deep(body):
        raise ApiError(f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return body


async def read_object(request: web.Request) -> dict[str, Any]:
    return parse_object(await read_body(request))


def read_fields(body: dict[str, Any], fields: type[_S]) -> _S:
    """Check types and ranges. Null means the same as leaving a field out."""
    given = {name: value for name, value in body.items() if value is not None}
    try:
        return msgspec.convert(given, fields, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        where = path.removeprefix("`key` in ").strip("`$.")
        if not where:
            raise ApiError(f"Invalid request: {problem}.") from None
        raise ApiError(f"Invalid `{where}`: {problem}.", where) from None


def _is_too_deep(body: object) -> bool:
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        level = gc.get_referents(*level)  # what its lists and dicts hold, at C speed
        if not level:
            return False
    return True

"""Parses a request's JSON body, within limits that bound what one request can cost."""

import gc
import json
from typing import Any, TypeVar

import msgspec

from warmroute_core.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 128
MAX_SEPARATORS = 4_000_000
"""Three bytes of JSON can become a hundred in memory, so a body's size alone is no bound."""

Json = dict[str, Any]

_object_decoder = msgspec.json.Decoder(Json)
_S = TypeVar("_S", bound=msgspec.Struct)


def parse_object(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_SEPARATORS and sum(map(raw.count, b",[{")) > MAX_SEPARATORS:
        message = f"The request body has over {MAX_SEPARATORS:,} commas and opening brackets."
        raise ApiError(message, status=413)
    try:
        body = _decode(raw)
    except ValueError as error:
        raise ApiError(f"The request body is not a valid JSON object: {error}") from error
    except RecursionError:
        body = None
    if body is None or _is_too_deep(body):
        raise ApiError(f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return body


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


def _decode(raw: bytes) -> Json:
    """vLLM and SGLang take whatever Python's own parser does, which is slower and more lenient.

    That includes UTF-16, NaN, and half of an emoji. The half becomes U+FFFD, so that it is text.
    """
    try:
        return _object_decoder.decode(raw)
    except ValueError:
        text = json.dumps(json.loads(raw, strict=False), ensure_ascii=False)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return msgspec.convert(json.loads(text), Json)


def _is_too_deep(body: object) -> bool:
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        level = gc.get_referents(*level)  # what its lists and dicts hold, at C speed
        if not level:
            return False
    return True

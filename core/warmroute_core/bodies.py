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
LIGHT_BYTES, LIGHT_VALUES = 8 * 2**20, 300_000
"""A body within both is parsed in some tens of milliseconds. Any other is *heavy*."""
CONTAINER_VALUES = 10
"""How many values a list or an object counts as."""
KEY_VALUES = 4
LONG_DIGITS, LONG_DIGITS_VALUES = 32, 20
"""So many digits in a row count as so many values. An integer costs the square of its length."""
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_UNCOUNTED_BYTES = 2**17
_LENIENT_BYTES, _LENIENT_VALUES = LIGHT_BYTES // 8, LIGHT_VALUES // 20
"""What is light for a body that only the lenient parser reads."""

Json = dict[str, Any]

_object_decoder = msgspec.json.Decoder(Json)
_S = TypeVar("_S", bound=msgspec.Struct)


class NotTextError(ApiError):
    """The body is not in an encoding that JSON can have."""


class _HeavyError(Exception):
    pass


def values_in(raw: bytes) -> int:
    """Roughly. It is guessed from the size where that alone makes a body light or heavy."""
    if not _UNCOUNTED_BYTES < len(raw) <= LIGHT_BYTES:
        return len(raw) // 2
    return _count_values(raw)


def parse_if_light(raw: bytes) -> Json | None:
    """For a body that is light as strict JSON. None if it is not that, and so heavy after all."""
    try:
        return parse_object(raw, must_be_light=True)
    except _HeavyError:
        return None


def parse_object(raw: bytes, *, must_be_light: bool = False) -> Json:
    if len(raw) > MAX_SEPARATORS and sum(map(raw.count, b",[{")) > MAX_SEPARATORS:
        message = f"The request body has over {MAX_SEPARATORS:,} commas and opening brackets."
        raise ApiError(message, status=413)
    try:
        body = _decode(raw, must_be_light=must_be_light)
    except ValueError as error:
        kind = NotTextError if isinstance(error, UnicodeDecodeError) else ApiError
        raise kind(f"The request body is not a valid JSON object: {error}") from None
    except RecursionError:
        body = None
    if body is None or _is_too_deep(body):
        raise ApiError(f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return body


def read_fields(body: dict[str, Any], fields: type[_S]) -> _S:
    """Check types and ranges. Null means the same as leaving a field out, and 2.0 as 2."""
    given = {name: value for name, value in body.items() if value is not None}
    try:
        return msgspec.convert(given, fields, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        where = path.removeprefix("`key` in ").strip("`$.")
        if not where:
            raise ApiError(f"Invalid request: {problem}.") from None
        value = given.get(where)
        if problem.startswith("Expected `int") and isinstance(value, float) and value.is_integer():
            return read_fields(given | {where: int(value)}, fields)
        raise ApiError(f"Invalid `{where}`: {problem}.", where) from None


def _count_values(raw: bytes) -> int:
    return (
        raw.count(b",")
        + KEY_VALUES * raw.count(b":")
        + CONTAINER_VALUES * (raw.count(b"[") + raw.count(b"{"))
        + LONG_DIGITS_VALUES * raw.translate(_DIGITS_AS_ZEROS).count(b"0" * LONG_DIGITS)
    )


def _decode(raw: bytes, *, must_be_light: bool) -> Json:
    """vLLM and SGLang take whatever Python's own parser does, which is slower and more lenient.

    That includes UTF-16, NaN, and half of an emoji. The half becomes U+FFFD, so that it is text.
    """
    try:
        return _object_decoder.decode(raw)
    except ValueError:
        if must_be_light and (len(raw) > _LENIENT_BYTES or _count_values(raw) > _LENIENT_VALUES):
            raise _HeavyError from None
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

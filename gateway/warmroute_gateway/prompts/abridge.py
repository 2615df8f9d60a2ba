"""Cuts a heavy body down to what routing can use. This runs in a subprocess.

What is cut is only not read: the request still goes on whole. A prompt keeps its start, so a
chat's turns still match each other.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import xxhash

from warmroute_core.bodies import (
    CONTAINER_VALUES,
    KEY_VALUES,
    LIGHT_BYTES,
    LIGHT_VALUES,
    LONG_DIGITS,
    LONG_DIGITS_VALUES,
    Json,
    parse_object,
)
from warmroute_gateway.prompts.edit import may_repeat_a_name
from warmroute_gateway.prompts.shapes import digest_media

_PROMPT_FIELDS = (
    "system",
    "instructions",
    "chat_template_kwargs",
    "tools",
    "documents",
    "messages",
    "input",
    "prompt",
)
_OTHER_FIELDS, _OTHER_CHARS, _OTHER_VALUES = 200, 2**14, 1000
_SHORT_CHARS, _SPARE_VALUES = 256, 200
"""Kept even when the room is used up, so that the last message keeps its shape."""
_LONG_BITS = LONG_DIGITS * 10 // 3


class Abridged(NamedTuple):
    body: Json
    unread_bytes: int
    """Of its prompt."""
    has_all_names: bool
    """Whether it has each of the whole body's fields, even if cut, and none came twice."""


@dataclass(slots=True)
class _Room:
    chars: int
    values: int
    has_cut: bool = False


def abridge(raw: bytes, checked: Collection[str]) -> Abridged:
    """`checked` has the names that must be kept, as fields or in one, however many others come."""
    whole, body = parse_object(raw), {}
    room, unread_bytes = _Room(LIGHT_BYTES, LIGHT_VALUES), 0
    for name in filter(whole.__contains__, _PROMPT_FIELDS):
        if name in ("messages", "input"):
            digest_media(whole[name])
        body[name] = _cut(whole[name], room)
        if room.has_cut:
            unread_bytes += max(0, _size(whole[name]) - _size(body[name]))
    for name, value in whole.items():
        is_wanted = name in checked or (len(body) < _OTHER_FIELDS and len(name) < _SHORT_CHARS)
        if is_wanted and name not in body:
            body[name] = _cut(value, _Room(_OTHER_CHARS, _OTHER_VALUES))
            for inner in value.keys() & checked if isinstance(value, dict) else ():
                body[name][inner] = _cut(value[inner], _Room(_OTHER_CHARS, _OTHER_VALUES))
    return Abridged(body, unread_bytes, len(body) == len(whole) and not may_repeat_a_name(raw))


def _cut(value: Any, room: _Room) -> Any:
    """It keeps its type, and stays empty or not."""
    room.values -= CONTAINER_VALUES if isinstance(value, list | dict) else 1
    if isinstance(value, str):
        kept = value[: max(room.chars, _SHORT_CHARS)]
        room.chars -= len(kept)
        if len(kept) == len(value):
            return value
        room.has_cut = True
        return kept + xxhash.xxh3_64_hexdigest(value.encode())  # two long salts must still differ
    if isinstance(value, list):
        items: list[Any] = []
        for item in value:
            if items and (room.chars <= 0 or room.values <= 0):
                room.has_cut = True
                break
            items.append(_cut(item, room))
        return items
    if isinstance(value, dict):
        fields: Json = {}
        for name, item in value.items():
            if fields and min(room.values, room.chars // _SHORT_CHARS) <= -_SPARE_VALUES:
                room.has_cut = True
                break
            room.values -= KEY_VALUES - 1  # its name counts as one
            fields[_cut(name, room)] = _cut(item, room)
        return fields
    if isinstance(value, int):
        room.values -= LONG_DIGITS_VALUES * (value.bit_length() // _LONG_BITS)
    return value


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))

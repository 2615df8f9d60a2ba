"""Names the part of a request that a position in its rendered text came from."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from warmroute_core.bodies import Json

_OPENING = re.compile(r'[^\s"\\][^\x00-\x1f"\\]{0,47}')
"""What a text starts with, in characters that neither a template nor JSON would change."""
_MAX_FIELDS = 256
_TOOL_HEAD_BYTES = 64


class FieldPosition(NamedTuple):
    field: str
    """As `messages[2]`, `tools` or `template`."""
    offset: int | None = None
    """In characters of that field's text."""


def locate(body: Json, text: bytes, position: int, *, is_exact: bool = True) -> FieldPosition:
    cursor, otherwise = 0, "template"
    for number, (field, content) in enumerate(_texts(body)):
        if number == _MAX_FIELDS:
            return FieldPosition(f"{field} or later")
        if not (opening := _OPENING.search(content)):
            continue
        found = text.find(opening[0].rstrip().encode(), cursor)
        if found < 0:  # the template has left it out
            continue
        if found > position:
            # A template's own text differs only in what it prints first, such as the date.
            otherwise = field if cursor or not is_exact else otherwise
            break
        rest = content[opening.start() :].encode()
        if position <= found + len(rest):
            before = rest[: position - found].decode(errors="ignore")
            return FieldPosition(field, opening.start() + len(before))
        cursor = found + len(rest.rstrip())
    is_in_tools = _is_among_tools(body.get("tools"), text, position)
    return FieldPosition("tools" if is_in_tools else otherwise)


def _texts(body: Json) -> Iterator[tuple[str, str]]:
    """In the order that a template prints them."""
    for name in ("system", "instructions", "prompt", "messages", "input"):
        value = body.get(name)
        if name in ("messages", "input") and isinstance(value, list):
            for index, message in enumerate(value):
                yield from _parts(f"{name}[{index}]", message)
        else:
            yield from _parts(name, value)


def _parts(field: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        yield from _parts(field, value.get("text") or value.get("content") or value.get("output"))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from _parts(f"{field} part {index}" if len(value) > 1 else field, part)


def _is_among_tools(tools: Any, text: bytes, position: int) -> bool:
    if not (isinstance(tools, list) and tools and isinstance(first := tools[0], dict)):
        return False
    function = first.get("function")
    name = (function if isinstance(function, dict) else first).get("name")
    if not isinstance(name, str):
        return False
    # A template may indent them, and so print them at up to twice their length.
    reach = 2 * len(msgspec.json.encode(tools))
    return name.encode() in text[max(0, position - reach) : position + _TOOL_HEAD_BYTES + len(name)]

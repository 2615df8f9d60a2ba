"""A conversation as a list of items, and a request with the stored ones written out in it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from warmroute_core.bodies import Json, parse_object
from warmroute_core.errors import ApiError


def input_items(body: Json) -> list[Any]:
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list | None):
        raise ApiError("`input` must be a string or a list of items.", "input")
    return given or []


def referenced_id(item: object) -> str | None:
    """None unless it is an `item_reference`, whose `type` may be left out."""
    if not (isinstance(item, dict) and "id" in item):
        return None
    is_bare = not item.get("type") and item.keys() <= {"id", "type"}
    return str(item["id"]) if is_bare or item.get("type") == "item_reference" else None


def written_out(raw: bytes, history: list[bytes] | None, referenced: Mapping[str, bytes]) -> bytes:
    """`history` has the items that its `previous_response_id` stands for, if they are known."""
    body = parse_object(raw)
    items: list[Any] = [*map(msgspec.Raw, history or ())]
    for item in input_items(body):
        stored = referenced.get(referenced_id(item) or "")
        items.append(msgspec.Raw(stored) if stored else item)
    if history is not None:
        del body["previous_response_id"]
    return msgspec.json.encode(body | {"input": items})

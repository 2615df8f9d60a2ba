"""What stays the same in a conversation from turn to turn, and differs from other conversations.

Any gateway can work it out from one request, with no memory of the earlier ones.
"""

import itertools

import msgspec
import xxhash

from warmroute_core.bodies import Json
from warmroute_gateway.prompts.shapes import part_identity

_PROMPT_BYTES = 4096
"""A plain prompt has no turns, so its start must do."""
_INSTRUCTING_ROLES = ("system", "developer")


def conversation_label(body: Json, session: str | None) -> bytes:
    """The client's own name for it, or else all that the user said before the first answer."""
    if session:
        return session.encode(errors="replace")
    turns = body.get("messages") or body.get("input")
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not (turns and isinstance(turns, list) and isinstance(turns[0], dict)):
        return msgspec.json.encode(turns or body.get("prompt"))[:_PROMPT_BYTES]
    messages = [each for each in turns if isinstance(each, dict)]
    from_first = itertools.dropwhile(lambda each: each.get("role") != "user", messages)
    spoken = (each for each in from_first if each.get("role") not in _INSTRUCTING_ROLES)
    opening = [*itertools.takewhile(lambda each: each.get("role") == "user", spoken)]
    parts = [_parts(each.get("content")) for each in opening or messages[:1]]
    return xxhash.xxh3_128_digest(msgspec.json.encode(parts))


def _parts(content: object) -> list[object]:
    """A client may send as parts, in a later turn, what it first sent as a string."""
    return [*map(part_identity, content)] if isinstance(content, list) else [content]

"""The routes that are forwarded, and what the gateway reads in a request to each."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from warmroute_core.scope import Scope
from warmroute_gateway.prompts.reader import PromptReader
from warmroute_gateway.prompts.shapes import Json
from warmroute_gateway.routing.prompt import Prompt

_raw_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


@dataclass(frozen=True, slots=True)
class Endpoint:
    read: Callable[[PromptReader, Json, Scope], Awaitable[Prompt]]
    has_optional_usage: bool = False
    """Whether a stream has its usage only when asked."""
    token_mark: bytes = b""
    """What marks a stream's first token, if events come before it."""


CHAT = Endpoint(PromptReader.read_chat, has_optional_usage=True)
RESPONSES = Endpoint(PromptReader.read_responses, token_mark=b'.delta"')

# Exact paths, never a prefix: an engine's adapter routes sit under /v1 too.
ENDPOINTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": Endpoint(PromptReader.read_completion, has_optional_usage=True),
    "/v1/messages": Endpoint(PromptReader.read_messages),
    "/v1/responses": RESPONSES,
    **dict.fromkeys(
        (
            "/tokenize",
            "/detokenize",
            "/v1/embeddings",
            "/v1/messages/count_tokens",
            "/v1/rerank",
            "/v1/score",
        ),
        Endpoint(PromptReader.read_nothing),
    ),
}


def count_in(body: Json, *names: str) -> int | None:
    """The first of these fields that holds a positive whole number."""
    values = (body.get(name) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def prompts_in(body: Json) -> int:
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return len(body["prompt"]) if is_batch else 1


def with_fields(raw: bytes, changes: dict[str, Any]) -> bytes:
    """The body with some fields set. Other values keep their bytes, and no duplicate key stays."""
    return msgspec.json.encode(_raw_decoder.decode(raw) | changes) if changes else raw

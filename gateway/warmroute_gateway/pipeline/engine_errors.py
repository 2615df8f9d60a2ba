"""Reads an engine's refusal, and gives it in other words where a client is better off so."""

import re

from warmroute_core.anthropic import prompt_too_long
from warmroute_core.errors import ApiError
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.pipeline.apis import MESSAGES
from warmroute_gateway.pipeline.attempt import Attempt, Reply

_BARE = re.compile(rb"not found|not allowed|not support|not implemented|^$", re.IGNORECASE)
_NAMES_A_RESPONSE = re.compile(rb"response\b", re.IGNORECASE)
_NAMES_A_THING = re.compile(rb"(?:response|model|item)\b", re.IGNORECASE)
_NO_ROUTE_STATUSES = (404, 405, 501)
_PROMPT_TOKENS = re.compile(
    rb"(\d+) (?:input tokens|tokens from the input|in the messages)"
    rb"|(?:[Ii]nput(?: length)?|request) \((\d+) tokens\)|\(length (\d+)\)"
)
_MESSAGE = re.compile(rb'"(?:message|detail|error)": ?"((?:[^"\\]|\\.)*)')
_READ_BYTES = 1024
_POOLING_ROUTES = ("embeddings", "rerank", "score")


def has_lost_name(attempt: Attempt, status: int, reply: Reply) -> bool:
    """Whether it no longer has the model or adapter that it last listed."""
    dialect = attempt.replica.dialect
    return status in dialect.unknown_name_statuses and bool(
        dialect.unknown_name_error.search(reply.body)
    )


def message_in(reply: Reply) -> str:
    """The start of its words, as they were written."""
    head = reply.body[:_READ_BYTES]
    found = _MESSAGE.search(head)
    return (found[1] if found else head).decode(errors="replace")


def lacks_route(reply: Reply) -> bool:
    is_bare = _BARE.search(reply.body) and not _NAMES_A_THING.search(reply.body)
    return reply.status in _NO_ROUTE_STATUSES and bool(is_bare)


def reword(attempt: Attempt, reply: Reply, path: str) -> ApiError | None:
    """None if the engine's own words will do."""
    if reply.status in _NO_ROUTE_STATUSES:
        return _no_such_route(reply, path)
    return _too_long(attempt, reply) if attempt.request.api is MESSAGES else None


def _no_such_route(reply: Reply, path: str) -> ApiError | None:
    engines = ", ".join(each.title for each in DIALECTS.values() if path in each.routes)
    if not (engines and _BARE.search(reply.body)) or _NAMES_A_RESPONSE.search(reply.body):
        return None
    hint = ", with a model made for that" if path.endswith(_POOLING_ROUTES) else ""
    message = f"No replica of this model serves {path}. These engines can{hint}: {engines}."
    return ApiError(message, status=reply.status)


def _too_long(attempt: Attempt, reply: Reply) -> ApiError | None:
    """Anthropic's clients shorten a chat when they read Anthropic's words, and only then."""
    pattern, routing = attempt.replica.dialect.too_long_error, attempt.request.routing
    if not (pattern and (limit := _number(pattern, reply.body))):
        return None
    prompt_tokens = _number(_PROMPT_TOKENS, reply.body) or routing.prompt.length
    return prompt_too_long(prompt_tokens, routing.max_tokens or 0, limit)


def _number(pattern: re.Pattern[bytes], text: bytes) -> int | None:
    match = pattern.search(text)
    return int(match[match.lastindex or 0][:12]) if match else None

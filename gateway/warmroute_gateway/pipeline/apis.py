"""The routes that are forwarded, and what the gateway reads in a request to each."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from warmroute_core.bodies import Json
from warmroute_core.chat import Rules
from warmroute_core.errors import ApiError
from warmroute_core.scope import Scope
from warmroute_gateway.prompts.reader import PromptReader
from warmroute_gateway.routing.endpoint import Capability
from warmroute_gateway.routing.prompt import Prompt

CHAT_PATH = "/v1/chat/completions"
MAX_TOKENS_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens")


@dataclass(frozen=True, slots=True)
class StreamMarkers:
    """How to tell where one API's stream stands, by searching its bytes."""

    answer: bytes | None = None
    """In every event. Nothing is expected of a stream without it."""
    end: re.Pattern[bytes] | None = None
    implicit_end: re.Pattern[bytes] | None = None
    """With these an answer is whole, even from a server that leaves out the end."""


@dataclass(frozen=True, slots=True)
class Api:
    """One kind of request: how to read its prompt, and how to follow its stream."""

    name: str
    read: Callable[[PromptReader, Json, Scope, Rules], Awaitable[Prompt]]
    markers: StreamMarkers
    has_choices: bool = False
    """Whether its stream is OpenAI's usual one, which has its usage only when asked."""
    salts: Capability = Capability.SALTS
    """What an engine needs to keep tenants apart on this route."""

    @property
    def is_chat(self) -> bool:
        """Whether its prompt goes through the chat template, by each engine's rules."""
        return self.read not in (PromptReader.read_completion, PromptReader.read_nothing)

    def error_event(self, error: ApiError, request_id: str) -> bytes:
        if self is MESSAGES:
            return error.anthropic_event(request_id)
        return error.event() if self.has_choices else error.named_event()


_CHOICES = StreamMarkers(
    answer=b'"choices"',
    end=re.compile(rb"^data: ?\[DONE\]", re.MULTILINE),
    implicit_end=re.compile(rb'"finish_reason": ?"|"(?:error|usage)": ?\{'),
)
CHAT = Api("chat", PromptReader.read_chat, _CHOICES, has_choices=True)
_MESSAGE_MARKERS = StreamMarkers(
    answer=b'"type"', end=re.compile(rb'"type": ?"(?:message_stop|error)"')
)
_RESPONSE_MARKERS = StreamMarkers(
    answer=b'"type"',
    end=re.compile(rb'"type": ?"(?:response\.(?:completed|incomplete|failed)|error)"'),
)
MESSAGES = Api(
    "messages", PromptReader.read_messages, _MESSAGE_MARKERS, salts=Capability.MESSAGE_SALTS
)
RESPONSES = Api("responses", PromptReader.read_responses, _RESPONSE_MARKERS)
BY_LOAD = Api("by load", PromptReader.read_nothing, StreamMarkers())

# Exact paths, never a prefix: an engine's adapter routes sit under /v1 too.
APIS = {
    CHAT_PATH: CHAT,
    "/v1/completions": Api("completions", PromptReader.read_completion, _CHOICES, has_choices=True),
    "/v1/messages": MESSAGES,
    "/v1/responses": RESPONSES,
}


def count_in(body: Json, *names: str) -> int | None:
    """The first of these fields that holds a positive whole number."""
    for name in names:
        if type(value := body.get(name)) is int and value > 0:
            return value
    return None


def max_tokens_in(body: Json) -> int | None:
    return count_in(body, *MAX_TOKENS_NAMES)


def batch_in(body: Json) -> list[Any]:
    """Its prompts, if it has a list of them."""
    prompt = body.get("prompt")
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else []

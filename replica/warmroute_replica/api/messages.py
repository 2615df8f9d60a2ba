"""Anthropic's Messages API: a request is read as a chat, with its cache breakpoints."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_core.anthropic import as_chat, prompt_too_long
from warmroute_core.bodies import Json, read_fields
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError, quote
from warmroute_core.web import request_id
from warmroute_replica.api.context_limit import ContextLengthError
from warmroute_replica.api.fields import ChatFields, GenerationFields, Stops
from warmroute_replica.api.known_fields import MESSAGES_FIELDS, SAME_AS_IN_CHAT
from warmroute_replica.api.processor import (
    CacheBreakpoint,
    DecodedRequest,
    InputProcessor,
)
from warmroute_replica.api.responder import Delta, Responder
from warmroute_replica.engine.engine import Engine
from warmroute_replica.engine.generation import Generation, TokenOutput
from warmroute_replica.output.tool_parser import ToolCallDelta

_TTLS_S = {"5m": 300, "1h": 3600}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_PLACEHOLDER = {"role": "user", "content": "\uffff"}
"""Templates want a user's message. Nothing else starts as this one does."""
_UNKNOWN_BLOCK = re.compile(
    r"Invalid `(?P<where>.*(?:content|system)\[\d+\]\.type)`: Invalid value (?P<type>.*)\."
)
_arguments_decoder = msgspec.json.Decoder(Json)


class _CacheControl(msgspec.Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class _Markable(msgspec.Struct, kw_only=True):
    cache_control: _CacheControl | None = None


class _Text(_Markable, tag="text"):
    text: str


class _Thinking(_Markable, tag="thinking"):
    thinking: str


class _RedactedThinking(_Markable, tag="redacted_thinking"):
    """Only Anthropic's own models can read it, so it is left out of the prompt."""


class _ToolUse(_Markable, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(_Markable, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] | None = None


class _MessageParam(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _CustomTool(_Markable):
    name: str
    input_schema: dict[str, Any] | None = None
    type: str | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            raise ValueError(f"this replica lacks Anthropic's own tool {quote(self.type)}")
        if self.input_schema is None:
            raise ValueError("it has no `input_schema`")


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and not self.name:
            raise ValueError("the type `tool` needs the tool's `name`")


class _OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct):
    format: _OutputFormat | None = None


class _MessagesBody(_Markable):
    messages: Annotated[list[_MessageParam], Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[_CustomTool] = []
    tool_choice: _ToolChoice | None = None
    stop_sequences: Stops = []
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] | None = None


def decode(body: Json, processor: InputProcessor) -> DecodedRequest:
    """Its `max_tokens` may exceed the room, as agents' does: the answer then ends sooner."""
    with _in_anthropics_words():
        processor.prompts.check_messages(body, _only_chat)
    fields, chat, breakpoints = _read(body, processor, needs_max_tokens=True)
    adapter = processor.models.resolve(fields.model)
    unlimited = msgspec.structs.replace(fields, max_tokens=None)
    with _in_anthropics_words():
        request = processor.for_chat(unlimited, chat, adapter, breakpoints)
    max_tokens = min(request.max_tokens, fields.max_tokens or request.max_tokens)
    return fields, [dataclasses.replace(request, max_tokens=max_tokens)]


def count_tokens(body: Json, processor: InputProcessor) -> Json:
    fields, chat, _ = _read(body, processor, needs_max_tokens=False)
    processor.models.resolve(fields.model)
    with _in_anthropics_words():
        tokens = processor.prompts.encode_to_count(
            processor.tokenizer.render(chat), False, "messages"
        )
    return {"input_tokens": len(tokens)}


@contextlib.contextmanager
def _in_anthropics_words() -> Iterator[None]:
    try:
        yield
    except ContextLengthError as error:
        raise prompt_too_long(error.prompt_tokens, 0, error.limit) from None


def _read_body(body: Json) -> _MessagesBody:
    try:
        return read_fields(body, _MessagesBody)
    except ApiError as error:
        if not (found := _UNKNOWN_BLOCK.fullmatch(str(error))):
            raise
        problem = f"this replica cannot read a block of type {found['type']}"
        remedy = "Send its content as a `text` block."
        raise ApiError(f"Invalid `{found['where']}`: {problem}. {remedy}", found["where"]) from None


def _only_chat(body: Json) -> Chat:
    _read_body(body)
    return read_fields(as_chat(body), Chat)


def _read(
    body: Json, processor: InputProcessor, *, needs_max_tokens: bool
) -> tuple[ChatFields, Chat, list[CacheBreakpoint]]:
    request = _read_body(body)
    processor.field_checker.check(body, MESSAGES_FIELDS)
    if needs_max_tokens and body.get("max_tokens") is None:
        raise ApiError("`max_tokens` is missing.", "max_tokens")
    chat = as_chat(body) | {name: body.get(name) for name in SAME_AS_IN_CHAT}
    chat["stop"] = request.stop_sequences
    if choice := request.tool_choice:
        chat["tool_choice"] = _CHOICES.get(choice.type, {"function": {"name": choice.name}})
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if format := request.output_config.format or request.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": format.schema}}
    # A later breakpoint covers all that an earlier one with its time to live does.
    last = {mark.ttl or "5m": place for mark, place in _marks(request) if mark}
    breakpoints = [CacheBreakpoint(_cut(body, place), _TTLS_S[ttl]) for ttl, place in last.items()]
    return read_fields(chat, ChatFields), read_fields(chat, Chat), breakpoints


class _Cut(NamedTuple):
    """How much of a request comes before a breakpoint. None is all."""

    tools: int | None = None
    system_blocks: int | None = None
    messages: int | None = None
    last_blocks: int | None = None


def _marks(request: _MessagesBody) -> Iterator[tuple[_CacheControl | None, _Cut]]:
    # The system prompt stays in, because many templates print it before the tools.
    for count, tool in enumerate(request.tools, 1):
        yield tool.cache_control, _Cut(tools=count, messages=0)
    for count, text in enumerate(_blocks(request.system), 1):
        yield text.cache_control, _Cut(system_blocks=count, messages=0)
    for messages, message in enumerate(request.messages, 1):
        for count, block in enumerate(_blocks(message.content), 1):
            inner = _blocks(block.content) if isinstance(block, _ToolResult) else []
            for each in (*inner, block):
                if each.cache_control:
                    yield each.cache_control, _Cut(messages=messages, last_blocks=count)
    yield request.cache_control, _Cut()


def _blocks(content: str | list[Any] | None) -> list[_Markable]:
    return content if isinstance(content, list) else []


def _cut(body: Json, place: _Cut) -> Chat:
    messages = body["messages"][: place.messages] or [_PLACEHOLDER]
    if place.last_blocks:
        messages[-1] = messages[-1] | {"content": messages[-1]["content"][: place.last_blocks]}
    cut = {
        "tools": (body.get("tools") or [])[: place.tools],
        "system": (body.get("system") or "")[: place.system_blocks],
        "messages": messages,
    }
    ending = {"add_generation_prompt": False, "continue_final_message": False}
    return read_fields(as_chat(body | cut) | ending, Chat)


class MessagesResponder(Responder):
    """Builds the whole message and its stream's events together, so that the two agree."""

    id_headers = ("x-request-id", "request-id")

    def __init__(self, engine: Engine, fields: GenerationFields, choices: list[Generation]) -> None:
        super().__init__(engine, fields, choices)
        self._blocks: list[Json] = []
        self._texts: list[str] = []
        """Of the text block that is open."""
        self._call: list[ToolCallDelta] = []
        self._message: Json = {
            "id": f"msg_{os.urandom(16).hex()}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _whole(self, answers: Iterator[Delta]) -> Iterator[bytes]:
        list(self._take(*answers))
        yield msgspec.json.encode(self._message | {"usage": self._usage()})

    def _events(self, delta: Delta) -> bytes:
        return b"".join(map(_event, self._take(delta))) or _event({"type": "ping"})

    def _last_events(self, error: ApiError | None) -> bytes:
        return error.anthropic_event(request_id.get()) if error else b""

    def _take(self, delta: Delta) -> Iterator[Json]:
        if self.output_tokens == 1:
            yield {"type": "message_start", "message": self._message | {"usage": self._usage()}}
        for piece in delta.pieces:
            yield from self._add_text(piece) if isinstance(piece, str) else self._add_call(piece)
        if (last := delta.outputs[-1]).finish_reason:
            yield from self._close_text()
            ending = {"stop_reason": self._stop_reason(last), "stop_sequence": last.stop_reason}
            self._message |= ending
            yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _add_text(self, text: str) -> Iterator[Json]:
        if text:
            if not self._texts:
                yield self._about_block("start", content_block={"type": "text", "text": ""})
            self._texts.append(text)
            yield self._about_block("delta", delta={"type": "text_delta", "text": text})

    def _close_text(self) -> Iterator[Json]:
        if self._texts:
            yield self._about_block("stop")
            self._blocks.append({"type": "text", "text": "".join(self._texts)})
            self._texts = []

    def _add_call(self, piece: ToolCallDelta) -> Iterator[Json]:
        """A call is sent once it is whole, since its `input` has to be an object."""
        self._call.append(piece)
        if not piece.is_last:
            return
        name, text = self._call[0].name, "".join(each.arguments for each in self._call)
        self._call = []
        try:
            arguments = _arguments_decoder.decode(text)
        except (ValueError, RecursionError):
            yield from self._add_text(f'{{"name": "{name}", "arguments": {text}')
            return
        yield from self._close_text()
        block = {"type": "tool_use", "id": self._call_id("toolu"), "name": name}
        yield self._about_block("start", content_block=block | {"input": {}})
        yield self._about_block("delta", delta={"type": "input_json_delta", "partial_json": text})
        yield self._about_block("stop")
        self._blocks.append(block | {"input": arguments})

    def _about_block(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}

    def _stop_reason(self, last: TokenOutput) -> str:
        if last.finish_reason == "length":
            is_as_asked = self.output_tokens == self._fields.max_tokens
            return "max_tokens" if is_as_asked else "model_context_window_exceeded"
        if last.stop_reason is not None:
            return "stop_sequence"
        has_call = any(block["type"] == "tool_use" for block in self._blocks)
        return "tool_use" if has_call else "end_turn"

    def _usage(self) -> Json:
        """What counts as written is what lies before a breakpoint, and a repeat would read."""
        sequence, size = self.choices[0].sequence, self._engine.cache.block_size
        read = sequence.cached_tokens or 0

        def written(least_ttl_s: float) -> int:
            ends = [lease.tokens for lease in sequence.table.leases if lease.ttl_s >= least_ttl_s]
            end = min(max(ends, default=0), sequence.prompt_tokens - 1)
            return max(0, end // size * size - read)

        return {
            "input_tokens": sequence.prompt_tokens - read - written(0),
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written(0),
            "cache_creation": {
                "ephemeral_5m_input_tokens": written(0) - written(_TTLS_S["1h"]),
                "ephemeral_1h_input_tokens": written(_TTLS_S["1h"]),
            },
            "output_tokens": self.output_tokens,
        }


def _event(body: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), msgspec.json.encode(body))

"""Reads a request to Anthropic's Messages API as a chat, with its cache breakpoints."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_core.anthropic import as_chat
from warmroute_core.bodies import Json, read_fields
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError, quote
from warmroute_replica.api import fields
from warmroute_replica.api.processor import CacheBreakpoint

TTLS_S = {"5m": 300, "1h": 3600}
_SAME_AS_IN_CHAT = (
    *("model", "max_tokens", "stream", "temperature", "top_p", "top_k"),
    *("cache_salt", "cache_retention", "priority", "seed"),
)
_HARMLESS = ("context_management", "inference_geo", "metadata", "service_tier", "thinking")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_PLACEHOLDER = {"role": "user", "content": "\uffff"}
"""Templates want a user's message. Nothing else starts as this one does."""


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


class _Message(msgspec.Struct):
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
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[_CustomTool] = []
    tool_choice: _ToolChoice | None = None
    stop_sequences: fields.Stops = []
    output_config: _OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class MessagesRequest(NamedTuple):
    fields: fields.ChatFields
    chat: Chat
    breakpoints: list[CacheBreakpoint]


def read_messages(body: Json, *, needs_max_tokens: bool) -> MessagesRequest:
    fields.refuse_unknown(body, {*_MessagesBody.__struct_fields__, *_SAME_AS_IN_CHAT, *_HARMLESS})
    request = read_fields(body, _MessagesBody)
    if needs_max_tokens and body.get("max_tokens") is None:
        raise ApiError("`max_tokens` is missing.", "max_tokens")
    chat = as_chat(body) | {name: body.get(name) for name in _SAME_AS_IN_CHAT}
    chat["stop"] = request.stop_sequences
    if choice := request.tool_choice:
        chat["tool_choice"] = _CHOICES.get(choice.type, {"function": {"name": choice.name}})
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if request.output_config and (format := request.output_config.format):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": format.schema}}
    # A later breakpoint covers all that an earlier one with its time to live does.
    last = {mark.ttl or "5m": place for mark, place in _marks(request) if mark}
    breakpoints = [CacheBreakpoint(_cut(body, place), TTLS_S[ttl]) for ttl, place in last.items()]
    return MessagesRequest(
        read_fields(chat, fields.ChatFields), read_fields(chat, Chat), breakpoints
    )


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

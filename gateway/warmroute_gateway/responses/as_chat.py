"""A request to the Responses API, as the chat completion that asks for the same."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from warmroute_core.bodies import Json, parse_object, read_fields
from warmroute_core.errors import ApiError, quote
from warmroute_gateway.prompts.shapes import from_responses
from warmroute_gateway.responses.items import input_items

_S = TypeVar("_S", bound=msgspec.Struct)

_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "top_logprobs", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The fields of a request that its response has too, with their defaults."""
_NOT_FOR_CHATS = {
    *("input", "instructions", "max_output_tokens", "reasoning", "text", "tool_choice", "tools"),
    *("client_metadata", "include", "max_tool_calls", "metadata", "n", "parallel_tool_calls"),
    *("previous_response_id", "store", "stream_options", "top_logprobs", "truncation"),
}
"""Any other field goes on as it is, as `seed` and `cache_salt` should."""
_UNSERVED = ("background", "context_management", "conversation", "prompt")
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
"""The parameters of the function that stands for a custom tool."""


class _ToolDefinition(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: "list[_ToolDefinition]" = []


class _TextOptions(msgspec.Struct):
    format: Json | None = None


class _ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class _ResponseFields(msgspec.Struct):
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    tools: list[_ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = msgspec.field(default_factory=_ReasoningOptions)
    include: list[str] = []
    top_logprobs: int | None = None


class _ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class _MessageItem(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_ContentPart]


class _CallItem(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str | None = None


class _CallOutputItem(msgspec.Struct):
    call_id: str
    output: str | list[_ContentPart]


class _ReasoningItem(msgspec.Struct):
    content: list[_ContentPart] | None = None
    summary: list[_ContentPart] | None = None


class ToolName(NamedTuple):
    """How the client knows what the model knows as a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Translation(NamedTuple):
    chat: Json
    repeated: Json
    """The fields for its response."""
    tools: dict[str, ToolName]
    """By the function's name."""


def translate(body: Json) -> Translation:
    """Raises `ApiError` for what no chat can stand for. Its history must have been written out."""
    for name in filter(body.get, _UNSERVED):
        raise ApiError(f"`{name}` is not supported by this model's engines.", name)
    asked = read_fields(body, _ResponseFields)
    if not (items := [_item(each, f"input[{at}]") for at, each in enumerate(input_items(body))]):
        raise ApiError("`input` is missing or empty. Send a string or a list of items.", "input")
    tools = dict(_functions(asked.tools))
    wants_logprobs = bool(asked.top_logprobs) or "message.output_text.logprobs" in asked.include
    own = {
        "messages": from_responses({"instructions": asked.instructions, "input": items})[
            "messages"
        ],
        "max_tokens": asked.max_output_tokens,
        "stream_options": {"include_usage": True} if asked.stream else None,
        "response_format": _response_format(asked.text.format),
        "reasoning_effort": asked.reasoning.effort,
        "logprobs": wants_logprobs or None,
        "top_logprobs": asked.top_logprobs or None,
        **_tool_fields(asked, tools),
    }
    chat = {name: value for name, value in body.items() if name not in _NOT_FOR_CHATS}
    repeated = {name: _encoded(body.get(name), default) for name, default in _REPEATED.items()}
    names = {_function_name(each.name, each.namespace): each for each in tools}
    return Translation(_filled(chat) | _filled(own), repeated, names)


def translate_heavy(raw: bytes) -> tuple[bytes, Translation]:
    """For a subprocess, from which the chat is quick to bring back only as bytes."""
    translation = translate(parse_object(raw))
    return msgspec.json.encode(translation.chat), translation._replace(chat={})


def _item(item: Any, where: str) -> Json:
    """In the few forms that `from_responses` takes."""
    kind = item.get("type") or "message" if isinstance(item, dict) else "message"
    if kind == "message":
        message = _read(item, _MessageItem, where)
        return {"role": message.role, "content": _content(message.content, where)}
    if kind in ("function_call", "custom_tool_call"):
        call = _read(item, _CallItem, where)
        if call.input is not None:
            call.arguments = msgspec.json.encode({"input": call.input}).decode()
        function = {"name": _function_name(call.name, call.namespace), "arguments": call.arguments}
        return {"type": "function_call", "call_id": call.call_id} | function
    if kind in ("function_call_output", "custom_tool_call_output"):
        result = _read(item, _CallOutputItem, where)
        output = _content(result.output, where)
        return {"type": "function_call_output", "call_id": result.call_id, "output": output}
    if kind == "reasoning":
        thoughts = _read(item, _ReasoningItem, where)
        text = "\n".join(each.text or "" for each in thoughts.content or thoughts.summary or ())
        return {"type": "reasoning", "content": [{"text": text}] if text else None}
    raise ApiError(f"`{where}` has the type {quote(kind)}, which no chat can hold.", where)


def _content(content: str | list[_ContentPart], where: str) -> str | list[Json]:
    """A lone text becomes a string, so that it is the same tokens as in a chat."""
    if isinstance(content, str):
        return content
    parts = [_part(each, where) for each in content]
    return parts[0].get("text", parts) if len(parts) == 1 else parts or ""


def _part(part: _ContentPart, where: str) -> Json:
    text = part.refusal if part.type == "refusal" else part.text
    if part.type in ("input_text", "output_text", "text", "refusal") and text is not None:
        return {"type": "text", "text": text}
    if part.type == "input_image" and part.image_url:
        image = _filled({"url": part.image_url, "detail": part.detail})
        return {"type": "image_url", "image_url": image}
    message = f"`{where}` has a part of type {quote(part.type)}"
    raise ApiError(f"{message}, with neither a `text` nor an `image_url` to send on.", where)


def _functions(
    tools: list[_ToolDefinition], namespace: str | None = None
) -> Iterator[tuple[ToolName, Json]]:
    """Tools that OpenAI would run itself, such as `web_search`, are not offered to the model."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _functions(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            if not tool.name:
                raise ApiError("A tool has no `name`. Here it goes beside `type`.", "tools")
            name = ToolName(tool.name, namespace, tool.type == "custom")
            function = {
                "name": _function_name(tool.name, namespace),
                "description": tool.description,
                "parameters": _ONE_TEXT if name.is_custom else tool.parameters,
                "strict": tool.strict,
            }
            yield name, {"type": "function", "function": _filled(function)}


def _function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tool_fields(asked: _ResponseFields, tools: dict[ToolName, Json]) -> Json:
    choice, offered = asked.tool_choice, list(tools.values())
    if isinstance(choice, dict):
        is_list = choice.get("type") == "allowed_tools"
        chosen = _read(choice, _ToolDefinition, "tool_choice")
        names = {each.name for each in (chosen.tools if is_list else [chosen])}
        if not (allowed := [tool for name, tool in tools.items() if name.name in names]):
            raise ApiError("`tool_choice` must name a function that is in `tools`.", "tool_choice")
        if is_list:
            choice, offered = choice.get("mode"), allowed
        else:
            choice = {"type": "function", "function": {"name": allowed[0]["function"]["name"]}}
    if offered:
        parallel = asked.parallel_tool_calls
        return {"tools": offered, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice == "required":
        raise ApiError("`tool_choice` is `required`, and `tools` has no function.", "tool_choice")
    return {}


def _response_format(given: Json | None) -> Json | None:
    if not given or (kind := given.get("type")) == "text":
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind == "json_schema" and isinstance(given.get("schema"), dict):
        return {"type": kind, kind: _filled(given | {"type": None})}
    message = "`text.format` must have the type text, json_object, or json_schema with a `schema`."
    raise ApiError(message, "text.format")


def _read(value: object, kind: type[_S], where: str) -> _S:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ApiError(f"Invalid `{where}`: {str(error)[:300]}.", where) from None


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _encoded(value: object, default: object) -> msgspec.Raw:
    """It is kept for as long as the answer takes, and as objects it is several times larger."""
    return msgspec.Raw(msgspec.json.encode(default if value is None else value))

"""From a chat request to what a chat template is given.

The default rules are vLLM's, so a request is the same tokens on our replica and on a stock one.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from warmroute_core.errors import ApiError, quote

_LOOPS_OVER_CONTENT = re.compile(r"""\bfor\s+\w+\s+in\s+\w+(\.content\b|\[['"]content['"]\])""")
_NAMES_DEVELOPER = re.compile(r"""['"]developer['"]""")
_BILLING_LINE = "x-anthropic-billing-header"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Message(msgspec.Struct):
    role: str
    content: str | list[Part | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Chat(msgspec.Struct):
    """The fields of a request that decide its prompt."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True, slots=True)
class Rules:
    """Where engines differ in what they give a template."""

    part_separator: str = "\n"
    keeps_tool_key_order: bool = False
    prints_only_chosen_tools: bool = False


VLLM_RULES = Rules()


class TemplateStyle:
    """The forms that one template expects its messages in."""

    def __init__(self, template: str) -> None:
        self.wants_parts = bool(_LOOPS_OVER_CONTENT.search(template))
        self.knows_developer = bool(_NAMES_DEVELOPER.search(template))


def template_messages(chat: Chat, style: TemplateStyle, rules: Rules) -> list[dict[str, Any]]:
    if not chat.messages:
        raise ApiError("`messages` is empty. Send at least one message.", "messages")
    messages = chat.messages
    if not style.knows_developer and any(message.role == "developer" for message in messages):
        messages = _developer_as_system(messages)
    return [_template_message(message, style, rules) for message in messages]


def template_tools(chat: Chat, rules: Rules) -> list[dict[str, Any]] | None:
    """Templates print these as JSON, so even the order of their keys changes the tokens."""
    tools = []
    for tool in chat.tools or ():
        given = tool.get("function")
        if not isinstance(given, dict):
            raise ApiError("A tool has no `function` object.", "tools")
        function = {key: given.get(key) for key in ("name", "description", "parameters")}
        function |= {key: given[key] for key in ("strict", "defer_loading") if key in given}
        if rules.keeps_tool_key_order:
            function = {key: function[key] for key in given if key in function} | function
        if not rules.prints_only_chosen_tools or _is_chosen(function["name"], chat.tool_choice):
            tools.append({"type": "function", "function": function})
    return tools or None


def template_variables(chat: Chat) -> dict[str, Any]:
    variables = dict(chat.chat_template_kwargs or {})
    if chat.reasoning_effort is not None:
        variables["reasoning_effort"] = chat.reasoning_effort
        variables.setdefault("enable_thinking", chat.reasoning_effort != "none")
    return variables


def _is_chosen(name: object, choice: str | dict[str, Any] | None) -> bool:
    if isinstance(choice, dict) and isinstance(function := choice.get("function"), dict):
        return function.get("name") == name
    return choice != "none"


def _template_message(message: Message, style: TemplateStyle, rules: Rules) -> dict[str, Any]:
    if message.role not in _ROLES:
        known = ", ".join(_ROLES)
        raise ApiError(f"Unknown role {quote(message.role)}. Use one of: {known}.", "messages")
    content: object = message.content
    if style.wants_parts and message.role != "tool":
        content = [{"type": "text", "text": text} for text in _texts(message)]
    elif not isinstance(content, str):
        content = rules.part_separator.join(_texts(message))
    result = {"role": message.role, "content": content}
    if message.role == "assistant":
        if message.tool_calls:
            result["tool_calls"] = [_with_parsed_arguments(call) for call in message.tool_calls]
        if reasoning := message.reasoning or message.reasoning_content:
            result["reasoning"] = result["reasoning_content"] = reasoning
    elif message.role == "tool" and message.tool_call_id is not None:
        result["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        result["name"] = message.name
    return result


def _texts(message: Message) -> list[str]:
    content = message.refusal if message.content is None else message.content
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    texts = [_part_text(part) for part in content]
    if message.role == "system":
        # Claude Code opens its system prompt with a line that changes on every request.
        texts = [
            text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts
        ]
        return [text for text in texts if text]
    return texts


def _part_text(part: Part | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        message = f"Content of type {quote(part.type)} is not supported. Send text only."
        raise ApiError(message, "messages")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise ApiError(f"A content part of type {part.type!r} has no text.", "messages")
    return text


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):
        raise ApiError("A tool call has no `function` object.", "messages")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError):
            arguments = None
    parsed = arguments if isinstance(arguments, dict) else {}
    return call | {"function": function | {"arguments": parsed}}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    renamed = [
        msgspec.structs.replace(message, role="system") if message.role == "developer" else message
        for message in messages
    ]
    if all(message.role != "system" for message in renamed[1:]):
        return renamed
    texts = ["\n".join(_texts(message)) for message in renamed if message.role == "system"]
    others = [message for message in renamed if message.role != "system"]
    return [Message("system", "\n\n".join(texts)), *others]

"""The ways in which models write a tool call. Needs no torch."""

import re
from dataclasses import dataclass
from typing import Any

from warmroute_core.anthropic import tool_call
from warmroute_core.chat import Chat, Message
from warmroute_core.errors import ApiError
from warmroute_core.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """A call is a JSON object with a name and arguments."""

    arguments_key: str
    opening: str = ""
    """With none, an answer is calls or text, and never both."""
    closing: str = ""
    has_several: bool = False
    """Whether its templates can print more than one call in a message."""


CALL_FORMATS = {
    "hermes": ToolCallFormat("arguments", "<tool_call>", "</tool_call>", has_several=True),
    "llama3_json": ToolCallFormat("parameters"),
}
"""By vLLM's names."""


@dataclass(frozen=True, slots=True)
class ToolOptions:
    """What one request lets the model call."""

    format: ToolCallFormat
    schemas: dict[str, dict[str, Any]]
    """Of each tool's arguments."""
    is_required: bool
    allows_several: bool


def template_format(tokenizer: Tokenizer) -> ToolCallFormat | None:
    """How its chat template prints a call: None if in another way, and Hermes's if not at all."""
    parameters = {"type": "object", "properties": {}}
    function = {"name": "probe", "description": "", "parameters": parameters}
    call = tool_call("123456789", "probe", {"a": "xyzzy"})
    messages = [Message("user", "a"), Message("assistant", "", tool_calls=[call])]
    try:
        text = tokenizer.render(Chat(messages, [{"function": function}]))
    except ApiError:
        return None
    for format in CALL_FORMATS.values():
        head = rf'{format.opening}\s*\{{"name": ?"probe", ?"{format.arguments_key}": ?\{{"a"'
        if re.search(head, text):
            return format
    return None if "xyzzy" in text else CALL_FORMATS["hermes"]

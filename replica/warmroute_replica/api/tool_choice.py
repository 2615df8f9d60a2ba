"""Reads a chat's `tools` and `tool_choice`, or says why the model cannot be given them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmroute_core.bodies import read_fields
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError, quote
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.api.fields import ChatFields
from warmroute_replica.output.tool_formats import (
    CALL_FORMATS,
    ToolCallFormat,
    ToolOptions,
    prints_tools,
)

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class _Function(msgspec.Struct):
    name: Annotated[str, Meta(pattern=r'^[^"\\\x00-\x1f]{1,256}\Z')]
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Offer(msgspec.Struct):
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"


def read_tools(
    fields: ChatFields, chat: Chat, tokenizer: Tokenizer, format: ToolCallFormat | None
) -> ToolOptions | None:
    """None if the answer is to be text, whatever it looks like."""
    offer = read_fields({"tools": chat.tools, "tool_choice": chat.tool_choice}, _Offer)
    choice, allows_several = offer.tool_choice, fields.parallel_tool_calls is not False
    schemas = {
        tool.function.name: {"type": "object"} | (tool.function.parameters or _NO_ARGUMENTS)
        for tool in offer.tools
    }
    if choice == "none" or (choice == "auto" and not schemas):
        return None
    if isinstance(choice, _Tool):
        if (name := choice.function.name) not in schemas:
            message = f"`tool_choice` names {quote(name)}, which is not in `tools`."
            raise ApiError(message, "tool_choice")
        schemas, allows_several = {name: schemas[name]}, False
    if not schemas:
        raise ApiError("`tool_choice` requires a call, but there are no `tools`.", "tools")
    if not prints_tools(tokenizer, chat):
        raise ApiError(
            "This model's chat template does not print `tools`, so the model would not see "
            "them. Start the replica with a --chat-template that does.",
            "tools",
        )
    if not format:
        raise ApiError(
            "This model's chat template writes calls of `tools` in a way that this replica "
            f"does not know. Set --tool-call-parser if it is one of: {', '.join(CALL_FORMATS)}.",
            "tools",
        )
    return ToolOptions(format, schemas, choice != "auto", allows_several)

"""Each API's request, as the chat that an engine would make of it.

These are for routing alone, and the request goes on as it came. What matters most is that a
conversation's next request starts as its last one did.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

Json = dict[str, Any]

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPE = re.compile("image|audio|video|document|file")
_MEDIA_FILLER = " the" * 256
"""About what a small image takes. A bare digest may not fill a block, and so would have no key."""
_MAX_FILLED_PARTS = 256


def without_media(body: Json) -> Json:
    """Each image or other part that is not text becomes a digest of itself. Nothing is fetched."""
    fillers = itertools.repeat(_MEDIA_FILLER, _MAX_FILLED_PARTS)
    messages = [
        message | {"content": [_as_text(part, fillers) for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in body["messages"]
    ]
    return body | {"messages": messages}


def from_anthropic(body: Json) -> Json:
    messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
            continue
        turn: Json = {"role": message["role"], "content": [], "tool_calls": []}
        for block in message["content"]:
            if block["type"] == "tool_use":
                turn["tool_calls"].append(_tool_call(block["id"], block["name"], block["input"]))
            elif block["type"] == "tool_result":
                messages.append(_tool_result(block["tool_use_id"], block.get("content")))
            elif block["type"] == "thinking":
                turn["reasoning"] = block["thinking"]
            else:
                turn["content"].append(block)
        if turn["content"] or turn["tool_calls"]:
            messages.append(turn)
    tools = [_tool(tool, tool.get("input_schema")) for tool in body.get("tools") or ()]
    return _chat(body, messages, tools)


def from_responses(body: Json) -> Json:
    instructions, items = body.get("instructions"), body["input"]
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "message":
            messages.append(item)
        elif kind == "function_call":
            call = _tool_call(item["call_id"], item["name"], item["arguments"])
            messages.append({"role": "assistant", "tool_calls": [call]})
        elif kind == "function_call_output":
            messages.append(_tool_result(item["call_id"], item["output"]))
        elif kind != "reasoning":  # templates drop it from earlier turns
            messages.append({"role": "user", "content": [item]})
    tools = [_tool(tool, tool.get("parameters")) for tool in body.get("tools") or ()]
    return _chat(body, messages, tools)


def _chat(body: Json, messages: list[Json], tools: list[Json]) -> Json:
    variables = body.get("chat_template_kwargs")
    return {"messages": messages, "tools": tools, "chat_template_kwargs": variables}


def _tool(tool: Json, parameters: object) -> Json:
    name, description = tool.get("name") or tool.get("type"), tool.get("description")
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_call(identifier: str, name: str, arguments: object) -> Json:
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _tool_result(identifier: str, content: object) -> Json:
    return {"role": "tool", "tool_call_id": identifier, "content": content}


def _as_text(part: Any, fillers: Iterator[str]) -> Any:
    if not isinstance(part, dict) or part.get("type") in _TEXT_TYPES:
        return part
    # A cache breakpoint moves from turn to turn, and is no part of the content.
    content = {name: value for name, value in part.items() if name != "cache_control"}
    filler = next(fillers, "") if _MEDIA_TYPE.search(str(part.get("type"))) else ""
    return f"[{xxhash.xxh3_64_hexdigest(msgspec.json.encode(content, order='sorted'))}]{filler}"

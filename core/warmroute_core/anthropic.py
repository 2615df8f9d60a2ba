"""A request to Anthropic's Messages API, as the chat that gateway and replica both make of it."""

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError


def as_chat(body: Json) -> Json:
    """Nothing is checked, so a malformed request can raise any error of a wrong type or key."""
    messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
            continue
        turn: Json = {"role": message["role"], "content": [], "tool_calls": []}
        for block in message["content"]:
            if block["type"] == "tool_use":
                turn["tool_calls"].append(tool_call(block["id"], block["name"], block["input"]))
            elif block["type"] == "tool_result":
                messages.append(tool_result(block["tool_use_id"], block.get("content")))
            elif block["type"] == "thinking":
                turn["reasoning"] = block["thinking"]
            elif block["type"] != "redacted_thinking":
                turn["content"].append(block)
        if turn["content"] or turn["tool_calls"]:
            messages.append(turn)
    last = messages[-1] if messages else {}
    is_begun = last.get("role") == "assistant" and not last.get("tool_calls")
    return {
        "messages": messages,
        "tools": [chat_tool(tool, tool.get("input_schema")) for tool in body.get("tools") or ()],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "add_generation_prompt": not is_begun,
        "continue_final_message": is_begun,
    }


def chat_tool(tool: Json, parameters: object) -> Json:
    name, description = tool.get("name") or tool.get("type"), tool.get("description")
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": tool.get("strict")}}


def tool_call(identifier: str, name: str, arguments: object) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def tool_result(identifier: str, content: object) -> Json:
    return {"role": "tool", "tool_call_id": identifier, "content": content}


def prompt_too_long(prompt_tokens: int, max_tokens: int, limit: int) -> ApiError:
    """In Anthropic's exact words, by which its clients know to compact a chat or ask for less."""
    if prompt_tokens < limit < prompt_tokens + max_tokens:
        counts = f"{prompt_tokens} + {max_tokens} > {limit}"
        message = f"input length and `max_tokens` exceed context limit: {counts}"
        return ApiError(message, "max_tokens")
    over = max(prompt_tokens, limit + 1)
    return ApiError(f"prompt is too long: {over} tokens > {limit} maximum", "messages")

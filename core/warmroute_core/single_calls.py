"""For chat templates that take one tool call in a message, as Llama 3's do."""

from msgspec.structs import replace

from warmroute_core.chat import Chat, Message


def with_single_calls(chat: Chat) -> Chat | None:
    """The chat with a message for each call, and its result after it. None if it is so already."""
    if all(len(message.tool_calls or ()) < 2 for message in chat.messages):
        return None
    turns: list[list[Message]] = []
    by_call_id: dict[str | None, list[Message]] = {}
    """The turns of the latest message that is not a result."""
    for message in chat.messages:
        if message.role == "tool" and turns:
            by_call_id.get(message.tool_call_id, turns[-1]).append(message)
            continue
        first, *others = message.tool_calls or [{}]
        turns.append([replace(message, tool_calls=[first]) if others else message])
        by_call_id = {str(first.get("id")): turns[-1]}
        for call in others:
            turns.append([Message(message.role, tool_calls=[call])])
            by_call_id[str(call.get("id"))] = turns[-1]
    return replace(chat, messages=[message for turn in turns for message in turn])

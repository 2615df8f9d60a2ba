"""What SGLang gives a chat template. It keeps much that vLLM drops, the billing line included."""

from msgspec.structs import replace

from warmroute_core.bodies import Json
from warmroute_core.chat import Chat, Message, Rules, TemplateStyle, as_parts, part_text
from warmroute_core.template_syntax import loops_over_content_of

_MEDIA_WORDS = ("image", "audio", "video", "vision")
_DEVELOPER_LABEL = "Developer instructions:\n"


class SglangRules(Rules):
    def style(self, template: str) -> TemplateStyle:
        """It goes by words anywhere in the text and by variables' names, and follows no macro."""
        has_media = any(word in template for word in _MEDIA_WORDS)
        wants_parts = has_media or loops_over_content_of(template, ("message", "msg", "m"))
        return TemplateStyle(wants_parts, knows_developer=True)

    def ending(self, chat: Chat) -> tuple[Chat, str]:
        """It always asks for an answer. One that is there is carried on, or taken as the user's."""
        messages, suffix = chat.messages, ""
        if messages and (last := messages[-1]).role == "assistant":
            text = _joined(last)
            if chat.continue_final_message:
                messages, suffix = messages[:-1], text
            elif _reasoning(last) is None:
                messages = [*messages[:-1], Message("user", text)]
        flags = {"add_generation_prompt": True, "continue_final_message": False}
        return replace(chat, messages=messages, documents=None, **flags), suffix

    def messages(self, chat: Chat, style: TemplateStyle) -> list[Json]:
        return [self.message(message, style) for message in chat.messages]

    def message(self, message: Message, style: TemplateStyle) -> Json:
        """A string stays one, even for a template that wants parts."""
        content: object = message.content
        if isinstance(content, list) and style.wants_parts and message.role != "tool":
            content = as_parts([part_text(part) for part in content])
        elif not isinstance(content, str):
            content = _joined(message)
        result = {"role": message.role, "content": content}
        if message.role == "user":
            return result
        if message.tool_call_id is not None:
            result["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            result["name"] = message.name
        if message.role == "assistant":
            if (reasoning := _reasoning(message)) is not None:
                result["reasoning_content"] = reasoning
            if message.tool_calls is not None:
                result["tool_calls"] = [self.call(call) for call in message.tool_calls]
        return result

    def call(self, call: Json) -> Json:
        given = super().call(call)["function"]
        return {
            "id": call.get("id"),
            "index": call.get("index"),
            "type": "function",
            "function": {"name": given.get("name"), "arguments": given["arguments"]},
        }

    def tools(self, chat: Chat) -> list[Json] | None:
        """Only those that may be called."""
        tools, choice = super().tools(chat), chat.tool_choice
        if (
            tools
            and isinstance(choice, dict)
            and isinstance(chosen := choice.get("function"), dict)
        ):
            return [
                each for each in tools if each["function"]["name"] == chosen.get("name")
            ] or None
        return None if choice == "none" else tools

    def tool(self, tool: Json) -> Json:
        """Its keys are in the client's order, and then in its own."""
        result = super().tool(tool)
        function = result["function"]
        order = (*tool["function"], "description", *function)
        result["function"] = {key: function[key] for key in order if key in function}
        return result

    def variables(self, chat: Chat) -> Json:
        given = chat.chat_template_kwargs or {}
        if (effort := chat.reasoning_effort) is None:
            return dict(given)
        switches = dict.fromkeys(("thinking", "enable_thinking"), effort != "none")
        return {"reasoning_effort": effort} | switches | given

    def for_responses(self) -> Rules:
        return _SglangResponsesRules()

    def amend_converted(self, chat: Json) -> Json:
        """Of Messages. It skips the tools that Anthropic would run, and carries no answer on."""
        tools = [each for each in chat["tools"] if each["function"]["parameters"] is not None]
        for function in (tool["function"] for tool in tools):
            function["strict"] = bool(function["strict"])
            if function["description"] is None:
                del function["description"]
        messages = [_from_messages(each) for each in chat["messages"]]
        return chat | {"messages": messages, "tools": tools, "continue_final_message": False}


class _SglangResponsesRules(SglangRules):
    def amend_converted(self, chat: Json) -> Json:
        for tool in chat["tools"]:
            tool["function"]["strict"] = bool(tool["function"]["strict"])
        return chat | {"messages": [_from_responses(each) for each in chat["messages"]]}


def _joined(message: Message) -> str:
    content = message.content or ""
    return content if isinstance(content, str) else " ".join(map(part_text, content))


def _reasoning(message: Message) -> str | None:
    return message.reasoning if message.reasoning_content is None else message.reasoning_content


def _from_messages(message: Json) -> Json:
    """The system's blocks become lines, and a lone block of text a string."""
    texts = _texts_alone(message)
    if texts is None or (message["role"] != "system" and len(texts) != 1):
        return message
    return message | {"content": "\n".join(filter(None, texts))}


def _from_responses(message: Json) -> Json:
    """A tool's parts run together, and a developer speaks as the system, under a label."""
    role, content, texts = message.get("role"), message.get("content"), _texts_alone(message)
    if role == "tool" and texts is not None:
        return message | {"content": "".join(texts)}
    if role == "developer" and isinstance(content, str):
        return {"role": "system", "content": _DEVELOPER_LABEL + content}
    if role == "developer" and texts:
        return {"role": "system", "content": [_DEVELOPER_LABEL + texts[0], *texts[1:]]}
    return message


def _texts_alone(message: Json) -> list[str] | None:
    """Of its parts. None if it has no list of them, or one that is not text."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(each, dict) and "text" in each for each in parts):
        return [each["text"] for each in parts]
    return None

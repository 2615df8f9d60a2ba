"""Renders a chat as `apply_chat_template` in transformers does, with no copies of its messages."""

from typing import Any

from warmroute_core.bodies import Json
from warmroute_core.chat import Chat, Rules
from warmroute_core.template_sandbox import SANDBOX

_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"
"""Put after a message that is to be carried on, with a space, to find where it ends."""


class Template:
    """One template, as one engine uses it."""

    def __init__(self, source: str, special_tokens: dict[str, Any], rules: Rules) -> None:
        self._compiled = SANDBOX.from_string(source)
        self._style = rules.style(source)
        self._variables = {**self._compiled.globals, **special_tokens}
        self._prints_content = "content" in source

    def render(self, chat: Chat, rules: Rules, tools: list[Json] | None, variables: Json) -> str:
        """Fails in any way that the template does."""
        messages = rules.messages(chat, self._style)
        if not messages:
            raise ValueError("There is no message to render.")
        for at, message in enumerate(messages):
            if "reasoning_content" in message:  # the name that gpt-oss has for it
                messages[at] = {"thinking": message["reasoning_content"], **message}
        unfinished = self._mark_end(messages[-1]) if chat.continue_final_message else None
        given = self._variables | variables
        given["messages"], given["tools"], given["documents"] = messages, tools, chat.documents
        given["add_generation_prompt"] = chat.add_generation_prompt
        context = self._compiled.new_context(given, shared=True)
        text = "".join(self._compiled.root_render_func(context))
        return text if unfinished is None else _up_to_mark(text, unfinished)

    def _mark_end(self, message: Json) -> str:
        """Gives the text that is to be carried on."""
        content = message["content"]
        if not self._prints_content or content == []:
            raise ValueError("`continue_final_message` is set, and there is no text to continue.")
        holder, field = (message, "content") if isinstance(content, str) else (content[-1], "text")
        text: str = holder[field]
        holder[field] = f"{text}{_END_MARK} "
        return text


def _up_to_mark(text: str, unfinished: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark or unfinished.strip() not in text:
        raise ValueError("`continue_final_message` is set, and it does not print that message.")
    # A template that has trimmed the mark's space would have trimmed the message's own.
    return before if after.startswith(" ") else before.rstrip()

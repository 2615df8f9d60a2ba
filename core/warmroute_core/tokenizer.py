"""A model's tokenizer and chat template: messages to text, text to tokens, and back."""

import functools
import inspect
import threading
from typing import Any, Self

from warmroute_core.chat import DEFAULT_RULES, VLLM_RULES, Chat, Message, Rules
from warmroute_core.errors import ApiError, StartupError, quote
from warmroute_core.single_calls import with_single_calls
from warmroute_core.template import Template

_importing = threading.Lock()
"""transformers swaps its module for a lazy one as it loads, which a second thread would miss."""


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, pretrained: Any, chat_template: str | None = None) -> None:
        """Wrap a transformers tokenizer. `chat_template` replaces its own."""
        self._pretrained = pretrained
        if chat_template is not None:
            pretrained.chat_template = chat_template
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.longest_token_chars: int = max(map(len, self.backend.get_vocab()))
        self._templates: dict[tuple[str, type[Rules]], Template] = {}
        self._reserved_variables = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            "messages",
            "conversations",
        }

    @classmethod
    def load(cls, name: str, chat_template: str | None = None) -> Self:
        """From a folder or a Hugging Face name. Blocks, and may download."""
        with _importing:
            from transformers import AutoTokenizer  # takes seconds, so not on the way to `--help`

        try:
            pretrained = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            tokenizer = cls(pretrained, chat_template)
        except Exception as error:
            raise StartupError(f"Cannot load a tokenizer from {name!r}: {error}") from error
        # Given a folder with a config and no tokenizer files, transformers makes an empty one.
        if not tokenizer.decode(
            tokenizer.encode("a", add_special_tokens=False), skip_special_tokens=True
        ):
            raise StartupError(f"Cannot load a tokenizer from {name!r}: it has no vocabulary.")
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._pretrained.chat_template)

    @property
    def control_text(self) -> str:
        """Text that holds every marker a rendered chat is built from."""
        pretrained = self._pretrained
        return f"{pretrained.chat_template} {pretrained.bos_token} {pretrained.eos_token}"

    @property
    def prints_tools(self) -> bool:
        return "tools" in self.control_text

    @functools.cached_property
    def prints_whole_calls(self) -> bool:
        """Whether the order of the keys in a past tool call shows in the prompt."""
        function = {"name": "f", "arguments": "{}"}
        call = {"id": "123456789", "type": "function", "function": function}
        messages = [
            Message("user", "a"),
            Message("assistant", tool_calls=[call]),
            Message("tool", "b", tool_call_id="123456789"),
        ]
        try:
            return self.render(Chat(messages)) != self.render(Chat(messages), VLLM_RULES)
        except ApiError:
            return False

    def render(self, chat: Chat, rules: Rules = DEFAULT_RULES) -> str:
        if not self.has_chat_template:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template FILE.",
                "messages",
            )
        chat, suffix = rules.ending(chat)
        if chat.continue_final_message and chat.add_generation_prompt:
            raise ApiError(
                "`continue_final_message` needs `add_generation_prompt` set to false.",
                "continue_final_message",
            )
        tools, variables = rules.tools(chat), rules.variables(chat)
        if reserved := sorted(variables.keys() & self._reserved_variables):
            message = f"`chat_template_kwargs` may not set {quote(reserved[0])}."
            raise ApiError(message, "chat_template_kwargs")
        try:
            return self._apply_template(chat, rules, tools, variables) + suffix
        except ApiError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            if divided := with_single_calls(chat):
                return self.render(divided, rules)
            reason = str(error).partition("\n")[0]
            raise ApiError(f"The chat template failed: {reason}", "messages") from None

    def _apply_template(
        self, chat: Chat, rules: Rules, tools: object, variables: dict[str, Any]
    ) -> str:
        pretrained = self._pretrained
        source = pretrained.get_chat_template(tools=tools)
        if not (template := self._templates.get(key := (source, type(rules)))):
            template = self._templates[key] = Template(source, pretrained.special_tokens_map, rules)
        messages = rules.messages(chat, template.style)
        variables |= {"tools": tools, "add_generation_prompt": chat.add_generation_prompt}
        if template.can_render(chat):
            return template.render(variables | {"messages": messages})
        text: str = pretrained.apply_chat_template(
            messages,
            documents=chat.documents,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **variables,
        )
        return text

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_each([text], add_special_tokens=add_special_tokens)[0]

    def encode_each(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        text: str = self.backend.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

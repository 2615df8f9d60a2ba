"""Runs a chat template as transformers compiled it, in its sandbox, and nothing else.

`apply_chat_template` first copies every message twice, which takes longer than the template.
"""

import functools
from collections.abc import Callable
from typing import Any

from jinja2.runtime import LoopContext

from warmroute_core.chat import Chat, Rules

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


class Template:
    def __init__(self, source: str, special_tokens: dict[str, Any], rules: Rules) -> None:
        from transformers.utils import chat_template_utils

        self.style = rules.style(source)
        self._compiled = self._variables = None
        # A release without this private function is served by `apply_chat_template` alone.
        if compile := getattr(chat_template_utils, "_compile_jinja_template", None):
            self._compiled = compile(source)
            sandbox = self._compiled.environment
            sandbox.getattr = _with_shortcuts(functools.partial(type(sandbox).getattr, sandbox))
            self._variables = {**self._compiled.globals, **special_tokens, "documents": None}

    def can_render(self, chat: Chat) -> bool:
        """False where transformers does more than copy."""
        return (
            self._compiled is not None
            and not chat.continue_final_message
            and chat.documents is None
            and not any(each.reasoning or each.reasoning_content for each in chat.messages)
        )

    def render(self, variables: dict[str, Any]) -> str:
        assert self._compiled and self._variables
        context = self._compiled.new_context(self._variables | variables, shared=True)
        return "".join(self._compiled.root_render_func(context))


def _with_shortcuts(checked: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """For `message.role` and `loop.first`, where the sandbox's checks take most of the time."""

    def attribute(value: Any, name: str) -> Any:
        if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
            return value[name]
        if type(value) is LoopContext and name in _LOOP_ATTRIBUTES:
            return getattr(value, name)
        return checked(value, name)

    return attribute

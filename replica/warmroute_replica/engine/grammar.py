"""Structured output: grammars for JSON and for tool calls, which llguidance turns into masks."""

import json
import threading
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from warmroute_core.errors import ApiError
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.tools.formats import ToolUse

Schema = dict[str, Any]

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates print JSON, so that the next turn hits. Free white space can also go on for ever."""
_MAX_REASON_CHARS = 300


class Constraint:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: LLMatcher, eos_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._eos_tokens = eos_tokens

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._eos_tokens)

    @property
    def failure(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return self._matcher.get_error().partition("\n")[0][:_MAX_REASON_CHARS]

    def allowed(self) -> bytes:
        """A bit for each token. An end-of-sequence token is allowed only once the text is whole."""
        return self._matcher.compute_bitmask()

    def take(self, token: int) -> bool:
        """True if that ends the answer."""
        self._matcher.consume_token(token)
        return token in self._eos_tokens


class Grammars:
    """Any thread may use it. Compiling can take a while, so not the event loop's."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos_tokens = tokenizer, vocabulary, eos_tokens
        self._lock = threading.Lock()
        self._tokens: LLTokenizer | None = None

    def constrain(self, answer: Schema | None, use: ToolUse | None) -> Constraint | None:
        """To calls if they are required, or else to `answer` or calls. None if it is free text."""
        is_required = bool(use and use.is_required)
        if answer is None and not is_required:
            return None
        param = "tools" if is_required else "response_format"
        tokens = self._load_tokens(param)
        rules = _call_rules(use, tokens) if use else {}
        if answer is not None and not is_required:
            rules["answer"] = _json_rule(answer)
        rules["start"] = " | ".join(name for name in ("answer", "calls") if name in rules)
        grammar = LLMatcher.grammar_from_lark("\n".join(map(": ".join, rules.items())))
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
        constraint = Constraint(matcher, self._eos_tokens)
        if reason := constraint.failure:
            raise ApiError(f"A schema in `{param}` cannot be enforced: {reason}", param)
        return constraint

    def _load_tokens(self, param: str) -> LLTokenizer:
        with self._lock:
            if self._tokens is None:
                backend = self._tokenizer.backend
                size = max(self._vocabulary, backend.get_vocab_size())
                try:
                    self._tokens = LLTokenizer(backend.to_str(), size, sorted(self._eos_tokens))
                except ValueError as error:
                    message = f"This model's tokenizer does not allow structured output: {error}"
                    raise ApiError(message, param) from None
            return self._tokens


def _json_rule(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def _call_rules(use: ToolUse, tokens: LLTokenizer) -> dict[str, str]:
    format, rules, choices = use.format, {}, []
    for index, (name, schema) in enumerate(use.schemas.items()):
        head = f'{json.dumps(name, ensure_ascii=False)}, "{format.arguments_key}": '
        rules[f"arguments_{index}"] = _json_rule(schema)
        choices.append(f"{json.dumps(head, ensure_ascii=False)} arguments_{index}")
    call = rf'"{{" "\"name\": " ({" | ".join(choices)}) "}}"'
    if format.opening:
        opening, closing = (_marker(each, tokens) for each in (format.opening, format.closing))
        call = rf'{opening} "\n" {call} "\n" {closing}'
    repeats = r' ("\n" call)*' if use.allows_several and format.has_several else ""
    return rules | {"call": call, "calls": "call" + repeats}


def _marker(text: str, tokens: LLTokenizer) -> str:
    """A grammar's text never matches a special token, so one is named by its number."""
    first, *others = tokens.tokenize_str(text, parse_special=True)
    return f"<[{first}]>" if not others and tokens.is_special_token(first) else json.dumps(text)

"""From a real request to the text and the tokens that an engine would see."""

import bisect
import itertools
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from warmroute_core.anthropic import as_chat
from warmroute_core.bodies import Json, read_fields
from warmroute_core.chain import TOKEN_BYTES
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError, StartupError
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts import shapes
from warmroute_gateway.prompts.reader import outline
from warmroute_gateway.prompts.splitter import TextSplitter
from warmroute_loadtest.traces.records import Notes
from warmroute_loadtest.traces.trace import ApiPath, Body

_NO_TOKENIZER = "A token is taken to be 4 bytes. --tokenizer gives exact counts."
_NO_TEMPLATE = "The tokenizer has no chat template, so chats count as JSON. Try --chat-template."
_NO_TOOLS = "The chat template does not print tools, so they are left out. Try --chat-template."
_TO_CHAT: dict[str, Callable[[Json], Json]] = {
    ApiPath.CHAT: dict,
    ApiPath.MESSAGES: as_chat,
    ApiPath.RESPONSES: shapes.from_responses,
}


class _AnthropicMessage(msgspec.Struct):
    role: str
    content: str | list[Json]


class _AnthropicRequest(msgspec.Struct):
    messages: list[_AnthropicMessage]
    tools: list[Json] | None = None


class Tokenized(NamedTuple):
    data: bytes
    """Empty for a prompt of token ids."""
    tokens: "array[int]"
    cuts: list[tuple[int, int]] | None = None
    """Places in the tokens and in the bytes that are known to match. None if every token's is."""

    def bytes_within(self, tokens: int) -> int:
        if self.cuts is None:
            return tokens * TOKEN_BYTES
        return self.cuts[bisect.bisect(self.cuts, tokens, key=lambda cut: cut[0]) - 1][1]


class _Encoder:
    """Tokenises each piece of text once, since every turn of a chat repeats the earlier ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._cutter = tokenizer, TextSplitter(tokenizer)
        self._known: dict[int, array[int]] = {}

    def encode(self, text: str) -> Tokenized:
        pieces = [piece.encode() for piece in self._cutter.split(text)]
        digests = [*map(xxhash.xxh3_128_intdigest, pieces)]
        new = {d: p.decode() for d, p in zip(digests, pieces, strict=True) if d not in self._known}
        encoded = self.tokenizer.encode_each([*new.values()], add_special_tokens=False)
        self._known |= {digest: array("I", ids) for digest, ids in zip(new, encoded, strict=True)}
        parts = [self._known[digest] for digest in digests]
        ends = (itertools.accumulate(map(len, each), initial=0) for each in (parts, pieces))
        return Tokenized(b"".join(pieces), array("I", b"".join(parts)), [*zip(*ends, strict=True)])


class PromptTokenizer:
    def __init__(self, tokenizer: str | None, chat_template: str | None, notes: Notes) -> None:
        """Raises `StartupError`. With no `tokenizer`, each request's `model` may name one."""
        if chat_template is not None and not chat_template.strip():
            raise StartupError("The file of --chat-template is empty.")
        self._notes = notes
        self._chat_template = chat_template
        self._given = _Encoder(Tokenizer.load(tokenizer, chat_template)) if tokenizer else None
        self._by_model: dict[str, _Encoder | None] = {}

    def read(self, body: Body) -> Tokenized:
        """Raises `ApiError` if no engine could read it."""
        content = _prompt_of(body.fields) if body.path == ApiPath.COMPLETIONS else _chat_of(body)
        if isinstance(content, array):
            return Tokenized(b"", content)
        encoder = self._given or self._encoder_for(str(body.fields.get("model")))
        if isinstance(content, Chat):
            content = self._render(content, encoder)
        if encoder:
            return encoder.encode(content)
        data = content.encode()
        return Tokenized(data, array("I", data + bytes(-len(data) % TOKEN_BYTES)))

    def _render(self, chat: Chat, encoder: _Encoder | None) -> str:
        if not (encoder and encoder.tokenizer.has_chat_template):
            if encoder:
                self._notes[_NO_TEMPLATE] += 1
            return _plain(chat)
        if chat.tools and not encoder.tokenizer.prints_tools:
            self._notes[_NO_TOOLS] += 1
        return encoder.tokenizer.render(chat)

    def _encoder_for(self, model: str) -> _Encoder | None:
        if model not in self._by_model:
            self._by_model[model] = None
            try:
                if "/" in model or Path(model[:200]).is_dir():
                    self._by_model[model] = _Encoder(Tokenizer.load(model, self._chat_template))
            except StartupError:
                pass
            if not self._by_model[model]:
                self._notes[_NO_TOKENIZER] += 1
        return self._by_model[model]


def _prompt_of(fields: dict[str, Any]) -> "str | array[int]":
    prompt = fields["prompt"]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # as the gateway does
    try:
        content = prompt if isinstance(prompt, str) else array("I", prompt)
    except (TypeError, OverflowError):
        raise ApiError("`prompt` is neither text nor token ids") from None
    if not content:
        raise ApiError("`prompt` is empty")
    return content


def _chat_of(body: Body) -> Chat:
    try:
        fields = shapes.without_media(_TO_CHAT[body.path](body.fields))
    except (TypeError, LookupError, AttributeError) as error:
        if body.path == ApiPath.MESSAGES:
            read_fields(body.fields, _AnthropicRequest)  # which names the place, if it is there
        cause = "a message, a block or a tool is of the wrong type"
        if isinstance(error, KeyError):
            cause = f"a message or a block has no `{error.args[0]}`"
        raise ApiError(f"it is not a valid request to {body.path}: {cause}") from None
    return read_fields(fields, Chat)


def _plain(chat: Chat) -> str:
    """Without the closing brackets, so that the next turn starts with all of it."""
    return msgspec.json.encode(outline(chat)).decode().removesuffix("]]")

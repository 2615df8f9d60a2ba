"""Remembers the tokens of single words, so that new text is mostly look-ups.

A byte-level tokenizer never joins the two sides of a lone space. So the words that are not known
can be put side by side and tokenised in one call, and their tokens told apart by their lengths.
"""

import itertools
import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable
from typing import Any, Self, cast

from warmroute_core.chain import TOKEN_BYTES, pack
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.splitter import splits_into_words

_MAX_WORDS = 50_000
_MAX_WORD_CHARS = 64
_LONE_SPACE = re.compile(r" (?<=[!-~] )(?=[!-~])")
_NEIGHBOURS = "a", "A", "1", "234", ".", "(", "'s", "_", "/"
_LONE_OR_LEADING_SPACE = re.compile(rf"{_LONE_SPACE.pattern}| (?<=\n )(?=[A-Za-z])")
_LINE_ENDS = "\n", "a\n", "1\n", ".\n", "a\n\n", ".\n\n", "a \n", "a\r\n"


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        """The packed tokens of a word and the space before it."""
        self._openings: dict[str, bytes] = {}
        """Of a text's first word, which is mostly what a template puts before a message."""
        backend = tokenizer.backend
        added = backend.get_added_tokens_decoder()
        cuts_lines = _keeps_apart(backend, _LINE_ENDS, ("a", "A", "Ab")) and not any(
            "\n " in token.content for token in added.values()
        )
        self._first_gap = _LONE_OR_LEADING_SPACE if cuts_lines else _LONE_SPACE

    @classmethod
    def if_exact(cls, tokenizer: Tokenizer) -> Self | None:
        """None if this tokenizer could look across a space."""
        backend = tokenizer.backend
        if not splits_into_words(backend) or any(
            token.lstrip or token.rstrip or token.single_word or _is_spaced(token.content)
            for token in backend.get_added_tokens_decoder().values()
        ):
            return None
        return cls(tokenizer) if _keeps_apart(backend, _NEIGHBOURS, _NEIGHBOURS) else None

    def encode(self, text: str) -> bytes:
        """Gives its packed tokens."""
        if not (gap := self._first_gap.search(text)):
            return self._encode_opening(text)
        opening, rest = self._encode_opening(text[: gap.start()]), text[gap.end() :]
        # Every known word starts and ends visibly, so if all are known, all the spaces were lone.
        parts = list(map(self._known.get, rest.split(" ")))
        if all(parts):
            return opening + b"".join(cast("list[bytes]", parts))
        return opening + self._encode_words(rest)

    def _encode_opening(self, text: str) -> bytes:
        if (packed := self._openings.get(text)) is None:
            packed = self._encode_afresh(text)
            _remember(self._openings, text, packed)
        return packed

    def _encode_words(self, text: str) -> bytes:
        """With a space before it."""
        words = _LONE_SPACE.split(text)
        parts = list(map(self._known.get, words))
        if places := [at for at, part in enumerate(parts) if not part]:
            if not (found := self._encode_together([" " + words[at] for at in places])):
                return self._encode_afresh(" " + text)
            for at, part in zip(places, found, strict=True):
                parts[at] = part
                if "!" <= words[at][-1] <= "~":
                    _remember(self._known, words[at], part)
        return b"".join(cast("list[bytes]", parts))

    def _encode_afresh(self, text: str) -> bytes:
        return pack(self._tokenizer.encode(text, add_special_tokens=False))

    def _encode_together(self, texts: list[str]) -> list[bytes] | None:
        """None if the tokens do not spell the text byte for byte."""
        joined = "".join(texts)
        tokens = self._tokenizer.encode(joined, add_special_tokens=False)
        spellings = map(self._tokenizer.backend.id_to_token, tokens)  # a letter for each byte
        token_ends = [0, *itertools.accumulate(map(len, spellings))]
        text_ends = [0, *itertools.accumulate(map(len, map(str.encode, texts)))]
        if token_ends[-1] != text_ends[-1] or not unicodedata.is_normalized("NFC", joined):
            return None
        packed, cuts = pack(tokens), [TOKEN_BYTES * (bisect(token_ends, n) - 1) for n in text_ends]
        return [packed[start:end] for start, end in itertools.pairwise(cuts)]


def _remember(memory: dict[str, bytes], word: str, packed: bytes) -> None:
    if len(word) <= _MAX_WORD_CHARS:
        if len(memory) >= _MAX_WORDS:
            memory.clear()
        memory[word] = packed


def _keeps_apart(backend: Any, lefts: Iterable[str], rights: Iterable[str]) -> bool:
    """Whether a space between any two of these starts a word, and changes nothing before it."""

    def split(*texts: str) -> list[str]:
        return [word for each in texts for word, _ in backend.pre_tokenizer.pre_tokenize_str(each)]

    return all(split(f"{a} {b}") == split(a, f" {b}") for a, b in itertools.product(lefts, rights))


def _is_spaced(content: str) -> bool:
    """Whether an added token could hold a lone space. Some are just runs of spaces."""
    return " " in content and not (content.isspace() and len(content) > 1)

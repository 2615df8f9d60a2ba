"""Remembers the tokens of single words, so that new text is mostly look-ups.

A byte-level tokenizer never joins the two sides of a lone space. So the words that are not known
can be put side by side and tokenised in one call, and their tokens told apart by their lengths.
"""

import itertools
import re
import unicodedata
from bisect import bisect
from typing import Self, cast

from warmroute_core.chain import TOKEN_BYTES, pack
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.splitter import splits_into_words

_MAX_WORDS = 50_000
_MAX_WORD_CHARS = 64
_LONE_SPACE = re.compile(r" (?<=[!-~] )(?=[!-~])")
_NEIGHBOURS = "a", "A", "1", "234", ".", "(", "'s", "_", "/"


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        """The packed tokens of a word and the space before it."""
        self._openings: dict[str, bytes] = {}
        """Of a text's first word, which is mostly what a template puts before a message."""
        vocabulary = tokenizer.backend.get_vocab()
        self._token_bytes = [0] * (max(vocabulary.values()) + 1)
        for spelling, token in vocabulary.items():
            self._token_bytes[token] = len(spelling)

    @classmethod
    def if_exact(cls, tokenizer: Tokenizer) -> Self | None:
        """None if this tokenizer could look across a space."""
        backend = tokenizer.backend
        if not splits_into_words(backend) or any(
            token.lstrip or token.rstrip or token.single_word or _is_spaced(token.content)
            for token in backend.get_added_tokens_decoder().values()
        ):
            return None

        def split(*texts: str) -> list[str]:
            return [word for each in texts for word, _ in splitter.pre_tokenize_str(each)]

        splitter, pairs = backend.pre_tokenizer, itertools.product(_NEIGHBOURS, repeat=2)
        is_exact = all(split(f"{a} {b}") == split(a, f" {b}") for a, b in pairs)
        return cls(tokenizer) if is_exact else None

    def encode(self, text: str) -> bytes:
        """Gives its packed tokens."""
        first, *rest = _LONE_SPACE.split(text, 1)
        # Every known word starts and ends visibly, so if all are known, all the spaces were lone.
        words = rest[0].split(" ") if rest else []
        parts = list(map(self._known.get, words))
        if not all(parts):
            words = _LONE_SPACE.split(rest[0])
            parts = list(map(self._known.get, words))
        parts.insert(0, self._openings.get(first))
        if not all(parts):
            places = [at for at, part in enumerate(parts) if not part]
            texts = [" " + words[at - 1] if at else first for at in places]
            if not (found := self._encode_together(texts)):
                return pack(self._tokenizer.encode(text, add_special_tokens=False))
            for at, part in zip(places, found, strict=True):
                parts[at] = part
                memory, word = (self._known, words[at - 1]) if at else (self._openings, first)
                if len(memory) >= _MAX_WORDS:
                    memory.clear()
                if len(word) <= _MAX_WORD_CHARS and (not at or "!" <= word[-1] <= "~"):
                    memory[word] = part
        return b"".join(cast("list[bytes]", parts))

    def _encode_together(self, texts: list[str]) -> list[bytes] | None:
        """None if the tokens do not spell the text byte for byte."""
        joined = "".join(texts)
        tokens = self._tokenizer.encode(joined, add_special_tokens=False)
        token_ends = [0, *itertools.accumulate(map(self._token_bytes.__getitem__, tokens))]
        text_ends = [0, *itertools.accumulate(map(len, map(str.encode, texts)))]
        if token_ends[-1] != text_ends[-1] or not unicodedata.is_normalized("NFC", joined):
            return None
        packed, cuts = pack(tokens), [TOKEN_BYTES * (bisect(token_ends, n) - 1) for n in text_ends]
        return [packed[start:end] for start, end in itertools.pairwise(cuts)]


def _is_spaced(content: str) -> bool:
    """Whether an added token could hold a lone space. Some are just runs of spaces."""
    return " " in content and not (content.isspace() and len(content) > 1)

"""Places where a text can be cut so that its pieces tokenise just as the whole does.

A tokenizer finds its added tokens first, and then treats the stretches between them separately.
So a cut before one is safe, provided that nothing can change whether or where it is found.

A byte-level tokenizer also splits text into words before it looks anything up. So with one, a long
stretch can be cut between two plain words as well.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenizers.normalizers import NFC

from warmroute_core.tokenizer import Tokenizer

_MAX_MARKERS = 32
_PIECE_CHARS = 2048
_WORD_GAP = re.compile(r" (?<=[a-z] )(?=[a-z])")
_TOUCHES_WORD_GAP = re.compile(r"[a-z] [a-z]|^ ?[a-z]|[a-z] ?$")


class TextSplitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = list(tokenizer.backend.get_added_tokens_decoder().values())
        written = tokenizer.control_text
        markers = [
            token.content
            for token in added
            if token.content in written and _is_always_found(token, added)
        ]
        marker = "|".join(map(re.escape, markers[:_MAX_MARKERS])) or "(?!)"
        self._pattern = re.compile(f"(?:{marker})(?:\n(?:{marker}))?")
        """One turn's end and the next one's start get one cut, which halves a chat's pieces."""
        self._cuts_words = splits_into_words(tokenizer.backend) and not any(
            _TOUCHES_WORD_GAP.search(token.content) for token in added
        )

    def marker_from(self, text: str, start: int) -> int | None:
        """The first place from `start` on where a marker makes a cut safe."""
        return found.start() if (found := self._pattern.search(text, start)) else None

    def split(self, text: str, start: int = 0) -> Iterator[str]:
        """Pieces that join to `text`, from a safe cut on. Texts that start alike are cut alike."""
        cuts = map(re.Match.start, self._pattern.finditer(text, start))
        for end in itertools.chain(filter(start.__ne__, cuts), [len(text)]):
            while self._cuts_words and end - start > _PIECE_CHARS:
                if not (gap := _WORD_GAP.search(text, start + _PIECE_CHARS, end)):
                    break
                yield text[start : (start := gap.start())]
            yield text[start : (start := end)]


def splits_into_words(backend: Any) -> bool:
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    if splitter is None or (normalizer is not None and not isinstance(normalizer, NFC)):
        return False
    words = [word for word, _ in splitter.pre_tokenize_str("one of the words")]
    return words == ["one", "Ġof", "Ġthe", "Ġwords"]  # Ġ is how a space is spelled in bytes


def _is_always_found(token: Any, added: list[Any]) -> bool:
    marker: str = token.content
    if token.lstrip or token.single_word or token.normalized:
        return False
    if re.match(r"[\w\s]", marker):  # its neighbour's `single_word` or `rstrip` could notice a cut
        return False
    for other in added:
        content, at = other.content, int(other is token) - 1
        while (at := content.find(marker[0], at + 1)) >= 0:
            overlap = content[at : at + len(marker)]
            # Where both start at one place, the longer is found.
            if marker.startswith(overlap) and (at or len(content) > len(marker)):
                return False
    return True

"""From generated tokens to text that is safe to send: whole characters, and no stop string."""

import bisect
import re

from transformers.convert_slow_tokenizer import bytes_to_unicode

from warmroute_core.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MAX_PENDING_TOKENS, _CHARACTER_TOKENS = 32, 4
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    """Spells tokens as they read in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # SentencePiece drops the space that opens a text, so decode behind a token that is cut
        # off again. The prompt cannot serve as that: it may end in half a character.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_chars = len(tokenizer.decode(self._anchor, skip_special_tokens=False))
        self._bytes: dict[int, bytes] = {}

    def spell(self, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
        text = self.tokenizer.decode(self._anchor + tokens, skip_special_tokens=skip_special_tokens)
        return text[self._anchor_chars :]

    def bytes_of(self, token: int) -> bytes:
        """A token's UTF-8, which may be part of a character."""
        if (data := self._bytes.get(token)) is None:
            data = self._bytes[token] = self._find_bytes(token)
        return data

    def _find_bytes(self, token: int) -> bytes:
        text = self.spell([token])
        if _BROKEN not in text:
            return text.encode()
        piece = self.tokenizer.backend.id_to_token(token)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()


class Detokenizer:
    """Text for one token at a time. A character that the last token leaves unfinished is lost."""

    def __init__(
        self, vocabulary: Vocabulary, *, opens_text: bool, skip_special_tokens: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._opens_text = opens_text
        self._skip_special_tokens = skip_special_tokens
        self._pending: list[int] = []
        self._sent_chars = self._held_broken = 0

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._spell_pending()
        whole = text.rstrip(_BROKEN)
        new = whole[self._sent_chars :]
        self._sent_chars += len(new)
        if new:
            new, self._held_broken = _BROKEN * self._held_broken + new, 0
        if len(whole) == len(text) and (text or not self._opens_text):
            self._pending, self._sent_chars, self._opens_text = [], 0, False
        elif len(self._pending) == _MAX_PENDING_TOKENS:
            self._held_broken += len(text[self._sent_chars : -1])
            self._shorten_pending()
        return new

    def _shorten_pending(self) -> None:
        """Or each token would spell them all again. Only the last character can still change.

        The first is kept too, since with some tokenizers one bad byte spoils all that follow it.
        """
        spell, skips = self._vocabulary.spell, self._skip_special_tokens
        self._pending = [each for each in self._pending if spell([each], skip_special_tokens=skips)]
        del self._pending[_CHARACTER_TOKENS:-_CHARACTER_TOKENS]
        self._sent_chars = len(self._spell_pending().removesuffix(_BROKEN))

    def _spell_pending(self) -> str:
        spell = self._vocabulary.tokenizer.decode if self._opens_text else self._vocabulary.spell
        return spell(self._pending, skip_special_tokens=self._skip_special_tokens)


class StopChecker:
    """Holds back text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: tuple[str, ...], *, include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def add(self, new: str) -> str:
        """The text that can now be sent. Sets `found` when a stop string is complete."""
        text = self._held + new
        matches = [
            (at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = 0 if self._stops else len(text)
        while safe < len(text) and not self._begins_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

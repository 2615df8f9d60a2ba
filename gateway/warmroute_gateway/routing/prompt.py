"""A prompt as keys, and what an answer says that it cost."""

from typing import NamedTuple

import msgspec

from warmroute_core.scope import Scope

MAX_TEXT_BYTES = 2**20


class Prompt(NamedTuple):
    scope: Scope
    keys: list[int]
    """One for each full block."""
    length: int
    """In tokens."""
    exact: bool = True
    """Whether these are the engine's own tokens. If not, its events say nothing about them."""
    by_text: bool = False
    """Whether its "tokens" are chunks of text, so that even its length is a guess."""
    cuts: tuple[int, ...] = ()
    """The last few positions at which its text was cut. A chat's messages end at such places."""
    trial_length: int | None = None
    """As counted by a tokenizer that is not being relied on."""
    text: bytes = b""
    """As rendered, up to `MAX_TEXT_BYTES`. It is kept to find where prompts part."""
    text_bytes: int = 0
    """Of the whole text."""
    recalled_bytes: int = 0
    """How much of it had been tokenised before, behind the same prefix."""


class Usage(msgspec.Struct, frozen=True):
    """What an answer says of itself."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    """None if the engine does not say, which is not zero."""

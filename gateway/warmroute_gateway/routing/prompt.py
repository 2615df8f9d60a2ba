"""A request, as routing sees it."""

from typing import NamedTuple

import msgspec

from warmroute_core.scope import Scope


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


class Usage(msgspec.Struct, frozen=True):
    """What an answer says of itself."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    """None if the engine does not say, which is not zero."""

"""A request, as routing sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from warmroute_core.scope import Scope


class Prompt(NamedTuple):
    scope: Scope
    keys: list[int]
    """One for each full block."""
    length: int
    """In tokens."""
    exact: bool = True
    """Whether these are the engine's own tokens. If not, its events say nothing about them."""
    cuts: tuple[int, ...] = ()
    """The positions of its last few special tokens, where a chat's messages end."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What an answer says of itself."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    """None if the engine does not say, which is not zero."""

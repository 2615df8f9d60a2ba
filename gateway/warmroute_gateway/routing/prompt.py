"""A request, as routing sees it."""

from dataclasses import dataclass

from warmroute_core.scope import Scope


@dataclass(frozen=True, slots=True)
class Prompt:
    scope: Scope
    keys: list[int]
    """One for each full block."""
    length: int
    """In tokens."""
    exact: bool = True
    """False when the keys stand for chunks of text. Events say nothing about those."""
    max_tokens: int | None = None

"""A trace. Its prompts form a tree, so what they share is stored once and found at once."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from warmroute_core.scope import Scope

ASSUMED_OUTPUT_TOKENS = 200


class ApiPath(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    MESSAGES = "/v1/messages"
    RESPONSES = "/v1/responses"


class TraceError(Exception):
    """A trace cannot be read. The message says where and why."""


@dataclass(eq=False, slots=True)
class TokenSpan:
    """A node of the tree: tokens that all prompts through it have, after its parent's end."""

    parent: "TokenSpan | None" = field(default=None, repr=False)
    end: int = 0

    @property
    def start(self) -> int:
        return self.parent.end if self.parent else 0

    def then(self, tokens: int) -> "TokenSpan":
        """A new branch, which no other prompt has so far."""
        return TokenSpan(self, self.end + tokens)

    def path(self) -> list["TokenSpan"]:
        """From the prompt's start, without the empty root."""
        spans, span = [], self
        while span.parent:
            spans.append(span)
            span = span.parent
        return spans[::-1]


class Body(NamedTuple):
    """A request as its client sent it."""

    path: ApiPath
    fields: dict[str, Any]


@dataclass(slots=True)
class TraceRequest:
    time_s: float
    prompt: TokenSpan
    output_tokens: int
    scope: Scope
    tenant: str | None = None
    session: object = None
    """If it has one, it waits for the answer before it in that session."""
    cached_tokens: int | None = None
    """As recorded."""
    body: Body | None = None


@dataclass(slots=True)
class PromptDivergence:
    """A place at which prompts diverge, although later text is the same."""

    field: str
    offset: int | None = None
    prompts: int = 0
    tokens: int = 0


@dataclass(slots=True)
class Trace:
    name: str
    requests: list[TraceRequest]
    """By time, the first at zero."""
    block_size: int = 1
    """How finely it tells what prompts share."""
    divergences: list[PromptDivergence] | None = None
    """None if it has no text."""
    notes: list[str] = field(default_factory=list)

    def nearest_block_size(self, wanted: int) -> int:
        """Rounded up to one for which it can tell what is shared."""
        return -(-wanted // self.block_size) * self.block_size

    def summary(self) -> dict[str, Any]:
        return {
            "trace": self.name,
            "requests": len(self.requests),
            "duration_s": self.requests[-1].time_s,
            "prompt_tokens": sum(each.prompt.end for each in self.requests),
            "output_tokens": sum(each.output_tokens for each in self.requests),
        }

    def recorded_hit_rate(self) -> float | None:
        known = [each for each in self.requests if each.cached_tokens is not None]
        tokens = sum(each.prompt.end for each in known)
        return sum(each.cached_tokens or 0 for each in known) / tokens if tokens else None

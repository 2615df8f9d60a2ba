"""One request's standing with the router, from its arrival until it is sent."""

from dataclasses import dataclass, field

from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Dispatch, Target


@dataclass(eq=False, slots=True)
class Ticket:
    prompt: Prompt
    arrival_s: float
    streamed: bool = False
    sequences: int = 1
    max_tokens: int | None = None
    size_bytes: int = 0
    session: str | None = None
    """The client's hint, if it gave one."""
    variants: dict[str, Prompt] | None = None
    """For dialects that turn this request into other tokens."""
    only: Target | None = None
    avoid: list[Target] = field(default_factory=list)

    seen_tokens: int = 0
    """The length of its longest prefix that has been asked for lately."""
    reserve_tokens: int = 0
    """KV to set aside for its answers."""
    dispatch: Dispatch | None = None
    """The router's answer. It stays None if no replica can take the request."""
    awaited: Target | None = None
    """While it is held: the replica that it is waiting for."""
    rank: float = 0.0
    review_s: float = 0.0
    """When its choice is next due to be made again."""

    def was_evicted(self, cached_tokens: int) -> bool:
        """Whether much of it was asked for lately, beyond the most that any replica has."""
        return self.seen_tokens - cached_tokens > self.prompt.length / 4

    def prompt_for(self, target: Target) -> Prompt:
        return self.variants.get(target.dialect, self.prompt) if self.variants else self.prompt

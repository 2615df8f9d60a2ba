"""One request's standing with the router, from its arrival until it is sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmroute_gateway.routing.endpoint import Capability, Endpoint, Leg
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.recent import Placement


@dataclass(eq=False, slots=True)
class Flow:
    """A tenant's claim on a busy fleet."""

    weight: float = 1.0


@dataclass(eq=False, slots=True)
class Ticket:
    prompt: Prompt
    arrival_s: float
    streamed: bool = False
    sequences: int = 1
    max_tokens: int | None = None
    may_end_sooner: bool = False
    """Whether a replica takes a `max_tokens` for which it has no room."""
    priority: int = 0
    """The lowest goes first, where the replica itself has that policy."""
    size_bytes: int = 0
    session: str | None = None
    """The client's hint, if it gave one."""
    variants: dict[str, Prompt] | None = None
    """For dialects that turn this request into other tokens."""
    flow: Flow | None = None
    needs: Capability | None = None
    only: Endpoint | None = None
    avoid: list[Endpoint] = field(default_factory=list)

    placement: Placement | None = None
    """Once its arrival has been counted. A retry is submitted again."""
    seen_tokens: int = 0
    """The length of its longest prefix that has been asked for lately."""
    previous: Placement | None = None
    """The latest request that had that prefix."""
    matches: tuple[Sequence[Endpoint], list[int]] = ((), [])
    """The replicas that it was last weighed for, and the tokens that each had cached."""
    new_tokens: int = 0
    """What its best replica would have to compute."""
    reserve_tokens: int = 0
    """KV to set aside for its answers."""
    leg: Leg | None = None
    """The router's answer. It stays None if no replica can take the request."""
    awaited: Endpoint | None = None
    """While it is held: the replica that it is waiting for."""
    rank: tuple[int, float] = (0, 0.0)
    review_s: float = 0.0
    """When its choice is next due to be made again."""

    @property
    def best_cached_tokens(self) -> int:
        return max(self.matches[1], default=0)

    @property
    def computed_tokens(self) -> int:
        """Of `seen_tokens`, leaving out what only a refused, abandoned or held request had."""
        return min(self.seen_tokens, self.previous.reach_tokens) if self.previous else 0

    def note_unserved(self) -> None:
        if self.placement:
            self.placement.reach_tokens = self.computed_tokens

    def was_evicted(self, cached_tokens: int) -> bool:
        """Whether much of it was asked for lately, beyond the most that any replica has."""
        return self.seen_tokens - cached_tokens > self.prompt.length / 4

    def match(self, endpoints: Sequence[Endpoint], now_s: float) -> list[int]:
        """The tokens that each has cached."""
        hits = [each.index.cached_tokens(self.prompt_for(each), now_s) for each in endpoints]
        self.matches = endpoints, hits
        return hits

    def prompt_for(self, endpoint: Endpoint) -> Prompt:
        return self.variants.get(endpoint.dialect, self.prompt) if self.variants else self.prompt

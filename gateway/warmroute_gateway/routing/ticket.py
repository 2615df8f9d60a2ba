"""One request's standing with the router, from its arrival until it is sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmroute_gateway.routing.ghost import Visit
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Ability, Dispatch, Target


@dataclass(eq=False, slots=True)
class Share:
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
    share: Share | None = None
    needs: Ability | None = None
    only: Target | None = None
    avoid: list[Target] = field(default_factory=list)

    visit: Visit | None = None
    """Once its arrival has been counted. A retry is submitted again."""
    seen_tokens: int = 0
    """The length of its longest prefix that has been asked for lately."""
    earlier_visit: Visit | None = None
    """The latest request that had that prefix."""
    matches: tuple[Sequence[Target], list[int]] = ((), [])
    """The replicas that it was last weighed for, and the tokens that each had cached."""
    new_tokens: int = 0
    """What its best replica would have to compute."""
    reserve_tokens: int = 0
    """KV to set aside for its answers."""
    dispatch: Dispatch | None = None
    """The router's answer. It stays None if no replica can take the request."""
    awaited: Target | None = None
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
        return min(self.seen_tokens, self.earlier_visit.reach_tokens) if self.earlier_visit else 0

    def note_unserved(self) -> None:
        if self.visit:
            self.visit.reach_tokens = self.computed_tokens

    def was_evicted(self, cached_tokens: int) -> bool:
        """Whether much of it was asked for lately, beyond the most that any replica has."""
        return self.seen_tokens - cached_tokens > self.prompt.length / 4

    def match(self, targets: Sequence[Target], now_s: float) -> list[int]:
        """The tokens that each has cached."""
        hits = [each.index.cached_tokens(self.prompt_for(each), now_s) for each in targets]
        self.matches = targets, hits
        return hits

    def prompt_for(self, target: Target) -> Prompt:
        return self.variants.get(target.dialect, self.prompt) if self.variants else self.prompt

"""The plain policies, which look at one thing each and hold nothing.

Each gives a replica's score. The lowest wins, and a tie goes to the one chosen longest ago.
"""

from collections.abc import Callable

from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.prompt import Prompt

Score = Callable[[Prompt, Endpoint, float], tuple[int, ...]]


def _longest_prefix(prompt: Prompt, endpoint: Endpoint, now_s: float) -> tuple[int, ...]:
    return -endpoint.index.cached_tokens(prompt, now_s), *least_loaded(prompt, endpoint, now_s)


def least_loaded(prompt: Prompt, endpoint: Endpoint, now_s: float) -> tuple[int, ...]:
    return (endpoint.sequences + endpoint.foreign_sequences,)


def _round_robin(prompt: Prompt, endpoint: Endpoint, now_s: float) -> tuple[int, ...]:
    return ()


PLAIN_POLICIES: dict[str, Score] = {
    "longest-prefix": _longest_prefix,
    "least-loaded": least_loaded,
    "round-robin": _round_robin,
}
POLICIES = ["auto", *PLAIN_POLICIES]

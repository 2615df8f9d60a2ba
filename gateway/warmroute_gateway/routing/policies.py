"""The plain policies, which look at one thing each and hold nothing.

Each gives a replica's score. The lowest wins, and a tie goes to the one chosen longest ago.
"""

from collections.abc import Callable

from warmroute_gateway.routing.endpoint import Endpoint

Score = Callable[[Endpoint, int], tuple[int, ...]]


def _longest_prefix(endpoint: Endpoint, cached_tokens: int) -> tuple[int, ...]:
    return -cached_tokens, *least_loaded(endpoint, cached_tokens)


def least_loaded(endpoint: Endpoint, cached_tokens: int) -> tuple[int, ...]:
    return (endpoint.all_sequences,)


def _round_robin(endpoint: Endpoint, cached_tokens: int) -> tuple[int, ...]:
    return ()


PLAIN_POLICIES: dict[str, Score] = {
    "longest-prefix": _longest_prefix,
    "least-loaded": least_loaded,
    "round-robin": _round_robin,
}
POLICIES = ["auto", *PLAIN_POLICIES]

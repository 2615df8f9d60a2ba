"""The plain policies, which look at one thing each and hold nothing.

Each gives a replica's score. The lowest wins, and a tie goes to the one chosen longest ago.
"""

from collections.abc import Callable

from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.target import Target

Score = Callable[[Prompt, Target, float], tuple[int, ...]]


def _longest_prefix(prompt: Prompt, target: Target, now_s: float) -> tuple[int, ...]:
    return -target.index.cached_tokens(prompt, now_s), *least_loaded(prompt, target, now_s)


def least_loaded(prompt: Prompt, target: Target, now_s: float) -> tuple[int, ...]:
    return (target.sequences + target.foreign_sequences,)


def _round_robin(prompt: Prompt, target: Target, now_s: float) -> tuple[int, ...]:
    return ()


PLAIN_POLICIES: dict[str, Score] = {
    "longest-prefix": _longest_prefix,
    "least-loaded": least_loaded,
    "round-robin": _round_robin,
}
POLICIES = ["auto", *PLAIN_POLICIES]

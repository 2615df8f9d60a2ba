"""The orders in which prompts are computed. A lower score goes first, then an earlier arrival."""

from collections.abc import Callable

from warmroute_replica.engine.sequence import Sequence

AGEING = 0.05
"""Of a step's budget: the tokens that a sequence is forgiven for each step since it came."""

Score = Callable[[Sequence, int, int], float]
"""From a sequence, its tokens that need no computing, and a step's budget."""


def _cheapest(sequence: Sequence, done_tokens: int, step_tokens: int) -> float:
    return len(sequence.tokens) - done_tokens + AGEING * step_tokens * sequence.arrival_step


SCHEDULING_POLICIES: dict[str, Score] = {
    "cheapest": _cheapest,
    "fcfs": lambda sequence, done_tokens, step_tokens: 0,
    "lpm": lambda sequence, done_tokens, step_tokens: -done_tokens,
    "priority": lambda sequence, done_tokens, step_tokens: sequence.priority,
}

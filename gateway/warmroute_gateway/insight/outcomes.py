"""What became of each token of a prompt: served from a cache, or missed, and why."""

from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.routing.target import Dispatch
from warmroute_gateway.routing.ticket import Ticket


def divide_prompt(ticket: Ticket, dispatch: Dispatch, usage: Usage | None) -> dict[str, int]:
    """In the engine's tokens. The parts add up to the prompt."""
    length = dispatch.prompt.length
    total = usage.prompt_tokens if usage and usage.prompt_tokens else length
    scale = total / length if dispatch.prompt.by_text else 1
    predicted = int(dispatch.cached_tokens * scale)
    reported = usage.cached_tokens if usage else None
    reaches = (
        ("assumed_cached", predicted) if reported is None else ("cached", reported),
        ("mispredicted", predicted),
        ("routed_away", int(ticket.best_cached_tokens * scale)),
        ("evicted", int(ticket.seen_tokens * scale)),
        ("new", total),
    )
    outcomes, covered = {}, 0
    for outcome, reach in reaches:
        outcomes[outcome] = max(0, min(reach, total) - covered)
        covered += outcomes[outcome]
    return outcomes

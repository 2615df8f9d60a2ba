"""Which replicas can take a request at all."""

import math

from warmroute_gateway.routing.target import Target
from warmroute_gateway.routing.ticket import Ticket


def able_to_serve(ticket: Ticket, targets: list[Target]) -> list[Target]:
    adapter = ticket.prompt.scope.adapter
    able = [
        target
        for target in ([ticket.only] if ticket.only else targets)
        if target.healthy
        and target not in ticket.avoid
        and (ticket.needs is None or ticket.needs in target.abilities)
        and (adapter is None or adapter in target.adapters)
    ]
    # A prompt that fits nowhere goes to the roomiest, which says so in its own words.
    limits = [target.max_model_len or math.inf for target in able]
    needed: float = ticket.prompt.length + (ticket.max_tokens or 1)
    if not limits or needed <= min(limits):
        return able
    needed = min(needed, max(limits))
    return [target for target, limit in zip(able, limits, strict=True) if limit >= needed]


def is_too_long(ticket: Ticket, target: Target) -> bool:
    """If so, the replica will refuse it, and that need not wait."""
    prompt = ticket.prompt_for(target)
    needed = prompt.length + (1 if ticket.may_end_sooner else ticket.max_tokens or 1)
    return not prompt.by_text and needed > (target.max_model_len or math.inf)

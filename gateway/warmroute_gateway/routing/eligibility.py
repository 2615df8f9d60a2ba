"""Which replicas can take a request at all."""

import math

from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.request import Ticket


def able_to_serve(ticket: Ticket, endpoints: list[Endpoint]) -> list[Endpoint]:
    adapter = ticket.prompt.scope.adapter
    able = [
        endpoint
        for endpoint in ([ticket.only] if ticket.only else endpoints)
        if endpoint.healthy
        and endpoint not in ticket.avoid
        and (ticket.needs is None or ticket.needs in endpoint.capabilities)
        and (adapter is None or adapter in endpoint.adapters)
    ]
    # A prompt that fits nowhere goes to the roomiest, which says so in its own words.
    limits = [endpoint.max_model_len or math.inf for endpoint in able]
    needed: float = ticket.prompt.length + (ticket.max_tokens or 1)
    if not limits or needed <= min(limits):
        return able
    needed = min(needed, max(limits))
    return [endpoint for endpoint, limit in zip(able, limits, strict=True) if limit >= needed]


def is_too_long(ticket: Ticket, endpoint: Endpoint) -> bool:
    """If so, the replica will refuse it, and that need not wait."""
    prompt = ticket.prompt_for(endpoint)
    needed = prompt.length + (1 if ticket.may_end_sooner else ticket.max_tokens or 1)
    return not prompt.by_text and needed > (endpoint.max_model_len or math.inf)

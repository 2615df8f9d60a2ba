"""What the router answers."""

from typing import NamedTuple

from warmroute_gateway.routing.endpoint import Endpoint, Leg

Candidates = dict[Endpoint, int]
"""The endpoints that a request may go to, each with the tokens of its prompt cached there."""


class Plan(NamedTuple):
    """Where a request goes. Its leg already counts as load, so whoever gets it must release it."""

    leg: Leg
    candidates: Candidates

"""Shares a busy fleet among tenants by weight: start-time fair queueing over the held requests."""

from collections import Counter

from warmroute_gateway.routing.request import Flow, Ticket


class Fairness:
    """Counts what each tenant is served while anyone waits. Idle time earns no credit."""

    def __init__(self) -> None:
        self._served: dict[Flow | None, float] = {}
        """In tokens, over its weight."""
        self._held: Counter[Flow | None] = Counter()
        self._held_bytes: Counter[Flow | None] = Counter()

    @property
    def is_contested(self) -> bool:
        return len(self._held) > 1

    def enter(self, ticket: Ticket) -> None:
        flow = ticket.flow
        if flow not in self._held:
            level = min((self._served[each] for each in self._held), default=0.0)
            self._served[flow] = max(self._served.get(flow, 0.0), level)
        self._held[flow] += 1
        self._held_bytes[flow] += ticket.size_bytes

    def leave(self, ticket: Ticket) -> None:
        flow = ticket.flow
        self._held[flow] -= 1
        self._held_bytes[flow] -= ticket.size_bytes
        if not self._held[flow]:
            del self._held[flow], self._held_bytes[flow]
        if not self._held:
            self._served.clear()

    def charge(self, ticket: Ticket) -> None:
        """It has been sent."""
        if ticket.flow in self._served:
            self._served[ticket.flow] += _cost(ticket)

    def in_turn(self, tickets: list[Ticket]) -> list[Ticket]:
        """Interleave the tenants, and keep the order within each."""
        served, turns = dict(self._served), {}
        for ticket in tickets:
            turns[ticket] = served[ticket.flow], self._held[ticket.flow]
            served[ticket.flow] += _cost(ticket)
        return sorted(tickets, key=turns.__getitem__)

    def greediest(self) -> Flow | None:
        """Who has the most bytes held, for its weight."""
        return max(self._held, key=lambda flow: self._held_bytes[flow] / _weight(flow))


def _cost(ticket: Ticket) -> float:
    return (ticket.new_tokens + ticket.reserve_tokens) / _weight(ticket.flow)


def _weight(flow: Flow | None) -> float:
    return flow.weight if flow else 1.0

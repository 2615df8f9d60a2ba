"""Shares a busy fleet among tenants by weight: start-time fair queueing over the held requests."""

from collections import Counter

from warmroute_gateway.routing.ticket import Share, Ticket


class Fairness:
    """Counts what each tenant is served while anyone waits. Idle time earns no credit."""

    def __init__(self) -> None:
        self._served: dict[Share | None, float] = {}
        """In tokens, over its weight."""
        self._held: Counter[Share | None] = Counter()
        self._held_bytes: Counter[Share | None] = Counter()

    @property
    def is_contested(self) -> bool:
        return len(self._held) > 1

    def enter(self, ticket: Ticket) -> None:
        share = ticket.share
        if share not in self._held:
            level = min((self._served[each] for each in self._held), default=0.0)
            self._served[share] = max(self._served.get(share, 0.0), level)
        self._held[share] += 1
        self._held_bytes[share] += ticket.size_bytes

    def leave(self, ticket: Ticket) -> None:
        share = ticket.share
        self._held[share] -= 1
        self._held_bytes[share] -= ticket.size_bytes
        if not self._held[share]:
            del self._held[share], self._held_bytes[share]
        if not self._held:
            self._served.clear()

    def charge(self, ticket: Ticket) -> None:
        """It has been sent."""
        if ticket.share in self._served:
            self._served[ticket.share] += _cost(ticket)

    def in_turn(self, tickets: list[Ticket]) -> list[Ticket]:
        """Interleave the tenants, and keep the order within each."""
        served, turns = dict(self._served), {}
        for ticket in tickets:
            turns[ticket] = served[ticket.share], self._held[ticket.share]
            served[ticket.share] += _cost(ticket)
        return sorted(tickets, key=turns.__getitem__)

    def greediest(self) -> Share | None:
        """Who has the most bytes held, for its weight."""
        return max(self._held, key=lambda share: self._held_bytes[share] / _weight(share))


def _cost(ticket: Ticket) -> float:
    return (ticket.new_tokens + ticket.reserve_tokens) / _weight(ticket.share)


def _weight(share: Share | None) -> float:
    return share.weight if share else 1.0

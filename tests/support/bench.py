"""A router with no sockets, and a clock of our own."""

from collections import Counter

from warmroute_core.chain import HashChain, pack
from warmroute_core.scope import Scope
from warmroute_gateway.routing.prompt import Prompt, Usage
from warmroute_gateway.routing.router import Router
from warmroute_gateway.routing.speed import depth_sum
from warmroute_gateway.routing.ticket import Ticket


class Bench:
    def __init__(self, replicas=3, policy="auto", capacity=100_000, adapters=()):
        self.chain, self.now_s = HashChain(16, seed=0), 0.0
        self.router = Router("m", self.chain, policy)
        self.targets = [self.router.add_target(f"r{index}") for index in range(replicas)]
        for target in self.targets:
            target.pool_tokens, target.adapters = capacity, adapters
            target.take_gauges(None)

    def teach(self, token_s=1e-3, fixed_s=0.01):
        """Make the speeds known."""
        for tokens in (10, 100, 1000, 3000) * 10:
            self.router.speed.learn(tokens, depth_sum(0, tokens), fixed_s + token_s * tokens)
        return self

    def prompt(self, ids, adapter=None, salt=None):
        scope = Scope("m", adapter, salt)
        return Prompt(scope, self.chain.extend(self.chain.start(scope), pack(ids))[0], len(ids))

    def submit(self, ids, adapter=None, salt=None, streamed=True, **fields):
        self.now_s += 0.001
        ticket = Ticket(self.prompt(ids, adapter, salt), self.now_s, streamed, **fields)
        self.router.submit(ticket, self.now_s)
        return ticket

    def send(self, ids, **fields):
        ticket = self.submit(ids, **fields)
        assert not ticket.awaited, "it was held"
        return ticket.dispatch

    def finish(self, dispatch, served=True, cached=None):
        self.now_s += 1
        usage = Usage(dispatch.prompt.length, 1, cached)
        dispatch.target.end(dispatch, self.now_s, served=served, usage=usage)
        return dispatch

    def ask(self, ids, **fields):
        return self.finish(self.send(ids, **fields))

    def predicted(self, ids):
        return self.targets[0].index.cached_tokens(self.prompt(ids), self.now_s)


def spread(dispatches):
    return sorted(Counter(dispatch.target for dispatch in dispatches).values())

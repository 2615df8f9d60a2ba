"""A router with no sockets, and a clock of our own."""

from collections import Counter

from warmroute_core.chain import HashChain, pack
from warmroute_core.scope import Scope
from warmroute_gateway.routing.prompt import Prompt, Usage
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router
from warmroute_gateway.routing.speed import depth_sum


class Bench:
    def __init__(self, replicas=3, policy="auto", capacity=100_000, adapters=()):
        self.chain, self.now_s = HashChain(16, seed=0), 0.0
        self.router = Router("m", self.chain, policy)
        self.endpoints = [self.router.add_endpoint(f"r{index}") for index in range(replicas)]
        for endpoint in self.endpoints:
            endpoint.pool_tokens, endpoint.replica.adapters = capacity, adapters
            endpoint.take_gauges(None)

    def teach(self, token_s=1e-3, fixed_s=0.01):
        """Make the speeds known."""
        for tokens in (10, 100, 1000, 3000) * 10:
            self.router.speed.learn(tokens, depth_sum(0, tokens), fixed_s + token_s * tokens)
        return self

    def set_speed(self, token_s=1e-3):
        """As `teach`, but exactly and with no fixed part, for figures worked out by hand."""
        self.router.speed.token_s, self.router.speed.is_known = token_s, True
        return self

    def prompt(self, ids, adapter=None, salt=None):
        scope = Scope("m", adapter, salt)
        return Prompt(scope, self.chain.extend(self.chain.start(scope), pack(ids))[0], len(ids))

    def request(self, ids, adapter=None, salt=None, streamed=True, waited_s=0, **fields):
        prompt = self.prompt(ids, adapter, salt)
        return RouteRequest(prompt, self.now_s - waited_s, streamed, **fields)

    def preview(self, ids, **fields):
        return self.router.preview(self.request(ids, **fields), self.now_s)

    def route(self, ids, **fields):
        self.now_s += 0.001
        if "pinned_to" in fields:
            fields["pinned_to"] = fields["pinned_to"].name
        return self.router.route(self.request(ids, **fields), self.now_s)

    def hold(self, ids, **fields):
        """Route a request that must be held, and give its entry in the queue."""
        entry = self.route(ids, **fields)
        assert isinstance(entry, QueueEntry), "it was not held"
        return entry

    def send(self, ids, **fields):
        """Route a request that must not be held, and give its leg if it can be served."""
        plan = self.route(ids, **fields)
        assert not isinstance(plan, QueueEntry), "it was held"
        return plan and plan.leg

    def decode(self, ids, **fields):
        """Send a request, and leave it running with its prefill done."""
        leg = self.send(ids, **fields)
        leg.endpoint.first_token(leg, self.now_s)
        return leg

    def finish(self, leg, was_prefilled=True, cached=None):
        self.now_s += 1
        usage = Usage(leg.prompt.length, 1, cached)
        leg.endpoint.release(leg, self.now_s, was_prefilled=was_prefilled, usage=usage)
        return leg

    def ask(self, ids, **fields):
        return self.finish(self.send(ids, **fields))

    def predicted(self, ids, **scope):
        return self.endpoints[0].index.cached_tokens(self.prompt(ids, **scope), self.now_s)


def spread(legs):
    return sorted(Counter(leg.endpoint for leg in legs).values())

"""When an endpoint should fetch a prefix from a peer, and not compute it."""

from typing import NamedTuple

from warmroute_gateway.routing.endpoint import Candidates, Endpoint, Pull
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.speed import PrefillSpeed

LEAST_TOKENS = 64
SLACK_KV_SHARE = 0.5
"""With more of a fleet's pools in use, pulls cost more in evictions and waits than they gain."""


class Holder(NamedTuple):
    """The endpoint that can give the most of a prompt."""

    endpoint: Endpoint
    tokens: int

    def pull_to(self, endpoint: Endpoint, cached_tokens: int, speed: PrefillSpeed) -> Pull | None:
        """None unless that is quicker than computing it."""
        peer, tokens = self
        # A replica that refuses us its events has another secret, and would ignore the peer.
        is_able = endpoint.index.is_subscribed and endpoint.replica.kv.matches(peer.replica.kv)
        if tokens - cached_tokens < LEAST_TOKENS or not is_able:
            return None
        if endpoint.transfer_s(tokens - cached_tokens) >= speed.prefill_s(cached_tokens, tokens):
            return None
        return Pull(peer.name, peer.replica.url, tokens)


class HolderFinder:
    def __init__(self, prefill_endpoints: list[Endpoint]) -> None:
        self.is_on = False
        """From when the fleet first has a replica that pulls."""
        self.leaving: list[Endpoint] = []
        """They take no requests, and can still be read."""
        self._prefill_endpoints = prefill_endpoints

    def find(self, prompt: Prompt, candidates: Candidates, now_s: float) -> Holder | None:
        if not (self.is_on and prompt.exact):
            return None
        warmest = max(candidates, key=candidates.__getitem__)
        known = [warmest] if candidates[warmest] >= LEAST_TOKENS else []
        known += self._prefill_endpoints
        known = known if known and _has_slack(candidates) else []
        best = None
        for endpoint in (*(e for e in known if e.healthy and e.index.trusts_events), *self.leaving):
            if endpoint.replica.kv.pulls:
                tokens = endpoint.index.lendable_tokens(prompt, now_s)
                if tokens >= (best.tokens + 1 if best else LEAST_TOKENS):
                    best = Holder(endpoint, tokens)
        return best


def _has_slack(endpoints: Candidates) -> bool:
    in_use = sum([each.own_kv_tokens() + each.foreign_tokens for each in endpoints])
    return in_use < SLACK_KV_SHARE * sum([each.index.capacity_tokens for each in endpoints])

"""Whether replicas would gain from keeping what they evict in host memory, and how much."""

from collections import Counter

from warmroute_core.events import Tier
from warmroute_gateway.fleet.live_endpoint import LiveEndpoint
from warmroute_gateway.monitoring.outcomes import HITS

_WORTH_SAYING = 0.02
"""Of all prompt tokens."""


def host_tier_advice(endpoints: list[LiveEndpoint], outcomes: Counter[str]) -> str | None:
    """`outcomes` are of their model's recent prompts. None if there is little to gain."""
    lacking = [each for each in endpoints if not has_host_tier(each)]
    flags = dict.fromkeys(filter(None, (each.replica.dialect.host_tier_flag for each in lacking)))
    tokens, evicted = outcomes.total(), outcomes["evicted"]
    if not flags or evicted <= _WORTH_SAYING * tokens:
        return None
    hits = sum(outcomes[each] for each in HITS)
    return (
        f"A host tier could raise the hit rate from {hits / tokens:.0%} to as much as "
        f"{(hits + evicted) / tokens:.0%}, and save {evicted / (tokens - hits):.0%} of the "
        f"prefill. Turn it on with {' or '.join(flags)}."
    )


def has_host_tier(endpoint: LiveEndpoint) -> bool:
    has_hits = endpoint.totals is not None and endpoint.totals.tier_hits.get(Tier.HOST, 0) > 0
    index = endpoint.index
    return has_hits or Tier.HOST in index.reads_tier or Tier.HOST in index.announced.lower

"""The cost of sending a request to an endpoint: a sum of named terms, each in seconds.

A term is never negative and changes nothing. `/explain` shows each under its function's name. The
weights were found by random search on modelled fleets, and the results are flat near them.
"""

import itertools
from dataclasses import dataclass, field

from warmroute_core.events import Tier
from warmroute_gateway.routing.endpoint import Candidates, Endpoint
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.tier_speed import TokensByTier
from warmroute_gateway.routing.traffic import TrafficStats

PREFILL_WEIGHT = 4.0
PULL_WEIGHT = 4.0
STALL_WEIGHT = 0.08
"""Of its prefill, for each running request that it holds up, if this traffic reused everything."""
DECODE_WEIGHT = 0.04
"""In tokens of prefill, for each token of context that batch-mates make each other wait for."""
OVERFLOW_WEIGHT = 0.6
"""In tokens of prefill, for each token of KV that would have to be freed first."""
IMPATIENCE_WEIGHT = 0.5
FILL_WEIGHT = 0.3
"""Of a new token in the fullest cache."""
EVICTION_WEIGHT = 70.0
"""Of the prefill of freshly used blocks that it would evict, if this traffic reused everything."""
CROWDING_WEIGHT = 12.0
"""Of the prefill of any blocks that it would evict, if it has itself been crowded out."""
GAP_SHARE = 0.3
"""An idle block keeps a quarter of its worth after this share of the typical gap between uses."""
_MAX_NODES_PRICED = 64


@dataclass(slots=True)
class CostContext:
    """The facts that are the same for every endpoint in one decision."""

    request: RouteRequest
    candidates: Candidates
    traffic: TrafficStats
    now_s: float
    token_s: float
    """To prefill one token."""
    reuse_squared: float
    home: Endpoint | None
    """Of its adapter or salt."""
    preferred: Endpoint | None
    """Its home, or else where other gateways would send it too."""
    fullest: float
    """The largest share that is in use of any candidate's cache."""
    is_crowded_out: bool
    """Whether its prefix was evicted although some cache has room to spare."""


@dataclass(slots=True)
class Estimate:
    """The facts of one request on one endpoint, and the cost that follows from them."""

    endpoint: Endpoint
    prompt: Prompt
    new_tokens: int
    """To compute."""
    prefill_s: float
    wait_s: float
    copied: TokensByTier
    overflow_tokens: int
    """Of its KV, that would not fit beside what is running."""
    total_s: float = 0.0
    terms_s: dict[str, float] = field(default_factory=dict)
    """Filled only by a dry run."""


def wait(here: Estimate, context: CostContext) -> float:
    """The prefill that is queued there comes first."""
    return here.wait_s


def copy(here: Estimate, context: CostContext) -> float:
    """A hit in a lower tier or on a peer must be fetched, which delays this request alone."""
    return here.endpoint.tier_speed.seconds(here.copied) if here.copied else 0.0


def pull(here: Estimate, context: CostContext) -> float:
    """A pull also leaves a second copy, and keeps blocks from use on two replicas meanwhile."""
    tokens = here.copied.get(Tier.PEER) if here.copied else 0
    return PULL_WEIGHT * here.endpoint.transfer_s(tokens) if tokens else 0.0


def prefill(here: Estimate, context: CostContext) -> float:
    """Computing a miss delays this request, and also every request that comes behind it."""
    return PREFILL_WEIGHT * here.prefill_s


def decode(here: Estimate, context: CostContext) -> float:
    """Its prefill stalls the running requests, and then they all slow each other's steps."""
    endpoint = here.endpoint
    running = endpoint.sequences + endpoint.foreign_sequences
    attended = endpoint.prompt_tokens + endpoint.foreign_tokens + running * here.prompt.length
    tokens = DECODE_WEIGHT * attended + running * endpoint.index.block_size
    stall_s = STALL_WEIGHT * context.reuse_squared * running * here.prefill_s
    return stall_s + context.token_s * tokens


def overflow(here: Estimate, context: CostContext) -> float:
    """It would have to wait until running requests free enough KV."""
    return OVERFLOW_WEIGHT * context.token_s * here.overflow_tokens


def impatience(here: Estimate, context: CostContext) -> float:
    """It must not wait for room for ever while another replica is idle."""
    has_work = (each.sequences or each.foreign_sequences for each in context.candidates)
    if not here.overflow_tokens or all(has_work):
        return 0.0
    return IMPATIENCE_WEIGHT * (context.now_s - context.request.arrived_at)


def affinity(here: Estimate, context: CostContext) -> float:
    """An adapter's or a salt's requests keep together, even when their prompts share nothing."""
    if context.preferred in (None, here.endpoint):
        return 0.0
    return here.prefill_s + context.token_s * here.endpoint.index.block_size


def fill(here: Estimate, context: CostContext) -> float:
    """A new chat should go where there is room to grow. One with a home goes there instead."""
    if context.home:
        return 0.0
    weight_s = context.token_s * FILL_WEIGHT * here.new_tokens
    return weight_s * here.endpoint.index.fill() / context.fullest


def eviction(here: Estimate, context: CostContext) -> float:
    """Someone will have to compute or copy again the blocks that it pushes out."""
    index, traffic = here.endpoint.index, context.traffic
    evicted = left = here.new_tokens + sum(here.copied.values()) - index.spare_tokens()
    if context.home or evicted <= 0:
        return 0.0
    worth, fade_s = 0.0, GAP_SHARE * traffic.gap_s
    for node in itertools.islice(index.tree.oldest_first(), _MAX_NODES_PRICED):
        tokens = min(left, len(node.keys) * index.block_size)
        age_s = context.now_s - node.used_at
        if not node.has_moved:
            worth += tokens / (1 + age_s / fade_s) ** 2 if fade_s else tokens
        if not (left := left - tokens):
            break
    lost_tokens = worth * max(FILL_WEIGHT, EVICTION_WEIGHT * context.reuse_squared)
    lost_tokens += CROWDING_WEIGHT * evicted if context.is_crowded_out else 0
    return context.token_s * here.endpoint.refetch_share() * lost_tokens


def least_cost_s(endpoint: Endpoint, prefill_s: float, context: CostContext) -> float:
    """`prefill` and most of `decode`, which are quick to work out and rule most endpoints out."""
    tokens = DECODE_WEIGHT * endpoint.prompt_tokens + endpoint.sequences * endpoint.index.block_size
    return PREFILL_WEIGHT * prefill_s + context.token_s * tokens


TERMS = (wait, copy, pull, prefill, decode, overflow, impatience, affinity, fill, eviction)
"""The slowest to work out come last, since a sum is given up as soon as it has lost."""

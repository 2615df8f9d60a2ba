"""What became of each token of a prompt: served from a cache, or missed, and why."""

from warmroute_gateway.pipeline.events import Served
from warmroute_gateway.routing.endpoint import Leg
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.radix_tree import prefix_length

HITS = ("cached", "assumed_cached")
MISSES = {
    "mispredicted": (
        "The gateway expected them to be cached on their replica, and they were not.",
        "Run `warmroute doctor`.",
    ),
    "pull_failed": (
        "They were to come from another replica, and did not.",
        "If it goes on, let the replicas reach each other. Their logs have the reason.",
    ),
    "routed_away": (
        "They were cached on a replica that was too busy.",
        "Add replicas. Under another policy, try `--policy auto` first.",
    ),
    "evicted": (
        "They were seen lately, and had been evicted since.",
        "Give the replicas a larger KV pool or a lower tier, or add replicas.",
    ),
    "replica_lost": (
        "Their replica had restarted, been reset or left service.",
        "It passes, unless replicas keep restarting.",
    ),
    "prompt_changed": (
        "Their text was seen lately, but behind a prefix that differs.",
        "Move the part that changes to the end, and sort any tools.",
    ),
    "new": (
        "Their text had not been seen lately.",
        "None, unless each request has a `cache_salt` of its own.",
    ),
}
"""Each cause's meaning and remedy."""
OUTCOMES = (*HITS, *MISSES)


def divide_prompt(served: Served) -> dict[str, int]:
    """In the engine's tokens. The parts add up to the prompt, and `new` has what has changed."""
    plan, usage, history = served.plan, served.usage, served.request.routing.history
    leg, length = plan.leg, plan.leg.prompt.length
    total = usage.prompt_tokens if usage and usage.prompt_tokens else length
    scale = total / length if leg.prompt.by_text else 1
    predicted = int(leg.cached_tokens * scale)
    reported = usage.cached_tokens if usage else None
    is_lost = history.previous is not None and history.previous.is_lost
    # Only whole blocks can hit, and never the last token.
    computed = min(int(history.computed_tokens * scale), total - 1)
    if leg.prompt is not served.request.routing.prompt:  # what was seen is another engine's text
        computed = min(computed, _common_tokens(leg, served.request.routing.prompt))
    computed -= computed % leg.endpoint.index.engine_block_size
    causes = (
        ("mispredicted", int(leg.own_tokens * scale) if leg.pull else predicted),
        ("pull_failed", predicted),
        ("routed_away", int(max(plan.candidates.values()) * scale)),
        ("replica_lost" if is_lost else "evicted", computed),
    )
    reaches = (
        ("assumed_cached", predicted) if reported is None else ("cached", reported),
        *(causes if served.request.is_predictable else ()),
        ("new", total),
    )
    outcomes, covered = {}, 0
    for outcome, reach in reaches:
        if reach > covered and covered < total:
            outcomes[outcome] = min(reach, total) - covered
            covered += outcomes[outcome]
    return outcomes


def _common_tokens(leg: Leg, other: Prompt) -> int:
    blocks = prefix_length(leg.prompt.keys, set(other.keys).__contains__)
    return blocks * leg.endpoint.index.block_size

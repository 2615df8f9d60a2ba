"""`GET /stats`: the fleet now, and its last few minutes. The live page and the commands show it."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.live_endpoint import LiveEndpoint
from warmroute_gateway.monitoring import model_stats
from warmroute_gateway.monitoring.host_tier import host_tier_advice
from warmroute_gateway.monitoring.model_stats import Divergence, ModelStats, Period
from warmroute_gateway.monitoring.outcomes import HITS, MISSES
from warmroute_gateway.monitoring.replicas import view_replicas
from warmroute_gateway.monitoring.sources import Sources
from warmroute_gateway.monitoring.warnings import find_warnings

_DIVERGENCES_SHOWN = 5


def gather_stats(sources: Sources) -> dict[str, Any]:
    fleet, stats = sources.fleet, sources.stats
    in_use_first = sorted(fleet.catalog.models.values(), key=lambda m: not m.router.all_endpoints)
    return {
        "policy": fleet.config.policy,
        "window_s": model_stats.PERIOD_S * model_stats.PERIODS_KEPT,
        "warnings": list(find_warnings(sources)),
        "models": [_of_model(each, stats.by_model[each.name]) for each in in_use_first],
        "replicas": list(view_replicas(fleet)),
    }


def _of_model(model: ServedModel, stats: ModelStats) -> dict[str, Any]:
    periods, speed, totals = stats.periods, model.router.speed, model.totals
    live = [each for each in model.router.all_endpoints if isinstance(each, LiveEndpoint)]
    is_counted = all(each.has_hit_rate or not each.totals for each in live)
    outcomes = stats.recent_outcomes()
    tokens, hits = outcomes.total(), sum(outcomes[each] for each in HITS)
    streams, gaps = sum(each.first_tokens for each in periods), stats.time_per_output_token
    return {
        "model": model.name,
        "rolling_hit_rate": model.window.hit_rate,
        "rolling_span_s": model.window.span_s(time.monotonic()),
        "cumulative_hit_rate": _share(totals.hits, totals.queries) if is_counted else None,
        "held_requests": model.router.held_requests,
        "policy": model.router.policy,
        "mean_time_per_output_token_s": _share(gaps.sum_s, sum(gaps.counts)),
        "prefill_saved_s": stats.saved_s,
        "speed": {"fixed_s": speed.fixed_s, "token_s": speed.token_s, "depth_s": speed.depth_s}
        if speed.is_known
        else None,
        "recent": {
            "requests": sum(each.requests for each in periods),
            "prompt_tokens": tokens,
            "hit_rate": _share(hits, tokens),
            "achievable_hit_rate": _share(tokens - outcomes["new"], tokens),
            "mean_time_to_first_token_s": _share(sum(p.ttft_sum_s for p in periods), streams),
            "outcomes": outcomes,
            "causes": [
                {"outcome": name, "tokens": outcomes[name], "meaning": meaning, "remedy": remedy}
                for name, (meaning, remedy) in sorted(MISSES.items(), key=lambda e: -outcomes[e[0]])
                if outcomes[name]
            ],
            "host_tier_advice": host_tier_advice(live, outcomes),
            "partings": _divergences(periods),
        },
        "history": [
            {
                "time": period.ended_at,
                "queries": period.totals.queries,
                "hits": period.totals.hits,
                "rolling_hit_rate": period.rolling_hit_rate,
                "cache_losses": period.losses,
                "outcomes": period.outcomes,
            }
            for period in itertools.islice(periods, len(periods) - 1)
        ],
    }


def _divergences(periods: Iterable[Period]) -> list[Divergence]:
    """The costliest first."""
    merged: dict[tuple[str, str], Divergence] = {}
    for key, each in [item for period in periods for item in period.divergences.items()]:
        merged[key] = merged[key].plus(each) if key in merged else each
    return sorted(merged.values(), key=lambda each: -each.tokens)[:_DIVERGENCES_SHOWN]


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None

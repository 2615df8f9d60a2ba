"""The gateway's metrics. Label values come from the fleet and the settings, never from clients."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmroute_gateway.monitoring.model_stats import Histogram
from warmroute_gateway.monitoring.replicas import (
    DEGRADED_MODES,
    INDEX_SOURCES,
    STATES,
    view_replicas,
)
from warmroute_gateway.monitoring.sources import Sources

_Samples = Iterable[tuple[Sequence[str], float | None]]

_USUAL_STATUSES = ("200", "429", "500", "502", "503", "504")
_FAILURE_KINDS = ("error", "no_answer", "broken_stream")
_BY_REPLICA = {
    "prefix_cache_queries_total": ("queries", "Prompt tokens that the replica looked up."),
    "prefix_cache_hits_total": ("hits", "Prompt tokens that the replica found in its cache."),
    "replica_evicted_tokens_total": ("evicted_tokens", "Tokens that its KV events have removed."),
    "replica_prefix_cache_rolling_hit_rate": ("rolling_hit_rate", "For its latest requests."),
    "replica_requests_in_flight": ("requests_in_flight", "This gateway's unfinished requests."),
    "replica_running_requests": ("running_requests", "In its batch, from any sender."),
    "replica_waiting_requests": ("waiting_requests", "In its own queue, from any sender."),
    "replica_kv_usage_ratio": ("kv_usage", "The share of its KV pool that requests hold."),
    "replica_prefill_tokens_per_second": (
        "prefill_tokens_per_second",
        "Its learned speed on a cold prompt of typical length.",
    ),
    "replica_metrics_age_seconds": ("metrics_age_s", "Since its own metrics were last read."),
}
"""Each with its field of `ReplicaView`, and its meaning."""
_BY_TIER = {
    "prefix_cache_tier_hits_total": ("hits", "The replica's hits, by the tier that had them."),
    "replica_cached_tokens": ("held_tokens", "What its KV events say that each tier holds."),
    "replica_tier_tokens_per_second": ("tokens_per_second", "The speed at which hits are priced."),
}
"""The same, of `TierView`."""
_HISTOGRAMS = {
    "time_to_first_token": ("first_token", "From a stream's arrival, hold included."),
    "time_per_output_token": ("output_token", "Each stream's mean, after its first token."),
    "hold": ("hold", "How long each request waited at the gateway for a replica."),
}


def new_registry(sources: Sources) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_GatewayCollector(sources))
    ProcessCollector(registry=registry)
    return registry


class _GatewayCollector(Collector):
    def __init__(self, sources: Sources) -> None:
        self._fleet, self._discovery, self._file, self._stats = sources

    def collect(self) -> Iterator[Metric]:
        yield from self._by_replica()
        yield from self._by_model()
        yield from self._of_requests()
        yield from self._of_gateway()

    def _by_replica(self) -> Iterator[Metric]:
        views = {(each.model or "", each.name): each for each in view_replicas(self._fleet)}
        for name, (field, meaning) in _BY_REPLICA.items():
            samples = ((labels, getattr(view, field)) for labels, view in views.items())
            yield _family(name, meaning, "model replica", samples)
        tiers = {(*k, name): tier for k, v in views.items() for name, tier in v.tiers.items()}
        for name, (field, meaning) in _BY_TIER.items():
            by_tier = ((labels, getattr(tier, field)) for labels, tier in tiers.items())
            yield _family(name, meaning, "model replica tier", by_tier)
        healthy = ((labels, view.state == "serving") for labels, view in views.items())
        yield _family(
            "replica_healthy", "1 if it is being sent requests.", "model replica", healthy
        )
        states = (((*k, each), v.state == each) for k, v in views.items() for each in STATES)
        yield _family("replica_state", "1 for the state it is in.", "model replica state", states)

        views = {labels: view for labels, view in views.items() if view.index_source}
        yield _family(
            "replica_index_source",
            "1 for what tells the gateway of its cache.",
            "model replica source",
            (((*k, s), v.index_source == s) for k, v in views.items() for s in INDEX_SOURCES),
        )
        yield _family(
            "replica_degraded",
            "1 for each thing that the gateway has to do without.",
            "model replica mode",
            (((*k, m), m in v.degraded) for k, v in views.items() for m in DEGRADED_MODES),
        )

    def _by_model(self) -> Iterator[Metric]:
        now_s, models = time.monotonic(), self._fleet.catalog.models.values()

        def gauge(name: str, meaning: str, values: Iterable[float | None]) -> Metric:
            labels = ([model.name] for model in models)
            return _family(name, meaning, "model", zip(labels, values, strict=True))

        yield gauge(
            "prefix_cache_rolling_hit_rate",
            "Hits over queries for the latest requests.",
            (each.window.hit_rate for each in models),
        )
        yield gauge(
            "prefix_cache_rolling_span_seconds",
            "How far back those requests reach.",
            (each.window.span_s(now_s) for each in models),
        )
        yield gauge(
            "held_requests",
            "Requests waiting at the gateway for a replica.",
            (len(each.router.queue.entries) for each in models),
        )
        yield gauge(
            "longest_hold_seconds",
            "How long the oldest of those has waited.",
            (each.router.queue.longest_hold_s(now_s) for each in models),
        )
        yield gauge(
            "healthy_replicas",
            "Replicas that are being sent requests.",
            (sum(endpoint.healthy for endpoint in each.router.endpoints) for each in models),
        )
        yield gauge(
            "routing_by_text",
            "1 if prompts are routed by text, for want of a tokenizer.",
            (each.reader.hasher is None for each in models),
        )
        yield gauge(
            "speeds_known",
            "0 until streams have shown how long a prefill takes.",
            (each.router.speed.is_known for each in models),
        )
        yield _family(
            "cache_losses_total",
            "Times that a replica's whole cache has gone.",
            "model kind",
            (([each.name, kind], count) for each in models for kind, count in each.losses.items()),
        )

    def _of_requests(self) -> Iterator[Metric]:
        by_model = self._stats.by_model.items()
        no_failures = dict.fromkeys(
            itertools.product(self._fleet.catalog.models, _FAILURE_KINDS), 0
        )
        yield _family(
            "requests_total",
            "Requests that have ended.",
            "model tenant status",
            self._with_zeros(self._stats.requests).items(),
        )
        yield _family(
            "failed_attempts_total",
            "Times that a replica failed a request, whether or not another then served it.",
            "model kind",
            (no_failures | self._stats.failed_attempts).items(),
        )
        yield _family(
            "prompt_tokens_total",
            "Each prompt token through this gateway, once.",
            "model adapter tenant outcome",
            (
                ([model, *scope, outcome], tokens)
                for model, stats in by_model
                for scope, outcomes in stats.prompt_tokens.items()
                for outcome, tokens in outcomes.items()
            ),
        )
        yield _family(
            "prediction_error_tokens_total",
            "By how much predicted hits were over or under the reported ones.",
            "model direction",
            (
                ([model, direction], tokens)
                for model, each in by_model
                if each.over_tokens is not None
                for direction, tokens in (("over", each.over_tokens), ("under", each.under_tokens))
            ),
        )
        yield _family(
            "prefill_saved_seconds_total",
            "The learned prefill time of the tokens that were cached.",
            "model",
            (([model], stats.saved_s) for model, stats in by_model),
        )
        for name, (field, meaning) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"warmroute_{name}_seconds", meaning, labels=["model"])
            for model, stats in by_model:
                histogram: Histogram = getattr(stats, field)
                bounds = [*map(str, histogram.bounds), "+Inf"]
                buckets = zip(bounds, itertools.accumulate(histogram.counts), strict=True)
                family.add_metric([model], list(buckets), histogram.sum_s)
            yield family

    def _with_zeros(
        self, requests: dict[tuple[str, str, str], int]
    ) -> dict[tuple[str, str, str], int]:
        """rate() misses the first value of a series, which could be a whole burst of errors."""
        senders = {(model, tenant) for model, tenant, _ in requests}
        senders |= {(model, "") for model in ("", *self._fleet.catalog.models)}
        zeros = {(*sender, status): 0 for sender in sorted(senders) for status in _USUAL_STATUSES}
        return {**zeros, **requests}

    def _of_gateway(self) -> Iterator[Metric]:
        fleet, adapters = self._fleet, self._fleet.adapters
        yield _family("ready", "1 if any replica is being sent requests.", "", [((), fleet.ready)])
        yield _family(
            "config_valid",
            "0 if the config file is bad, and an earlier one is in force.",
            "",
            [((), self._file.is_valid)],
        )
        yield _family(
            "discovery_current",
            "0 if the Service's pods cannot be read, and the last known ones are used.",
            "service",
            (
                (["/".join(filter(None, each.service))], each.is_current)
                for each in self._discovery.services
            ),
        )
        yield _family(
            "adapter_replicas",
            "Replicas in service that have a declared adapter's present path and revision.",
            "adapter",
            (
                ([name], sum(each.healthy for each in adapters.up_to_date(name, adapter)))
                for name, adapter in adapters.declared.items()
            ),
        )


def _family(name: str, meaning: str, labels: str, samples: _Samples) -> Metric:
    """What is unknown has no sample: it is never shown as zero."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"warmroute_{name}", meaning, labels=labels.split())
    for values, value in samples:
        if value is not None:
            family.add_metric(values, value)
    return family

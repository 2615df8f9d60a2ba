"""The gateway's metrics. Label values come from the fleet and the settings, never from clients."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute_core.scope import Scope
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.settings.file import SettingsFile


class GatewayMetrics(Collector):
    def __init__(self, fleet: Fleet, file: SettingsFile) -> None:
        self._fleet = fleet
        self._file = file
        # Plain counters, by their labels: these are touched for every request.
        self._requests: Counter[tuple[str, ...]] = Counter()
        self._failed_attempts: Counter[tuple[str, ...]] = Counter()
        self._prompt_tokens: Counter[tuple[str, ...]] = Counter()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._time_to_first_token = Histogram(
            "warmroute_time_to_first_token_seconds",
            "From a streamed request's arrival to its first token, hold included.",
            ["model"],
            registry=self.registry,
            buckets=[0.005 * 2**power for power in range(16)],
        )

    def observe_first_token(self, model: str, seconds: float) -> None:
        self._time_to_first_token.labels(model).observe(seconds)

    def count_request(self, tenant: str, status: int) -> None:
        self._requests[tenant, str(status)] += 1

    def count_failed_attempt(self, model: str, kind: str) -> None:
        self._failed_attempts[model, kind] += 1

    def count_prompt(self, scope: Scope, tenant: str, outcomes: dict[str, int]) -> None:
        for outcome, tokens in outcomes.items():
            self._prompt_tokens[scope.model, scope.adapter or "", tenant, outcome] += tokens

    def collect(self) -> Iterator[Metric]:
        """What is unknown has no sample: it is never shown as zero."""
        yield from self._by_replica()
        yield from self._by_model()
        yield _counter(
            "requests", "Requests that have ended.", ["tenant", "status"], self._requests
        )
        yield _counter(
            "failed_attempts",
            "Times that a replica failed a request, whether or not another then served it.",
            ["model", "kind"],
            self._failed_attempts,
        )
        yield _counter(
            "prompt_tokens",
            "Each prompt token through this gateway, once.",
            ["model", "adapter", "tenant", "outcome"],
            self._prompt_tokens,
        )
        meaning = "0 if the config file is bad, and an earlier one is in force."
        yield GaugeMetricFamily("warmroute_config_valid", meaning, self._file.is_valid)
        meaning = "0 if the Service's pods cannot be read, and the last known ones are used."
        current = GaugeMetricFamily("warmroute_discovery_current", meaning, labels=["service"])
        for each in self._fleet.services:
            current.add_metric(["/".join(filter(None, each.service))], each.is_current)
        yield current
        meaning = "Replicas in service that have a declared adapter's present path and revision."
        copies = GaugeMetricFamily("warmroute_adapter_replicas", meaning, labels=["adapter"])
        for name, adapter in (adapters := self._fleet.adapters).declared.items():
            copies.add_metric([name], sum(r.healthy for r in adapters.up_to_date(name, adapter)))
        yield copies

    def _by_replica(self) -> list[Metric]:
        labels = ["model", "replica"]
        queries, hits = (
            CounterMetricFamily(f"warmroute_prefix_cache_{name}", meaning, labels=labels)
            for name, meaning in (
                ("queries", "Prompt tokens that the replica looked up."),
                ("hits", "Prompt tokens that the replica found in its cache."),
            )
        )
        rate, healthy, events, in_flight, age = (
            GaugeMetricFamily(f"warmroute_replica_{name}", meaning, labels=labels)
            for name, meaning in (
                ("prefix_cache_rolling_hit_rate", "Hits over queries for its latest requests."),
                ("healthy", "1 if it is being sent requests."),
                ("events_connected", "1 if its KV events tell what it has cached."),
                ("requests_in_flight", "Requests from this gateway that it has not finished."),
                ("metrics_age_seconds", "Since its own metrics were last read."),
            )
        )
        for replica in self._fleet.replicas.values():
            for rank in replica.ranks.values():
                target, values = rank.target, [rank.model.name, rank.target.name]
                healthy.add_metric(values, target.healthy)
                events.add_metric(values, target.index.relies_on_events)
                in_flight.add_metric(values, len(target.in_flight))
                age.add_metric(values, time.monotonic() - rank.scraped_s)
                if rank.totals:
                    queries.add_metric(values, rank.totals.queries)
                    hits.add_metric(values, rank.totals.hits)
                    _add_if_known(rate, values, rank.window.hit_rate)
        return [queries, hits, rate, healthy, events, in_flight, age]

    def _by_model(self) -> list[Metric]:
        rate, span, held, by_text = (
            GaugeMetricFamily(f"warmroute_{name}", meaning, labels=["model"])
            for name, meaning in (
                ("prefix_cache_rolling_hit_rate", "Hits over queries for the latest requests."),
                ("prefix_cache_rolling_span_seconds", "How far back those requests reach."),
                ("held_requests", "Requests waiting at the gateway for a replica."),
                ("routing_by_text", "1 if prompts are routed by text, for want of a tokenizer."),
            )
        )
        for name, model in self._fleet.models.items():
            _add_if_known(rate, [name], model.window.hit_rate)
            _add_if_known(span, [name], model.window.span_s(time.monotonic()))
            held.add_metric([name], len(model.router.held))
            by_text.add_metric([name], model.reader.chainer is None)
        return [rate, span, held, by_text]


def _counter(
    name: str, meaning: str, labels: list[str], counts: Counter[tuple[str, ...]]
) -> Metric:
    family = CounterMetricFamily(f"warmroute_{name}", meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _add_if_known(family: GaugeMetricFamily, labels: list[str], value: float | None) -> None:
    if value is not None:
        family.add_metric(labels, value)

"""Adds up the reports of the requests that have ended."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection

from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.monitoring import model_stats
from warmroute_gateway.monitoring.model_stats import Divergence, ModelStats
from warmroute_gateway.monitoring.request_reports import (
    EndReport,
    RecordReport,
    Report,
    RequestRecord,
)

REQUESTS_KEPT = 2000

_Records = OrderedDict[tuple[str, str | None], RequestRecord]
"""By id and tenant, since clients choose their ids."""


class RequestStats:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.by_model: defaultdict[str, ModelStats] = defaultdict(ModelStats)
        self.requests: Counter[tuple[str, str, str]] = Counter()
        """By model, tenant and status."""
        self.alias_requests: Counter[tuple[str, str, bool]] = Counter()
        """By alias and model, and whether that was a fallback."""
        self._answered: _Records = OrderedDict()
        self._failed: _Records = OrderedDict()
        """They are apart, so that neither kind can push the other out."""
        self._tenants: Collection[str] = ()

    def keep_only(self, tenants: Collection[str]) -> None:
        """The series of a tenant that has left the config file go with it."""
        self._tenants = tenants
        for key in [key for key in self.requests if self._has_left(key[1])]:
            del self.requests[key]
        for stats in self.by_model.values():
            kept = stats.prompt_tokens.items()
            stats.prompt_tokens = {key: each for key, each in kept if not self._has_left(key[1])}
            for adapter_and_tenant in [
                key for key in stats.output_tokens if self._has_left(key[1])
            ]:
                del stats.output_tokens[adapter_and_tenant]

    def records_with(self, identifier: str) -> list[tuple[str, RequestRecord]]:
        """Those whose request or answer has that id, with the request's. The latest comes last."""
        records = (*self._failed.items(), *self._answered.items())
        return [(key[0], each) for key, each in records if identifier in (key[0], each.answer_id)]

    def _has_left(self, tenant: str | None) -> bool:
        return bool(tenant) and tenant not in self._tenants

    async def keep_time(self) -> None:
        """Until cancelled."""
        while True:
            began_at = time.monotonic()
            for name, model in self._catalog.models.items():
                self.by_model[name].end_period(model)
            await asyncio.sleep(began_at + model_stats.PERIOD_S - time.monotonic())

    def count(self, report: Report) -> None:
        if isinstance(report, EndReport):
            self._count_end(report)
        elif isinstance(report, RecordReport):
            self._keep(report.id, report.record)
            if report.record.model:
                self._count_answer(report, report.record.model)
        else:
            self.by_model[report.model].failed_attempts[report.kind] += 1

    def _count_end(self, report: EndReport) -> None:
        model, tenant = report.model, "" if self._has_left(report.tenant) else report.tenant
        self.requests[model, tenant, str(report.status)] += 1
        if report.is_unreadable:
            self.by_model[model].unreadable_requests += 1
        if report.held_s is not None:
            self.by_model[model].hold.observe(report.held_s)
        if report.alias:
            self.alias_requests[report.alias, model, report.is_fallback] += 1

    def _keep(self, request_id: str, record: RequestRecord) -> None:
        key, records = (request_id, record.tenant), self._failed if record.error else self._answered
        self._answered.pop(key, None)
        self._failed.pop(key, None)
        records[key] = record
        if len(records) > REQUESTS_KEPT:
            records.popitem(last=False)

    def _count_answer(self, report: RecordReport, model: str) -> None:
        stats, record = self.by_model[model], report.record
        if report.ttft_s is not None:
            stats.count_first_token(report.ttft_s)
        if report.output_token_s is not None:
            stats.time_per_output_token.observe(report.output_token_s)
        adapter, tenant = (
            record.adapter or "",
            "" if self._has_left(record.tenant) else record.tenant,
        )
        stats.output_tokens[adapter, tenant or ""] += record.output_tokens
        stats.split_requests += record.prefill_replica is not None
        if not record.outcomes:
            return
        stats.count_prompt(adapter, tenant or "", record.outcomes)
        if record.divergence:
            tokens = record.outcomes["prompt_changed"]
            stats.count_divergence(Divergence(record.tenant, *record.divergence, tokens))
        if record.reported_cached_tokens is not None and report.is_predictable:
            predicted = record.predicted_cached_tokens or 0
            stats.count_prediction(predicted, record.reported_cached_tokens)
        if (speed := self._catalog.models[model].router.speed).is_known:
            stats.saved_s = (stats.saved_s or 0) + speed.prefill_s(0, report.hit_tokens)

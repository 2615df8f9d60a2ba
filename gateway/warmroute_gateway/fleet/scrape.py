"""Reads a replica's `/metrics` page."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_WANTED = re.compile(
    r"^(?:vllm:(?:cache_config_info|request_success_total|prefix_cache_(?:queries|hits)_total"
    r"|prompt_tokens(?:_cached)?_total)|process_start_time_seconds)[{ ].*\n?",
    re.MULTILINE,
)


@dataclass(frozen=True, slots=True)
class Counts:
    requests: int = 0
    queries: int = 0
    hits: int = 0


@dataclass(frozen=True, slots=True)
class Scrape:
    """None stands for what the page does not say."""

    counts: Counts | None = None
    block_size: int | None = None
    blocks: int | None = None
    caches_prefixes: bool = True
    started_s: float | None = None

    def restarted_since(self, earlier: "Scrape") -> bool:
        now, then = self.counts, earlier.counts
        fell = (
            now
            and then
            and (now.requests < then.requests or now.queries < then.queries or now.hits < then.hits)
        )
        # A start time is worked out from the boot time, which wobbles as the clock is adjusted.
        return bool(fell) or abs((self.started_s or 0) - (earlier.started_s or 0)) > 2

    def counts_since(self, earlier: "Scrape") -> Counts:
        now, then = self.counts, earlier.counts
        if now is None or then is None:
            return Counts()
        if self.restarted_since(earlier):
            return now
        return Counts(
            now.requests - then.requests, now.queries - then.queries, now.hits - then.hits
        )


def parse_scrape(page: str) -> Scrape:
    """Raises `ValueError` if a line that matters is malformed."""
    totals: defaultdict[str, float] = defaultdict(float)
    settings: dict[str, str] = {}
    # The parser is slow, and an engine's page is nearly all histograms.
    for family in text_string_to_metric_families("".join(_WANTED.findall(page))):
        for sample in family.samples:
            if sample.name == "vllm:cache_config_info":
                settings = sample.labels
            elif math.isfinite(sample.value):
                totals[sample.name.removeprefix("vllm:")] += sample.value
    return Scrape(
        counts=_counts(dict(totals)),
        block_size=_positive(settings.get("block_size")),
        blocks=_positive(settings.get("num_gpu_blocks")),
        caches_prefixes=settings.get("enable_prefix_caching") != "False",
        started_s=totals.get("process_start_time_seconds"),
    )


def _counts(totals: dict[str, float]) -> Counts | None:
    for queries, hits in (
        ("prompt_tokens_total", "prompt_tokens_cached_total"),  # this pair counts every tier
        ("prefix_cache_queries_total", "prefix_cache_hits_total"),
    ):
        if queries in totals and hits in totals:
            requests = totals.get("request_success_total", 0)
            return Counts(int(requests), int(totals[queries]), int(totals[hits]))
    return None


def _positive(label: str | None) -> int | None:
    return int(label) or None if label and label.isdecimal() else None

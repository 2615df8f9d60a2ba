"""Reads a replica's `/metrics` page, whichever engine wrote it."""

import functools
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from warmroute_core.events import Tier
from warmroute_gateway.catalog.model import Counts
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.routing.endpoint import Gauges

_ALL = DIALECTS.values()
"""Every engine's names are read on every page, since other servers borrow them."""
_COUNTERS: dict[str, str] = {name: key for each in _ALL for name, key in each.counters.items()}
_GAUGES: dict[str, str] = {name: key for each in _ALL for name, key in each.gauges.items()}
_GAUGES["process_start_time_seconds"] = "started_s"
_BY_TIER = {name: how for each in _ALL for name, how in each.tier_metrics.items()}
_INFO = {name: read for each in _ALL for name, read in each.info_metrics.items()}
_RANK_LABELS = [each.rank_label for each in _ALL if each.rank_label]
_TIERS = {tier.label: tier for tier in Tier} | {"storage": Tier.DISK}
"""By a label's first word, since `storage` may be followed by the backend's name."""


def _any_of(names: Iterable[str]) -> str:
    """A pattern in the shape of a trie. `re` tries a flat list's names one by one, on each line."""
    ordered = sorted(set(names))
    start = os.path.commonprefix(ordered)  # noqa: RUF071 (they are not paths)
    if len(ordered) == 1:
        return re.escape(start)
    rests = itertools.groupby((name[len(start) :] for name in ordered), key=lambda rest: rest[:1])
    return f"{re.escape(start)}(?:{'|'.join(_any_of(group) for _, group in rests)})"


_WANTED = re.compile(rf"\n({_any_of([*_COUNTERS, *_GAUGES, *_BY_TIER, *_INFO])}[{{ ].*)")
"""An engine's page is nearly all histograms."""


@dataclass(frozen=True, slots=True)
class Scrape:
    """Of one data-parallel rank. None stands for what the page does not say."""

    counts: Counts | None = None
    gauges: Gauges | None = None
    block_size: int | None = None
    pool_tokens: int | None = None
    caches_prefixes: bool = True
    started_s: float | None = None
    adapter_slots: int | None = None
    scheduling_policy: str = "fcfs"
    tier_token_s: dict[Tier, float] = field(default_factory=dict)
    reads_tier: dict[Tier, bool] = field(default_factory=dict)

    def restarted_since(self, earlier: "Scrape") -> bool:
        now, then = self.counts, earlier.counts
        if now and then and (now.queries < then.queries or now.hits < then.hits):
            return True
        # A start time is worked out from the boot time, which wobbles as the clock is adjusted.
        return abs((self.started_s or 0) - (earlier.started_s or 0)) > 2

    def counts_since(self, earlier: "Scrape") -> Counts:
        now, then = self.counts or Counts(), earlier.counts or Counts()
        if self.restarted_since(earlier):
            return now
        requests = None if now.requests is None else max(0, now.requests - (then.requests or 0))
        tier_hits = {t: max(0, n - then.tier_hits.get(t, 0)) for t, n in now.tier_hits.items()}
        return Counts(requests, now.queries - then.queries, now.hits - then.hits, tier_hits)


class ScrapeReader:
    """Of one replica. While that is idle, the lines that matter stay as they are."""

    def __init__(self) -> None:
        self._lines: list[str] | None = None
        self._scrapes: dict[int, Scrape] = {}

    def read(self, page: str) -> dict[int, Scrape]:
        """By rank, with at least one. Raises `ValueError` if a line that matters is malformed."""
        if (lines := _WANTED.findall("\n" + page)) != self._lines:
            self._scrapes, self._lines = _parse_lines(lines), lines
        return self._scrapes


def _parse_lines(lines: list[str]) -> dict[int, Scrape]:
    ranks: defaultdict[int | None, dict[str, Any]] = defaultdict(dict)
    for line in lines:
        series_end = line.rfind("}") + 1 or line.index(" ")
        value, *_timestamp = line[series_end:].split()
        name, labels, rank = _parse_series(line[:series_end])
        if name in _INFO:
            ranks[rank].update(_INFO[name](labels))
        else:
            _take_sample(name, labels, float(value), ranks[rank])
    shared = ranks.pop(None, {})
    scrapes = {}
    for rank_number, values in sorted(ranks.items()) or [(0, {})]:
        scrapes[rank_number or 0] = _scrape(shared | values)
        # What is counted for the whole server goes to its first rank alone.
        shared = {key: value for key, value in shared.items() if not _is_count(key)}
    return scrapes


def _take_sample(name: str, labels: dict[str, str], value: float, values: dict[str, float]) -> None:
    if not (math.isfinite(value) and value >= 0):
        return
    if key := _COUNTERS.get(name):
        values[key] = values.get(key, 0) + value
    elif key := _GAUGES.get(name):  # not added up: each tensor-parallel rank repeats them
        values[key] = max(values.get(key, 0), value)
    if name in _BY_TIER:
        kind, label = _BY_TIER[name]
        if tier := _TIERS.get(labels.get(label, "").partition("_")[0]):
            values[f"{kind} {tier}"] = values.get(f"{kind} {tier}", 0) + value


def _is_count(key: str) -> bool:
    return key.partition(" ")[0] in _COUNTERS.values()


def _by_tier(kind: str, values: dict[str, float]) -> dict[Tier, float]:
    return {tier: values[key] for tier in Tier if (key := f"{kind} {tier}") in values}


@functools.lru_cache(8192)
def _parse_series(series: str) -> tuple[str, dict[str, str], int | None]:
    """Its name, labels and rank. The parser is slow, and a model's replicas share their series."""
    [family] = text_string_to_metric_families(f"{series} 0")
    [(name, labels, *_)] = family.samples
    rank = next(filter(None, map(labels.get, _RANK_LABELS)), "")
    return name, labels, int(rank) if rank.isdecimal() else None


def _scrape(values: dict[str, Any]) -> Scrape:
    gauges = None
    if "running" in values:
        running, waiting = int(values["running"]), int(values.get("waiting", 0))
        gauges = Gauges(running, waiting, values.get("kv_share"))
    return Scrape(
        counts=_counts(values),
        gauges=gauges,
        block_size=int(values.get("block_size", 0)) or None,
        pool_tokens=int(values.get("pool_tokens", 0)) or None,
        caches_prefixes=values.get("caches_prefixes", True),
        started_s=values.get("started_s"),
        adapter_slots=int(values.get("adapter_slots", 0)) or None,
        scheduling_policy=values.get("scheduling_policy", "fcfs"),
        tier_token_s={tier: 1 / each for tier, each in _by_tier("speed", values).items() if each},
        reads_tier={tier: not is_slow for tier, is_slow in _by_tier("too_slow", values).items()},
    )


def _counts(values: dict[str, float]) -> Counts | None:
    if "cached" in values and "computed" in values:
        queries, hits = values["computed"] + values["cached"], values["cached"]
    elif "cached" in values and "prompt" in values:  # this pair counts hits from every tier
        queries, hits = values["prompt"], values["cached"]
    elif "queries" in values:
        queries, hits = values["queries"], values.get("hits", 0)
    elif "block_queries" in values and (size := values.get("block_size")):
        queries, hits = values["block_queries"] * size, values.get("block_hits", 0) * size
    else:
        return None
    requests = values.get("requests")
    tier_hits = {tier: int(tokens) for tier, tokens in _by_tier("hits", values).items()}
    return Counts(None if requests is None else int(requests), int(queries), int(hits), tier_hits)

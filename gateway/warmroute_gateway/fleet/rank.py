"""One KV cache and its counters: a replica, or one data-parallel rank of a replica."""

import asyncio
import time
from collections.abc import Callable, Iterable

from warmroute_core.events import AllBlocksCleared, BlockRemoved, KVEvent, Tier
from warmroute_core.window import RollingWindow
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.scrape import Counts, Scrape
from warmroute_gateway.routing.endpoint import Gauges
from warmroute_gateway.routing.prompt import Usage


class Rank:
    def __init__(
        self, name: str, model: ServedModel, window_requests: int, scrape_now: Callable[[], None]
    ) -> None:
        self.model = model
        self.endpoint = model.router.add_endpoint(name)
        self.endpoint.replica.healthy = False
        self.totals = model.departed_totals.pop(name, None)
        """Since the gateway's first scrape. They never fall. None while nothing is counted."""
        self.window = RollingWindow(window_requests)
        self.caught_up = asyncio.Event()
        """Set once whatever could be learned of its cache at the start has been."""
        self.scraped_s = time.monotonic()
        """When its metrics were last read, or else when it joined."""
        self.gauges: Gauges | None = None
        """From the last scrape, unless that failed."""
        self.has_events = self.has_event_error = False
        """Whether it says that it publishes events, and whether reading them has failed."""
        self.has_answered = False
        self.reports_hits: bool | None = None
        """Whether a usage of its has had `cached_tokens`. None until one should have."""
        self.evicted_tokens = 0
        self.was_reset = asyncio.Event()
        self._scrape_now = scrape_now
        self._scrape: Scrape | None = None
        self._answers_since_scrape = 0
        self._is_clearing_due = self._is_scraping_after_reset = False

    @property
    def has_metrics(self) -> bool:
        return self.gauges is not None

    def apply(self, events: Iterable[KVEvent], *, is_starting: bool = False) -> None:
        now_s = time.monotonic()
        for event in events:
            self.endpoint.apply(event, now_s, is_starting=is_starting)
            if isinstance(event, BlockRemoved) and event.medium is Tier.DEVICE:
                self.evicted_tokens += (
                    len(event.block_hashes) * self.endpoint.index.engine_block_size
                )
            elif isinstance(event, AllBlocksCleared) and self.caught_up.is_set():
                self.note_reset()
        if self.endpoint.replica.announces_when_done:
            self.model.router.wake()

    def note_reset(self) -> None:
        """Its windows are cleared once the counts from before the reset are in."""
        self.model.losses["reset"] += 1
        self.was_reset.set()
        self._is_clearing_due = True
        self._scrape_now()

    async def wait_until_caught_up(self) -> None:
        await self.caught_up.wait()

    def start_scrape(self) -> None:
        self.endpoint.start_reading_gauges()
        self._is_scraping_after_reset, self._is_clearing_due = self._is_clearing_due, False

    def take_scrape(self, scrape: Scrape | None) -> bool:
        """None is a scrape that failed. True if this one shows that the engine has restarted."""
        endpoint, restarted = self.endpoint, False
        if scrape:
            earlier, self._scrape = self._scrape or scrape, scrape
            self.scraped_s, endpoint.pool_tokens = time.monotonic(), scrape.pool_tokens
            endpoint.index.caches_prefixes = scrape.caches_prefixes
            endpoint.index.engine_block_size = scrape.block_size or endpoint.index.engine_block_size
            endpoint.index.reads_tier = scrape.reads_tier
            endpoint.tier_speed.reported_s = scrape.tier_token_s
            endpoint.prefills.policy = scrape.scheduling_policy
            restarted = scrape.restarted_since(earlier)
            if scrape.counts:
                self._count(scrape.counts_since(earlier))
        if restarted:
            endpoint.index.losses += 1
            self.model.losses["restart"] += 1
        self.gauges = scrape.gauges if scrape else None
        endpoint.take_gauges(self.gauges)
        if self._is_scraping_after_reset:
            self.window.clear()
            self.model.window.clear()
        return restarted

    def note_answer(self, usage: Usage | None, predicted_tokens: int) -> None:
        """For engines that count no requests, or no hits, our own answers stand in."""
        self._answers_since_scrape += 1
        self.has_answered = True
        # An engine may leave out a count of zero.
        if usage and (predicted_tokens or usage.cached_tokens is not None):
            self.reports_hits = usage.cached_tokens is not None or bool(self.reports_hits)
        if usage and usage.cached_tokens is not None and not (self._scrape and self._scrape.counts):
            self._count(Counts(1, usage.prompt_tokens, usage.cached_tokens))

    def _count(self, counts: Counts) -> None:
        requests = self._answers_since_scrape if counts.requests is None else counts.requests
        self._answers_since_scrape = 0
        self.totals = (self.totals or Counts()).plus_tokens(counts)
        self.model.totals = self.model.totals.plus_tokens(counts)
        for window in (self.window, self.model.window):
            window.add(time.monotonic(), requests, counts.queries, counts.hits)

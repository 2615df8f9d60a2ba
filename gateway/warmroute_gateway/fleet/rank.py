"""One KV cache and its counters: a replica, or one data-parallel rank of a replica."""

import asyncio
import time
from collections.abc import Callable, Iterable

from warmroute_core.events import AllBlocksCleared, KVEvent
from warmroute_core.window import RollingWindow
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.scrape import Counts, Scrape
from warmroute_gateway.routing.prompt import Usage


class Rank:
    def __init__(
        self, name: str, model: ServedModel, window_requests: int, scrape_now: Callable[[], None]
    ) -> None:
        self.model = model
        self.target = model.router.add_target(name)
        self.target.healthy = False
        self.totals: Counts | None = None
        """Since the gateway's first scrape. They never fall. None while nothing is counted."""
        self.window = RollingWindow(window_requests)
        self.caught_up = asyncio.Event()
        """Set once whatever could be learned of its cache at the start has been."""
        self.scraped_s = time.monotonic()
        """When its metrics were last read, or else when it joined."""
        self._scrape_now = scrape_now
        self._scrape: Scrape | None = None
        self._answers_since_scrape = 0
        self._was_reset = self._is_scraping_after_reset = False

    def apply(self, events: Iterable[KVEvent], *, is_starting: bool = False) -> None:
        now_s = time.monotonic()
        for event in events:
            self.target.apply(event, now_s, is_starting=is_starting)
            if isinstance(event, AllBlocksCleared):
                # Its windows are cleared once the counts from before the reset are in.
                self._was_reset = True
                self._scrape_now()
        if self.target.announces_when_done:
            self.model.dispatcher.review()

    async def wait_until_caught_up(self) -> None:
        await self.caught_up.wait()

    def start_scrape(self) -> None:
        self.target.start_reading_gauges()
        self._is_scraping_after_reset, self._was_reset = self._was_reset, False

    def take_scrape(self, scrape: Scrape | None) -> bool:
        """None is a scrape that failed. True if this one shows that the engine has restarted."""
        target, restarted = self.target, False
        if scrape:
            earlier, self._scrape = self._scrape or scrape, scrape
            self.scraped_s, target.pool_tokens = time.monotonic(), scrape.pool_tokens
            target.index.caches_prefixes = scrape.caches_prefixes
            target.index.engine_block_size = scrape.block_size or target.index.engine_block_size
            restarted = scrape.restarted_since(earlier)
            if scrape.counts:
                self._count(scrape.counts_since(earlier))
        target.take_gauges(scrape.gauges if scrape else None)
        if self._is_scraping_after_reset:
            self.window.clear()
            self.model.window.clear()
        return restarted

    def note_answer(self, usage: Usage | None) -> None:
        """For engines that count no requests, or no hits, our own answers stand in."""
        self._answers_since_scrape += 1
        if usage and usage.cached_tokens is not None and not (self._scrape and self._scrape.counts):
            self._count(Counts(1, usage.prompt_tokens, usage.cached_tokens))

    def _count(self, counts: Counts) -> None:
        requests = self._answers_since_scrape if counts.requests is None else counts.requests
        self._answers_since_scrape = 0
        totals = self.totals or Counts()
        self.totals = Counts(None, totals.queries + counts.queries, totals.hits + counts.hits)
        for window in (self.window, self.model.window):
            window.add(time.monotonic(), requests, counts.queries, counts.hits)

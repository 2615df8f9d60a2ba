"""A real replica's endpoint: routing's view of one KV cache, with its counters and events."""

import asyncio
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warmroute_core.events import AllBlocksCleared, BlockRemoved, KVEvent, Tier
from warmroute_core.window import RollingWindow
from warmroute_gateway.catalog.model import Counts, ServedModel
from warmroute_gateway.fleet.reported_hits import ReportedHits
from warmroute_gateway.fleet.scrape import Scrape
from warmroute_gateway.routing.endpoint import Endpoint, Gauges
from warmroute_gateway.routing.prompt import Usage

if TYPE_CHECKING:
    from warmroute_gateway.fleet.replica import Replica


class LiveEndpoint(Endpoint):
    replica: "Replica"

    def __init__(self, replica: "Replica", model: ServedModel, rank: int | None) -> None:
        name = replica.name if rank is None else f"{replica.name}.{rank}"
        super().__init__(name, replica, model.router.new_index(), model.router.traffic)
        self.model = model
        self.rank = rank
        """None unless the replica has several."""
        self.address = replica.url if rank is None else f"{replica.url}#{rank}"
        """By which other processes know it."""
        model.by_address[self.address] = self
        self.legs_for_peers = 0
        """Of those in flight, the ones that were routed for other gateways."""
        self.totals = model.departed_totals.pop(name, None)
        """Since the gateway's first scrape. They never fall. None while nothing is counted."""
        self.window = RollingWindow(model.window.max_requests)
        self.caught_up = asyncio.Event()
        """Set once whatever could be learned of its cache at the start has been."""
        self.scraped_at = time.monotonic()
        """When its metrics were last read, or else when it joined."""
        self.gauges: Gauges | None = None
        """From the last scrape, unless that failed."""
        self.publishes_events = False
        """Whether it says that it publishes events."""
        self.are_events_due = False
        """Whether some should have come: an engine with no replay is silent until it is used."""
        self.reported_hits = ReportedHits()
        self.evicted_tokens = 0
        self.was_reset = asyncio.Event()
        self._scrape: Scrape | None = None
        self._answers_since_scrape = 0
        self._is_clearing_due = self._is_scraping_after_reset = False

    @property
    def requests_in_flight(self) -> int:
        """This gateway's own."""
        return len(self.in_flight) - self.legs_for_peers

    @property
    def has_lost_events(self) -> bool:
        return (self.are_events_due or self.index.is_subscribed) and not self.index.trusts_events

    @property
    def has_hit_rate(self) -> bool:
        """False if its totals would cover only some of its answers."""
        return self.replica.counts_hits or self.reported_hits.are_complete

    def note_health(self) -> None:
        if self.healthy:
            self.model.router.slow_start.begin(self)
        self.model.router.wake()

    def leave(self) -> None:
        self.has_left = True
        del self.model.by_address[self.address]
        self.model.router.remove(self)
        self.model.note_departure(self.name, self.totals)
        self.model.router.wake()

    def apply_all(self, events: Iterable[KVEvent], *, is_starting: bool = False) -> None:
        now_s = time.monotonic()
        for event in events:
            self.apply(event, now_s, is_starting=is_starting)
            if isinstance(event, BlockRemoved) and event.medium is Tier.DEVICE:
                self.evicted_tokens += len(event.block_hashes) * self.index.engine_block_size
            elif isinstance(event, AllBlocksCleared) and self.caught_up.is_set():
                self.note_reset()
        if self.replica.announces_when_done:
            self.model.router.wake()

    def note_reset(self) -> None:
        """Its windows are cleared once the counts from before the reset are in."""
        self.model.losses["reset"] += 1
        self.was_reset.set()
        self._is_clearing_due = True
        self.replica.wake_prober.set()

    def start_scrape(self) -> None:
        self.start_reading_gauges()
        self._is_scraping_after_reset, self._is_clearing_due = self._is_clearing_due, False

    def take_scrape(self, scrape: Scrape | None) -> bool:
        """None is a scrape that failed. True if this one shows that the engine has restarted."""
        restarted = False
        if scrape:
            earlier, self._scrape = self._scrape or scrape, scrape
            self.scraped_at, self.pool_tokens = time.monotonic(), scrape.pool_tokens
            self.index.caches_prefixes = scrape.caches_prefixes
            self.index.engine_block_size = scrape.block_size or self.index.engine_block_size
            self.index.reads_tier = scrape.reads_tier
            self.tier_speed.reported_s = scrape.tier_token_s
            self.prefills.policy = scrape.scheduling_policy
            restarted = scrape.restarted_since(earlier)
            if scrape.counts:
                self._count_hits(scrape.counts_since(earlier))
        if restarted:
            self.index.wipes += 1
            self.model.losses["restart"] += 1
        self.gauges = scrape.gauges if scrape else None
        self.take_gauges(self.gauges)
        if self._is_scraping_after_reset:
            self.window.clear()
            self.model.window.clear()
        return restarted

    def note_answer(
        self, route: str, usage: Usage | None, predicted: int, is_responses: bool
    ) -> Usage | None:
        """For engines that count no requests, or no hits, our own answers stand in.

        Gives the usage, with any count of zero that the engine left out.
        """
        self._answers_since_scrape += 1
        self.are_events_due = True
        if usage is None or not usage.prompt_tokens:
            return usage
        had_rate = self.has_hit_rate
        if usage.cached_tokens == 0 and is_responses and self.replica.dialect.pads_responses:
            usage = Usage(usage.prompt_tokens, usage.output_tokens, None)
        usage = self.reported_hits.complete(route, usage, predicted)
        if not self.replica.counts_hits and (counts := self.reported_hits.count(usage)):
            self._count_hits(counts)
        elif had_rate and not self.has_hit_rate and self.totals:
            self.window.clear()
            self.model.window.clear()
        return usage

    def _count_hits(self, counts: Counts) -> None:
        """Every hit rate that the gateway gathers from replicas is counted here."""
        requests = self._answers_since_scrape if counts.requests is None else counts.requests
        self._answers_since_scrape = 0
        self.totals = (self.totals or Counts()).plus_tokens(counts)
        self.model.totals = self.model.totals.plus_tokens(counts)
        for window in (self.window, self.model.window):
            window.add(time.monotonic(), requests, counts.queries, counts.hits)

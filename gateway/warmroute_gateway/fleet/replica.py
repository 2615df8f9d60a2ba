"""Watches one replica: its health, its models, its counters and its events."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from warmroute_core.errors import quote
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.engines.control import ERRORS, Control, StatusError, is_refusal, is_silence
from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.fleet import http_events, zmq_events
from warmroute_gateway.fleet.health import Health
from warmroute_gateway.fleet.listing import Listing, parse_listing
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.rank import Rank
from warmroute_gateway.fleet.scrape import Scrape, parse_scrape
from warmroute_gateway.fleet.slots import AdapterSlots
from warmroute_gateway.relay.upstream import Upstream

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
_MIN_PROBE_INTERVAL_S = 0.1
_MIN_SCRAPE_INTERVAL_S = 0.05

ModelFinder = Callable[[Listing, int | None], Awaitable[ServedModel]]


class Replica:
    def __init__(
        self, name: str, control: Control, config: GatewayConfig, find_model: ModelFinder
    ) -> None:
        self.name = name
        self.url = control.url
        self.upstream = Upstream(self.url, config.upstream_key)
        self.health = Health()
        self.slots = AdapterSlots(name, control, self.probe_soon)
        self.listing: Listing | None = None
        self.model: ServedModel | None = None
        self.ranks: dict[int, Rank] = {}
        """These three are empty until the replica has first answered."""
        self.healthy = False
        """Whether it is being sent requests."""
        self.control = control
        self._config = config
        self._find_model = find_model
        self._has_complained = self._is_probe_wanted = False
        self._next_probe: asyncio.Future[None] = asyncio.Future()
        self._wake = asyncio.Event()
        self._events: asyncio.Task[None] | None = None

    @property
    def requests_in_flight(self) -> int:
        return sum(len(rank.endpoint.in_flight) for rank in self.ranks.values())

    async def watch(self) -> None:
        """Until cancelled."""
        try:
            while True:
                probed, self._next_probe = self._next_probe, asyncio.Future()
                self._is_probe_wanted = False
                try:
                    try:
                        await self._probe()
                    finally:
                        probed.set_result(None)
                    await self._scrape_until_next_probe()
                except Exception:  # whatever went wrong, the watch must go on
                    log.exception("Probing %s failed", self.name)
                    await asyncio.sleep(PROBE_INTERVAL_S)
        finally:
            self._next_probe.set_result(None)
            self.leave()
            self.upstream.close()

    async def watch_until_idle(self) -> None:
        """For one that has left the fleet. If it hangs, its last requests must still fail over."""
        while self.requests_in_flight:
            is_silent = False
            try:
                await self.control.ask("/health")
            except ERRORS as error:
                is_silent = is_silence(error)
            self.health.probe_failed(is_final=True, is_silent=is_silent)
            await asyncio.sleep(PROBE_INTERVAL_S)
        self.upstream.close()

    def leave(self) -> None:
        """Give up its place in its model's router. The requests that it has go on."""
        self.health.answers_probes = self.healthy = False
        self._stop_events()
        for rank in self.ranks.values():
            rank.endpoint.replica.healthy, endpoints = False, rank.model.router.endpoints
            if rank.endpoint in endpoints:
                endpoints.remove(rank.endpoint)
                rank.model.note_departure(rank.endpoint.name, rank.totals)
                rank.model.router.wake()

    def probe_soon(self) -> asyncio.Future[None]:
        """Done when a probe that has yet to start has ended. Many share it: never cancel it."""
        self._is_probe_wanted = True
        self._wake.set()
        return self._next_probe

    def eject(self, reason: str) -> None:
        """Send it nothing more until a probe passes."""
        self.health.answers_probes = False
        self._review(reason)

    def note_failure(self) -> None:
        """A request got a 5xx from it, or no whole answer."""
        self.health.request_failed(time.monotonic(), is_needed=self.is_needed())
        self._review("its requests keep failing")

    def drain(self, is_drained: bool) -> None:
        self.health.is_drained = is_drained
        self._review("it is being drained")

    def is_needed(self) -> bool:
        """Whether no other replica of its model is in service."""
        own = [rank.endpoint for rank in self.ranks.values()]
        endpoints = self.model.router.endpoints if self.model else []
        return not any(endpoint.healthy and endpoint not in own for endpoint in endpoints)

    def _review(self, reason: str = "") -> None:
        """Make the router's view follow its health. `reason` is logged if that has ended."""
        if not self.health.answers_probes:
            self._stop_events()
        if self.healthy == self.health.in_service:
            return
        self.healthy = self.health.in_service
        if not self.healthy:
            log.warning("%s (%s) is out of service: %s", self.name, self.url, reason)
        elif self.listing and self.model:
            engine, model = self.listing.dialect.name, quote(self.model.name)
            log.info("%s (%s, %s) serves %s", self.name, self.url, engine, model)
        for rank in self.ranks.values():
            rank.endpoint.replica.healthy = self.healthy
            if self.healthy:
                rank.model.router.slow_start.begin(rank.endpoint)
            rank.model.router.wake()

    async def _probe(self) -> None:
        try:
            await self.control.ask("/health")
            listing = parse_listing(await self.control.ask("/v1/models"))
            scrapes = await self._fetch_scrapes()
            block_size = next((each.block_size for each in scrapes.values()), None)
            model = await self._find_model(listing, block_size or listing.dialect.block_size)
            if model is not self.model or (scrapes and scrapes.keys() != self.ranks.keys()):
                self._join(model, listing, scrapes or [0])
            self._take_listing(listing)
            self._take_scrapes(scrapes)
            if not self.health.answers_probes:  # it may have come back as another release
                capabilities = await listing.dialect.find_capabilities(self.control)
                for rank in self.ranks.values():
                    rank.endpoint.replica.capabilities = capabilities
        except ERRORS as error:
            self._take_failed_probe(error)
            return
        self.health.probe_passed(time.monotonic(), is_needed=self.is_needed())
        if self._events and self._events.done() and (crash := self._events.exception()):
            log.warning("Following the events of %s failed, and starts again: %r", self.name, crash)
            self._events = None
        self._events = self._events or asyncio.create_task(self._follow_events(listing.dialect))
        self._review()

    def _take_failed_probe(self, error: Exception) -> None:
        reason = str(error) or "it does not answer"
        if not (self.listing or self._has_complained):
            self._has_complained = True
            log.warning("%s (%s) is not serving yet: %s", self.name, self.url, reason)
        is_unready = isinstance(error, StatusError) and error.status == 503
        is_final = is_unready or is_refusal(error)
        self.health.probe_failed(is_final=is_final, is_silent=is_silence(error))
        if is_refusal(error):
            self.listing = self.listing and self.listing.without(self.slots.versions)
            self._forget_process()
            for rank in self.ranks.values():
                rank.endpoint.index.clear()
        self._review(reason)

    def _forget_process(self) -> None:
        self.health.process_ended()
        self.slots.forget()

    def _join(self, model: ServedModel, listing: Listing, rank_numbers: Iterable[int]) -> None:
        """Take a place in the model's router. An address can come back with another model."""
        self.leave()
        self.model, self.ranks, numbers = model, {}, list(rank_numbers)
        for number in numbers:
            name = self.name if len(numbers) == 1 else f"{self.name}.{number}"
            rank = Rank(name, model, self._config.rolling_window, self._wake.set)
            rank.endpoint.index.engine_block_size = (
                listing.dialect.block_size or model.chain.block_size
            )
            self.ranks[number] = rank

    def _take_listing(self, listing: Listing) -> None:
        if listing == self.listing and self.healthy:
            return
        self.listing = listing
        has_new_weights = self.slots.take_listing(listing)
        for rank in self.ranks.values():
            endpoint, is_ours = rank.endpoint, listing.dialect.streams_events
            endpoint.replica.adapters, endpoint.replica.max_model_len = (
                listing.adapters,
                listing.max_model_len,
            )
            endpoint.replica.engine, endpoint.replica.announces_when_done = (
                listing.dialect.name,
                is_ours,
            )
            # Our own replica's events say which blocks that has cost.
            if has_new_weights and not (is_ours and endpoint.index.follows_events):
                endpoint.index.clear()
                endpoint.index.saw_every_event = False
            rank.model.review_endpoints()

    async def _scrape_until_next_probe(self) -> None:
        """Scrape when asked, and often if other gateways are sending too."""
        probed_s = time.monotonic()
        while not self._is_probe_wanted:
            interval_s = left_s = probed_s + PROBE_INTERVAL_S - time.monotonic()
            if self.healthy and self.model and self.model.router.has_foreign_load():
                interval_s = max(
                    _MIN_SCRAPE_INTERVAL_S, self.model.router.traffic.typical_prefill_s()
                )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, interval_s)):
                    await self._wake.wait()
            is_due = self._wake.is_set() or interval_s < left_s
            if self._is_probe_wanted or left_s <= 0 or not is_due:
                break
            self._take_scrapes(await self._fetch_scrapes())
        self._wake.clear()
        await asyncio.sleep(max(0, probed_s + _MIN_PROBE_INTERVAL_S - time.monotonic()))

    async def _fetch_scrapes(self) -> dict[int, Scrape]:
        self._wake.clear()
        for rank in self.ranks.values():
            rank.start_scrape()
        try:
            return parse_scrape((await self.control.ask("/metrics")).decode())
        except ERRORS:
            return {}

    def _take_scrapes(self, scrapes: dict[int, Scrape]) -> None:
        for number, rank in self.ranks.items():
            if scrape := scrapes.get(number):
                self.slots.size = scrape.adapter_slots
            if rank.take_scrape(scrape):
                self._forget_process()
                # Our own stream ends with its process, and its next snapshot is the truth.
                if not (self.listing and self.listing.dialect.streams_events):
                    rank.endpoint.index.clear()
                    self.eject("it has restarted")  # a new process may publish on new ports
            rank.model.router.wake()

    async def _follow_events(self, dialect: Dialect) -> None:
        if dialect.streams_events:
            [rank] = self.ranks.values()
            await http_events.follow(self.control, rank)
        else:
            await zmq_events.follow(self.control, dialect, self.ranks)
            log.info("%s publishes no KV events. Its cache is inferred from requests.", self.name)

    def _stop_events(self) -> None:
        if self._events:
            self._events.cancel()
            self._events = None

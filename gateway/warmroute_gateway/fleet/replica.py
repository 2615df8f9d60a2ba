"""Watches one replica: its health, its models, its counters and its events."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

import aiohttp
import msgspec

from warmroute_core.errors import quote
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet import dialects
from warmroute_gateway.fleet.http_events import follow_events
from warmroute_gateway.fleet.listing import Listing, parse_listing
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.rank import Rank
from warmroute_gateway.fleet.scrape import Scrape, parse_scrape
from warmroute_gateway.fleet.zmq_events import Follower, Source, discover
from warmroute_gateway.relay.upstream import Upstream

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
_MIN_SCRAPE_INTERVAL_S = 0.05
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=4)
_FAILURES_TO_EJECT = 2
_PROBE_ERRORS = (aiohttp.ClientError, TimeoutError, ValueError)

ModelFinder = Callable[[Listing, int | None], Awaitable[ServedModel]]


class _NoSuchRouteError(ValueError):
    pass


class Replica:
    def __init__(
        self, name: str, config: GatewayConfig, http: aiohttp.ClientSession, find_model: ModelFinder
    ) -> None:
        self.name = name
        self.url = config.replicas[name]
        self.upstream = Upstream(self.url)
        self.listing: Listing | None = None
        self.model: ServedModel | None = None
        self.ranks: dict[int, Rank] = {}
        """These three are empty until the replica has first answered."""
        self.healthy = False
        self.probed = asyncio.Event()
        self._config = config
        self._http = http
        self._find_model = find_model
        self._failures = 0
        self._scrape_wanted = asyncio.Event()
        self._events: asyncio.Task[None] | None = None

    async def watch(self) -> None:
        try:
            while True:
                try:
                    await self._probe()
                    self.probed.set()
                    await self._scrape_until(time.monotonic() + PROBE_INTERVAL_S)
                except Exception:  # whatever went wrong, the watch must go on
                    log.exception("Probing %s failed", self.name)
                    self.probed.set()
                    await asyncio.sleep(PROBE_INTERVAL_S)
        finally:
            self._stop_events()
            self.upstream.close()

    async def refresh_adapters(self) -> None:
        """Look for a change now, without waiting for the next probe."""
        with contextlib.suppress(*_PROBE_ERRORS):
            listing = parse_listing(await self._get("/v1/models"))
            if self.listing and listing.names == self.listing.names:
                self._take_listing(listing)

    def eject(self, reason: str) -> None:
        """Send it nothing more until a probe passes."""
        if self.healthy:
            log.warning("%s (%s) is out of service: %s", self.name, self.url, reason)
            self._set_healthy(False)
            self._stop_events()

    async def _probe(self) -> None:
        try:
            await self._get("/health")
            listing = parse_listing(await self._get("/v1/models"))
        except _PROBE_ERRORS as error:
            reason = str(error) or "it does not answer"
            self._failures += 1
            if self._failures == 1 and not self.listing:
                log.warning("%s (%s) is not serving yet: %s", self.name, self.url, reason)
            refused = isinstance(error, aiohttp.ClientConnectorError)
            if refused or self._failures >= _FAILURES_TO_EJECT:
                self.eject(reason)
            if refused:  # its process has gone, and its cache with it
                for rank in self.ranks.values():
                    rank.target.index.clear()
            return
        self._failures = 0
        scrapes = await self._fetch_scrapes()
        block_size = next((each.block_size for each in scrapes.values()), None)
        model = await self._find_model(listing, block_size or listing.dialect.block_size)
        if model is not self.model or (scrapes and scrapes.keys() != self.ranks.keys()):
            self._join(model, listing, scrapes or [0])
        self._take_listing(listing)
        self._take_scrapes(scrapes)
        if self._events and self._events.done() and (crash := self._events.exception()):
            log.warning("Following the events of %s failed, and starts again: %r", self.name, crash)
            self._events = None
        self._events = self._events or asyncio.create_task(self._follow_events(listing.dialect))
        if not self.healthy:
            engine = listing.dialect.name
            log.info("%s (%s, %s) serves %s", self.name, self.url, engine, quote(model.name))
        self._set_healthy(True)

    def _join(self, model: ServedModel, listing: Listing, rank_numbers: Iterable[int]) -> None:
        """Take a place in the model's router. An address can come back with another model."""
        self._set_healthy(False)
        self._stop_events()
        for rank in self.ranks.values():
            rank.model.router.targets.remove(rank.target)
        self.model, self.ranks, numbers = model, {}, list(rank_numbers)
        for number in numbers:
            name = self.name if len(numbers) == 1 else f"{self.name}.{number}"
            rank = Rank(name, model, self._config.rolling_window, self._scrape_wanted.set)
            rank.target.index.engine_block_size = (
                listing.dialect.block_size or model.chain.block_size
            )
            self.ranks[number] = rank

    def _take_listing(self, listing: Listing) -> None:
        if listing == self.listing and self.healthy:
            return
        self.listing = listing
        for rank in self.ranks.values():
            target = rank.target
            target.adapters, target.max_model_len = listing.adapters, listing.max_model_len
            target.dialect = listing.dialect.name
            rank.model.review_targets()

    def _set_healthy(self, healthy: bool) -> None:
        self.healthy = healthy
        for rank in self.ranks.values():
            rank.target.healthy = healthy
            rank.model.dispatcher.review()

    async def _scrape_until(self, deadline_s: float) -> None:
        """Between probes, scrape when asked, and often if other gateways are sending too."""
        while (left_s := deadline_s - time.monotonic()) > 0:
            interval_s = left_s
            if self.healthy and self.model and self.model.router.has_company():
                interval_s = max(_MIN_SCRAPE_INTERVAL_S, self.model.router.typical_prefill_s())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, interval_s)):
                    await self._scrape_wanted.wait()
            if not (self._scrape_wanted.is_set() or interval_s < left_s):
                return
            self._take_scrapes(await self._fetch_scrapes())

    async def _fetch_scrapes(self) -> dict[int, Scrape]:
        self._scrape_wanted.clear()
        for rank in self.ranks.values():
            rank.start_scrape()
        try:
            return parse_scrape((await self._get("/metrics")).decode())
        except _PROBE_ERRORS:
            return {}

    def _take_scrapes(self, scrapes: dict[int, Scrape]) -> None:
        for number, rank in self.ranks.items():
            # Our own stream ends with its process, and its next snapshot is the truth.
            is_ours = self.listing and self.listing.dialect is dialects.WARMROUTE
            if rank.take_scrape(scrapes.get(number)) and not is_ours:
                rank.target.index.clear()
                self._stop_events()  # a new process may publish on new ports
            rank.model.dispatcher.review()

    async def _follow_events(self, dialect: dialects.Dialect) -> None:
        if dialect is dialects.WARMROUTE:
            [rank] = self.ranks.values()
            await follow_events(self._http, self.url, self._config.secret, rank)
            return
        sources: dict[int, Source] | None
        sources = None if dialect in (dialects.VLLM, dialects.SGLANG) else {}
        while sources is None:
            try:
                sources = await discover(self.url, dialect, self._get)
            except (_NoSuchRouteError, msgspec.DecodeError):
                sources = {}
            except _PROBE_ERRORS:
                await asyncio.sleep(PROBE_INTERVAL_S)
        if len(self.ranks) == len(sources) == 1:
            sources = dict(zip(self.ranks, sources.values(), strict=True))
        followers = [Follower(sources[n], rank) for n, rank in self.ranks.items() if n in sources]
        for number in self.ranks.keys() - sources.keys():
            self.ranks[number].caught_up.set()
        if not followers:
            log.info("%s publishes no KV events. Its cache is inferred from requests.", self.name)
        async with asyncio.TaskGroup() as group:
            for follower in followers:
                group.create_task(follower.follow())

    def _stop_events(self) -> None:
        if self._events:
            self._events.cancel()
            self._events = None

    async def _get(self, path: str) -> bytes:
        async with self._http.get(
            self.url + path, timeout=_PROBE_TIMEOUT, allow_redirects=False
        ) as response:
            if response.status != 200:
                kind = _NoSuchRouteError if 400 <= response.status < 500 else ValueError
                raise kind(f"GET {path} gave status {response.status}")
            return await response.read()

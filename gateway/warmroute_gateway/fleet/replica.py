"""Watches one replica: its health, its models and its counters."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp

from warmroute_core.errors import quote
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.events import follow_events
from warmroute_gateway.fleet.listing import Listing, parse_listing
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.scrape import Scrape, parse_scrape
from warmroute_gateway.fleet.tally import Tally
from warmroute_gateway.relay.upstream import Upstream
from warmroute_gateway.routing.target import Target

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=4)
_FAILURES_TO_EJECT = 2
_PROBE_ERRORS = (aiohttp.ClientError, TimeoutError, ValueError)

ModelFinder = Callable[[Listing, Scrape], Awaitable[ServedModel]]


class Replica:
    def __init__(
        self,
        name: str,
        config: GatewayConfig,
        http: aiohttp.ClientSession,
        find_model: ModelFinder,
    ) -> None:
        self.name = name
        self.url = config.replicas[name]
        self.upstream = Upstream(self.url)
        self.listing: Listing | None = None
        self.model: ServedModel | None = None
        self.target: Target | None = None
        """These three are None until the replica has first answered."""
        self.tally: Tally | None = None
        """None while it exports no hit counters."""
        self.probed = asyncio.Event()
        self._config = config
        self._http = http
        self._find_model = find_model
        self._scrape: Scrape | None = None
        self._failures = 0
        self._events: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return self.target is not None and self.target.healthy

    async def watch(self) -> None:
        try:
            while True:
                try:
                    await self._probe()
                except Exception:  # whatever went wrong, the watch must go on
                    log.exception("Probing %s failed", self.name)
                self.probed.set()
                await asyncio.sleep(PROBE_INTERVAL_S)
        finally:
            self._stop_events()
            self.upstream.close()

    async def refresh_adapters(self) -> None:
        """Look for a change now, without waiting for the next probe."""
        try:
            listing = parse_listing(await self._get("/v1/models"))
        except _PROBE_ERRORS:
            return
        if self.target and self.listing and listing.names == self.listing.names:
            self.listing, self.target.adapters = listing, listing.adapters

    def eject(self, reason: str) -> None:
        """Send it nothing more until a probe passes."""
        if self.target and self.target.healthy:
            log.warning("%s (%s) is out of service: %s", self.name, self.url, reason)
            self.target.healthy = False
            self._stop_events()

    async def _probe(self) -> None:
        try:
            await self._get("/health")
            listing = parse_listing(await self._get("/v1/models"))
        except _PROBE_ERRORS as error:
            reason = str(error) or "it does not answer"
            self._failures += 1
            if self._failures == 1 and not self.target:
                log.warning("%s (%s) is not serving yet: %s", self.name, self.url, reason)
            refused = isinstance(error, aiohttp.ClientConnectorError)
            if refused or self._failures >= _FAILURES_TO_EJECT:
                self.eject(reason)
            return
        self._failures = 0
        scrape = await self._try_scrape()
        model = await self._find_model(listing, scrape or Scrape())
        target = self._join(model)
        self.listing = listing
        target.adapters, target.max_model_len = listing.adapters, listing.max_model_len
        limits = [each.max_model_len or 0 for each in model.router.targets]
        model.reader.limit_tokens = max(limits) if all(limits) else None
        if scrape:
            self._take_scrape(scrape, model, target)
        if listing.is_ours and not self._events:
            secret = self._config.secret
            following = follow_events(self._http, self.url, secret, target, self._clear_windows)
            self._events = asyncio.create_task(following)
        if not target.healthy:
            log.info("%s (%s) serves %s", self.name, self.url, quote(model.name))
            target.healthy = True

    def _join(self, model: ServedModel) -> Target:
        """Its place in the model's router. An address can come back with another model."""
        if self.model and self.target:
            if self.model is model:
                return self.target
            self.model.router.targets.remove(self.target)
            self._stop_events()
            self.tally = self._scrape = None
        self.model, self.target = model, Target(self.name, model.name, model.chain)
        self.target.healthy = False
        model.router.targets.append(self.target)
        return self.target

    def _take_scrape(self, scrape: Scrape, model: ServedModel, target: Target) -> None:
        earlier, self._scrape = self._scrape or scrape, scrape
        target.caches_prefixes = scrape.caches_prefixes
        if scrape.block_size:
            target.engine_block_size = scrape.block_size
            if scrape.blocks:
                target.capacity_tokens = scrape.blocks * scrape.block_size
        if scrape.restarted_since(earlier):
            target.forget_history()
        if scrape.counts:
            counts, now_s = scrape.counts_since(earlier), time.monotonic()
            self.tally = self.tally or Tally(self._config.rolling_window)
            self.tally.add(now_s, counts)
            model.window.add(now_s, counts.requests, counts.queries, counts.hits)

    def _clear_windows(self) -> None:
        for holder in (self.tally, self.model):
            if holder:
                holder.window.clear()

    def _stop_events(self) -> None:
        if self._events:
            self._events.cancel()
            self._events = None

    async def _try_scrape(self) -> Scrape | None:
        try:
            return parse_scrape((await self._get("/metrics")).decode())
        except _PROBE_ERRORS:
            return None

    async def _get(self, path: str) -> bytes:
        async with self._http.get(
            self.url + path, timeout=_PROBE_TIMEOUT, allow_redirects=False
        ) as response:
            if response.status != 200:
                raise ValueError(f"GET {path} gave status {response.status}")
            return await response.read()

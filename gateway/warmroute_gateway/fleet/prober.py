"""Keeps one replica's state up to date: probes it, scrapes it and starts its event feed."""

import asyncio
import contextlib
import logging
import time

from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.catalog.listing import Listing, parse_listing
from warmroute_gateway.engines.control import (
    ERRORS,
    StatusError,
    is_own_shortage,
    is_refusal,
    is_silence,
)
from warmroute_gateway.fleet import http_events, zmq_events
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.fleet.scrape import Scrape, parse_scrape
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

PROBE_INTERVAL_S = 1.0
MIN_PROBE_INTERVAL_S = 0.1
HEALTH_WAIT_S, SCRAPE_WAIT_S = 2.0, 4.0
_MIN_SCRAPE_INTERVAL_S = 0.05
_NO_SUCH_ROUTE = (400, 404, 405, 501)


class Prober:
    def __init__(self, replica: Replica, catalog: Catalog, tasks: Supervisor) -> None:
        self._replica = replica
        self._catalog = catalog
        self._tasks = tasks
        self._tokenizer: str | None = None
        self._has_one_model, self._has_complained = True, False
        self._has_json_metrics = False

    async def run(self) -> None:
        """Until cancelled."""
        replica = self._replica
        while True:
            probed, replica.next_probe = replica.next_probe, asyncio.Future()
            replica.is_probe_wanted, began_at = False, time.monotonic()
            try:
                await self._probe()
            except ERRORS as error:
                self._take_failure(error, began_at)
            finally:
                probed.set_result(None)
            await self._scrape_until_next_probe()

    async def _probe(self) -> None:
        replica, control = self._replica, self._replica.control
        listing = await _check(replica)
        dialect, is_back = listing.dialect, not replica.health.answers_probes
        if is_back or dialect is not replica.dialect:
            self._tokenizer = await dialect.find_tokenizer(control)
            self._has_json_metrics = False
        # A server's metrics and events do not say which of several models they are about.
        self._has_one_model = len(listing.models) == 1
        scrapes = await self._scrape()
        block_size = (
            next((each.block_size for each in scrapes.values()), None) or dialect.block_size
        )
        finds = [
            self._catalog.model_for(each, block_size, self._tokenizer) for each in listing.models
        ]
        models = await asyncio.gather(*finds)
        ranks = scrapes or {rank for model, rank in replica.endpoints if models == [model]} or [0]
        replica.join(models, ranks, dialect.block_size)
        if listing != replica.listing or not replica.healthy:
            self._take_listing(listing)
        self._take_scrapes(scrapes)
        if not replica.health.answers_probes:  # it may have come back as another release
            replica.capabilities = await dialect.find_capabilities(control)
        is_needed = not replica.healthy and replica.is_last_healthy()
        replica.health.probe_passed(time.monotonic(), is_last_healthy=is_needed)
        if not self._has_one_model:
            for endpoint in replica.endpoints.values():
                endpoint.caught_up.set()
        elif not replica.event_feed:
            follow = http_events.follow if dialect.streams_events else zmq_events.follow
            name = f"Following the events of {replica.name}"
            replica.event_feed = self._tasks.start(name, lambda: follow(replica))
        replica.apply_health()

    def _take_listing(self, listing: Listing) -> None:
        self._replica.take_listing(listing)
        self._catalog.note_change()

    def _take_failure(self, error: Exception, began_at: float) -> None:
        replica, reason = self._replica, str(error) or "it does not answer"
        if not (replica.listing or self._has_complained):
            self._has_complained = True
            log.warning("%s (%s) is not serving yet: %s", replica.name, replica.url, reason)
        is_final = is_refusal(error) or (isinstance(error, StatusError) and error.status == 503)
        if is_own_shortage(error):
            return
        if is_silence(error) and replica.health.last_success_at > began_at:
            return  # it has finished an answer meanwhile, so it is only slow
        replica.health.probe_failed(is_final=is_final, is_silent=is_silence(error))
        if is_refusal(error):
            if replica.listing:
                self._take_listing(replica.listing.without(replica.slots.versions))
            replica.forget_process()
            for endpoint in replica.endpoints.values():
                endpoint.index.clear()
        replica.apply_health(reason)

    async def _scrape_until_next_probe(self) -> None:
        """Scrape when asked, and often if other gateways are sending too."""
        replica, probed_s = self._replica, time.monotonic()
        while not replica.is_probe_wanted:
            interval_s = left_s = probed_s + PROBE_INTERVAL_S - time.monotonic()
            routers = (m.router for m, _ in replica.endpoints if not m.is_routed_elsewhere)
            router = next(routers, None)
            if replica.healthy and router and router.has_foreign_load():
                interval_s = max(_MIN_SCRAPE_INTERVAL_S, router.traffic.typical_prefill_s())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, interval_s)):
                    await replica.wake_prober.wait()
            is_due = replica.wake_prober.is_set() or interval_s < left_s
            if replica.is_probe_wanted or left_s <= 0 or not is_due:
                break
            self._take_scrapes(await self._scrape())
        replica.wake_prober.clear()
        await asyncio.sleep(max(0, probed_s + MIN_PROBE_INTERVAL_S - time.monotonic()))

    async def _scrape(self) -> dict[int, Scrape]:
        """By rank. Empty if it failed."""
        self._replica.wake_prober.clear()
        if not self._has_one_model or self._has_json_metrics:
            return {}
        for endpoint in self._replica.endpoints.values():
            endpoint.start_scrape()
        try:
            page = await self._replica.control.ask("/metrics", timeout_s=SCRAPE_WAIT_S)
            # TensorRT-LLM's is a list of records, which each reader takes away from the others.
            self._has_json_metrics = page.lstrip().startswith((b"[", b"{"))
            return {} if self._has_json_metrics else parse_scrape(page.decode())
        except ERRORS:
            return {}

    def _take_scrapes(self, scrapes: dict[int, Scrape]) -> None:
        replica = self._replica
        if scrapes:
            will_count = replica.dialect.counts_lazily and any(
                s.pool_tokens for s in scrapes.values()
            )
            replica.counts_hits = will_count or any(each.counts for each in scrapes.values())
        for (_, rank), endpoint in replica.endpoints.items():
            if scrape := scrapes.get(rank):
                replica.slots.size = scrape.adapter_slots
            if endpoint.take_scrape(scrape):
                replica.forget_process()
                # Our own stream ends with its process, and its next snapshot is the truth.
                if not replica.dialect.streams_events:
                    endpoint.index.clear()
                    replica.mark_unreachable("it has restarted")  # its event ports may be new
            endpoint.model.router.wake()


async def _check(replica: Replica) -> Listing:
    """Raises if it is dead or says that it is unwell. One that is only busy passes.

    An engine lists its models without waiting for its scheduler, as its health route may.
    """
    listing = parse_listing(await replica.control.ask("/v1/models"))
    try:
        if route := listing.dialect.health_route:
            await replica.control.ask(route, timeout_s=HEALTH_WAIT_S)
    except TimeoutError:
        pass
    except StatusError as error:
        if error.status not in _NO_SUCH_ROUTE:
            raise
    return listing


async def probe_until_idle(replica: Replica) -> None:
    """For one that has left the fleet. If it hangs, its last requests must still fail over."""
    while replica.requests_in_flight:
        is_silent = False
        try:
            await replica.control.ask("/v1/models")
        except ERRORS as error:
            is_silent = is_silence(error)
        replica.health.probe_failed(is_final=True, is_silent=is_silent)
        await asyncio.sleep(PROBE_INTERVAL_S)

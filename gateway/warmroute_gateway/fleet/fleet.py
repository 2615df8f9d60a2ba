"""All the replicas, and the models that they serve between them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

import aiohttp

from warmroute_core.errors import ApiError, quote, unavailable, unknown_model
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.config import GatewayConfig, replica_name
from warmroute_gateway.fleet.adapters import Adapters
from warmroute_gateway.fleet.client import ControlClient
from warmroute_gateway.fleet.kubernetes import Cluster, ServiceWatch
from warmroute_gateway.fleet.listing import Listing
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.rank import Rank
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.relay.upstream import UpstreamError
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.settings.schema import Settings

log = logging.getLogger(__name__)

_TOKENIZER_WAIT_S = 20.0
"""How long a new model's replicas wait for its tokenizer before they serve without it."""
_LOOK_AGAIN_WAIT_S = 1.0
_CATCH_UP_WAIT_S = 10.0
UPKEEP_INTERVAL_S = 0.5


class Place(NamedTuple):
    replica: Replica
    rank: Rank
    rank_number: int | None
    """None unless the replica has several."""


class Fleet:
    def __init__(
        self, config: GatewayConfig, http: aiohttp.ClientSession, tokenizer: Tokenizer | None
    ) -> None:
        self.settings = Settings()
        self.replicas: dict[str, Replica] = {}
        self.models: dict[str, ServedModel] = {}
        self.adapters = Adapters(self.replicas.values())
        self.config = config
        self.services = [
            ServiceWatch(Cluster(http), each, self._review_members) for each in config.k8s_service
        ]
        self._http = http
        self._tokenizer = tokenizer
        self._tokenizer_searches: dict[tuple[str, str | None], asyncio.Task[None]] = {}
        self._watchers: dict[Replica, asyncio.Task[None]] = {}
        self._leaving: set[Replica] = set()
        """No longer members, but still answering."""
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return any(replica.healthy for replica in self.replicas.values())

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self.adapters.declare_from_file(settings.adapters)
        self._review_members()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something until the fleet closes, at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def resolve(self, name: object) -> tuple[ServedModel, str | None]:
        """The base model and the adapter that a request's `model` stands for."""
        if name is not None and not isinstance(name, str):
            raise ApiError(f"`model` must be a string, not {type(name).__name__}.", "model")
        found = self._look_up(name)
        if name in self.adapters.declared and not (found and found[1] is None):  # a base name wins
            await self.adapters.bring_in(name)
            found = self._look_up(name)
        if found is None:  # it may have been loaded a moment ago
            await self.look_again(lambda: self._look_up(name) is not None)
            found = self._look_up(name)
        if found is not None:
            return found
        if not (entries := self.entries()):
            raise unavailable("No replica has answered yet.")
        if not name:
            raise ApiError(f"`model` is missing. Choose one of: {', '.join(entries)}.", "model")
        tenants = (self.settings.tenants or {}).values()
        if name in self.settings.models or any(name in (each.models or ()) for each in tenants):
            raise unavailable(f"No replica serves {quote(name)} yet.")
        raise unknown_model(name, entries)

    async def look_again(self, is_enough: Callable[[], bool]) -> None:
        """Probe now, as what we know can be a second old. Waits briefly, or until `is_enough`."""
        probes = {replica.probe_soon() for replica in self.replicas.values()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_AGAIN_WAIT_S):
                while probes and not is_enough():
                    _, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)

    def place_of(self, endpoint: Endpoint) -> Place:
        """Raises `UpstreamError` if its replica has since gone, or come back as something else."""
        replicas = self.replicas
        replica = replicas.get(endpoint.name) or replicas.get(endpoint.name.rpartition(".")[0])
        for number, rank in replica.ranks.items() if replica else ():
            if replica and rank.endpoint is endpoint:
                return Place(replica, rank, number if len(replica.ranks) > 1 else None)
        raise UpstreamError("it no longer serves this model")

    def entries(self) -> dict[str, dict[str, Any]]:
        """Every model and adapter, as `/v1/models` lists it."""
        entries: dict[str, dict[str, Any]] = {}
        for replica in self.replicas.values():
            for name, entry in replica.listing.entries.items() if replica.listing else ():
                limit = entry.get("max_model_len") or 0
                if name not in entries or limit > (entries[name].get("max_model_len") or 0):
                    entries[name] = entry
        for name, adapter in self.adapters.declared.items():
            if base := entries.get(adapter.model or next(iter(entries), "")):
                unloaded = {"id": name, "root": adapter.path, "parent": base["id"]}
                entries.setdefault(name, base | unloaded)
        return entries

    async def start(self, settings: Settings) -> None:
        """Returns once each replica has been probed, whatever the outcome, and its cache read."""
        self.apply(settings)
        for service in self.services:
            self.spawn(service.follow())
        for service in self.services:
            await service.has_tried.wait()
        replicas = list(self.replicas.values())
        for probed in [replica.probe_soon() for replica in replicas]:
            await asyncio.wait([probed])
        ranks = [rank for replica in replicas for rank in replica.ranks.values()]
        waits = [self.spawn(self.adapters.tend(replica)) for replica in replicas]
        waits += [self.spawn(rank.wait_until_caught_up()) for rank in ranks]
        if waits:
            await asyncio.wait(waits, timeout=_CATCH_UP_WAIT_S)
        self.spawn(self._keep_up())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _review_members(self) -> None:
        """Replicas that are no longer listed get no more requests, and finish those they have."""
        urls = {replica_name(url): url for url in self.settings.replicas}
        for source in (*(each.replicas for each in self.services), self.config.replicas):
            taken = set(source.values())
            urls = {name: url for name, url in urls.items() if url not in taken} | source
        for replica in [each for each in self.replicas.values() if urls.get(each.name) != each.url]:
            log.info("%s (%s) has been removed", replica.name, replica.url)
            del self.replicas[replica.name]
            self._watchers.pop(replica).cancel()
            for rank in replica.ranks.values():
                rank.model.losses["departure"] += 1
            replica.leave()
            self._leaving.add(replica)
            self.spawn(self._see_out(replica))
        for name, url in urls.items():
            if name not in self.replicas:
                control = ControlClient(url, self.config, self._http)
                replica = Replica(name, control, self.config, self._find_model)
                self.replicas[name], self._watchers[replica] = replica, self.spawn(replica.watch())

    async def _see_out(self, replica: Replica) -> None:
        await replica.watch_until_idle()
        self._leaving.remove(replica)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_INTERVAL_S)
            for model in self.models.values():
                model.fit_memory()
            for replica in (*self.replicas.values(), *self._leaving):
                replica.upstream.fail_silent(time.monotonic(), is_hung=replica.health.is_hung)
            for replica in self.replicas.values():
                has_work = self.adapters.declared or replica.slots.versions
                if has_work and replica.healthy and not replica.slots.lock.locked():
                    self.spawn(self.adapters.tend(replica))

    def _look_up(self, name: str | None) -> tuple[ServedModel, str | None] | None:
        if not name:
            models = {replica.model for replica in self.replicas.values() if replica.model}
            return (models.pop(), None) if len(models) == 1 else None
        for replica in self.replicas.values():
            model, listing = replica.model, replica.listing
            if not (model and listing):
                continue
            own = name.removeprefix(listing.dialect.adapter_prefix(model.name))
            if own in listing.entries:
                return model, own if own in listing.adapters else None
        return None

    async def _find_model(self, listing: Listing, block_size: int | None) -> ServedModel:
        name = listing.names[0]
        if name not in self.models:
            model = self.models[name] = ServedModel(name, block_size, self.config)
            if self._tokenizer:
                model.use_tokenizer(self._tokenizer)
        model, searches, source = self.models[name], self._tokenizer_searches, (name, listing.root)
        if not model.reader.any_hasher:  # in a mixed fleet, only some replicas may name one
            if source not in searches:
                searches[source] = self.spawn(model.find_tokenizer(listing.root))
            if not model.router.endpoints:
                await asyncio.wait([searches[source]], timeout=_TOKENIZER_WAIT_S)
        return model


@contextlib.asynccontextmanager
async def open_fleet(config: GatewayConfig, settings: Settings) -> AsyncIterator[Fleet]:
    tokenizer = None
    if config.tokenizer:
        tokenizer = await asyncio.to_thread(Tokenizer.load, config.tokenizer, config.chat_template)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        fleet = Fleet(config, http, tokenizer)
        try:
            await fleet.start(settings)
            yield fleet
        finally:
            await fleet.close()

"""All the replicas, and the models that they serve between them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp

from warmroute_core.errors import ApiError, quote, unknown_model
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.listing import Listing
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.fleet.rank import Rank
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.relay.upstream import UpstreamError
from warmroute_gateway.routing.target import Target

_TOKENIZER_WAIT_S = 20.0
"""How long a new model's replicas wait for its tokenizer before they serve without it."""
_REFRESH_WAIT_S = 1.0
_CATCH_UP_WAIT_S = 10.0


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, headers={"Retry-After": "1"})


class Place(NamedTuple):
    replica: Replica
    rank: Rank
    rank_number: int | None
    """None unless the replica has several."""


class Fleet:
    def __init__(
        self, config: GatewayConfig, http: aiohttp.ClientSession, tokenizer: Tokenizer | None
    ) -> None:
        self.replicas = {
            name: Replica(name, config, http, self._find_model) for name in config.replicas
        }
        self.models: dict[str, ServedModel] = {}
        self._config = config
        self._tokenizer = tokenizer
        self._tokenizer_searches: dict[str, asyncio.Task[None]] = {}
        self._refresh: asyncio.Future[Any] | None = None

    @property
    def ready(self) -> bool:
        return any(replica.healthy for replica in self.replicas.values())

    async def resolve(self, name: object) -> tuple[ServedModel, str | None]:
        """The base model and the adapter that a request's `model` stands for."""
        if name is not None and not isinstance(name, str):
            raise ApiError(f"`model` must be a string, not {quote(name)}.", "model")
        found = self._look_up(name)
        if found is None:
            await self._refresh_adapters()  # it may have been loaded a moment ago
            found = self._look_up(name)
        if found is not None:
            return found
        if not name and self.models:
            served = ", ".join(self.models)
            raise ApiError(f"`model` is missing. Choose one of: {served}.", "model")
        if not self.models:
            raise unavailable("No replica has answered yet.")
        raise unknown_model(name, self.entries())

    def replica_of(self, target: Target) -> Replica:
        return self.replicas[target.name.partition(".")[0]]

    def place_of(self, target: Target) -> Place:
        """Raises `UpstreamError` if its replica has since come back as something else."""
        replica = self.replica_of(target)
        for number, rank in replica.ranks.items():
            if rank.target is target:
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
        return entries

    def _look_up(self, name: str | None) -> tuple[ServedModel, str | None] | None:
        if not name:
            return (next(iter(self.models.values())), None) if len(self.models) == 1 else None
        for replica in self.replicas.values():
            model, listing = replica.model, replica.listing
            if not (model and listing):
                continue
            own = (
                name.removeprefix(f"{model.name}:") if listing.dialect.qualifies_adapters else name
            )
            if own in listing.entries:
                return model, own if own in listing.adapters else None
        return None

    async def _refresh_adapters(self) -> None:
        if self._refresh is None or self._refresh.done():
            healthy = [replica for replica in self.replicas.values() if replica.healthy]
            self._refresh = asyncio.gather(*(replica.refresh_adapters() for replica in healthy))
        await asyncio.wait([self._refresh], timeout=_REFRESH_WAIT_S)

    async def _find_model(self, listing: Listing, block_size: int | None) -> ServedModel:
        name = listing.names[0]
        if name not in self.models:
            model = self.models[name] = ServedModel(name, block_size, self._config)
            if self._tokenizer:
                model.use_tokenizer(self._tokenizer)
            else:
                search = asyncio.create_task(model.find_tokenizer(listing.root))
                self._tokenizer_searches[name] = search
        model = self.models[name]
        if not model.router.targets and name in self._tokenizer_searches:
            await asyncio.wait([self._tokenizer_searches[name]], timeout=_TOKENIZER_WAIT_S)
        return model


@contextlib.asynccontextmanager
async def open_fleet(config: GatewayConfig) -> AsyncIterator[Fleet]:
    """Watch the replicas. Gives the fleet once each has been probed, whatever the outcome."""
    tokenizer = None
    if config.tokenizer:
        tokenizer = await asyncio.to_thread(Tokenizer.load, config.tokenizer, config.chat_template)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        fleet = Fleet(config, http, tokenizer)
        watchers = [asyncio.create_task(replica.watch()) for replica in fleet.replicas.values()]
        try:
            for replica in fleet.replicas.values():
                await replica.probed.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CATCH_UP_WAIT_S):
                    for replica in fleet.replicas.values():
                        for rank in list(replica.ranks.values()):
                            await rank.caught_up.wait()
            yield fleet
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*watchers, return_exceptions=True)

"""The present replicas, with two views of them: the names they serve, and their adapters."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from warmroute_core.bodies import Json
from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.catalog.listing import Listing
from warmroute_gateway.catalog.tokenizers import TokenizerFinder
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.adapters import Adapters
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.tasks import Supervisor

_PROBE_WAIT_S = 1.0


class Fleet:
    def __init__(
        self, config: GatewayConfig, tokenizers: TokenizerFinder, tasks: Supervisor
    ) -> None:
        self.config = config
        self.replicas: dict[str, Replica] = {}
        """By name. Only `Discovery` adds and removes them."""
        self.catalog = Catalog(config, tokenizers, self._listings)
        self.adapters = Adapters(self.replicas.values(), tasks)

    @property
    def ready(self) -> bool:
        return any(replica.healthy for replica in self.replicas.values())

    def entries(self) -> dict[str, Json]:
        return self.catalog.entries(self.adapters.declared)

    async def probe_until(self, is_enough: Callable[[], bool]) -> None:
        """Probe now, as what we know can be a second old. Waits briefly, or until `is_enough`."""
        probes = {replica.probe_soon() for replica in self.replicas.values()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_WAIT_S):
                while probes and not is_enough():
                    _, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)

    def _listings(self) -> Iterator[Listing]:
        return (each.listing for each in self.replicas.values() if each.listing)

"""The present replicas, with two views of them: the names they serve, and their adapters."""

import asyncio
import contextlib
import heapq
from collections.abc import Callable, Iterator, Mapping

from warmroute_core.bodies import Json
from warmroute_gateway.catalog.aliases import alias_entries
from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.catalog.listing import Listing
from warmroute_gateway.catalog.tokenizers import TokenizerFinder
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.fleet.adapters import Adapters
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.fleet.schedule import SMALL_FLEET, ProbeSchedule
from warmroute_gateway.settings.schema import AliasSettings
from warmroute_gateway.tasks import Supervisor

_PROBE_WAIT_S = 1.0


class Fleet:
    def __init__(
        self, config: GatewayConfig, tokenizers: TokenizerFinder, tasks: Supervisor
    ) -> None:
        self.config = config
        self.replicas: dict[str, Replica] = {}
        """By name."""
        self.schedule = ProbeSchedule(self.replicas)
        self.catalog = Catalog(config, tokenizers, self._listings)
        self.adapters = Adapters(self.replicas.values(), tasks)
        self.observers: list[Callable[[Replica], None]] = []
        """Each is called when a replica has come or gone, or may have changed."""

    def add(self, replica: Replica) -> None:
        self.replicas[replica.name], replica.on_change = replica, self._tell_observers
        self._tell_observers(replica)

    def remove(self, replica: Replica) -> None:
        """It gets no more requests, and finishes those that it has."""
        del self.replicas[replica.name]
        replica.remove()
        self.catalog.note_change()

    def _tell_observers(self, replica: Replica) -> None:
        for observe in self.observers:
            observe(replica)

    @property
    def ready(self) -> bool:
        return any(replica.healthy for replica in self.replicas.values())

    def entries(self, aliases: Mapping[str, AliasSettings] | None = None) -> dict[str, Json]:
        """Every name, as `/v1/models` lists it."""
        entries = self.catalog.entries(self.adapters.declared)
        return entries | alias_entries(aliases or {}, entries)

    async def probe_until(self, is_enough: Callable[[], bool]) -> None:
        """Probe now, as what we know can be old. Waits briefly, or until `is_enough`.

        In a large fleet, only the likeliest to have news are probed.
        """
        chosen = heapq.nsmallest(SMALL_FLEET, self.replicas.values(), key=_freshness)
        probes = {replica.probe_soon() for replica in chosen}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_WAIT_S):
                while probes and not is_enough():
                    _, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)

    def _listings(self) -> Iterator[Listing]:
        return (each.listing for each in self.replicas.values() if each.listing)


def _freshness(replica: Replica) -> tuple[bool, float]:
    """Those that do not answer come first, and then those probed longest ago."""
    return replica.health.answers_probes, replica.probed_at

"""Keeps each declared adapter loaded on its home replicas, within their adapter slots."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from functools import partial

from warmroute_core.errors import ApiError, quote, unavailable
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.routing.affinity import rendezvous_weight
from warmroute_gateway.settings.parse import SettingsError
from warmroute_gateway.settings.schema import AdapterSettings
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

_WAIT_FOR_IDLE_S = 10.0
"""After this, an adapter gives up its slot even while in use. Its answers under way finish."""
_GIVE_UP_S = 180.0
_POLL_S = 0.05


class Adapters:
    def __init__(self, replicas: Collection[Replica], tasks: Supervisor) -> None:
        """`replicas` is a live view of the fleet."""
        self.declared: dict[str, AdapterSettings] = {}
        self.on_change: Callable[[], None] = lambda: None
        """Called when `declared` may have changed."""
        self._replicas = replicas
        self._tasks = tasks
        self._from_file: dict[str, AdapterSettings] = {}
        self._used_at: dict[str, float] = {}

    def declare_from_file(self, adapters: dict[str, AdapterSettings]) -> None:
        by_admin = {n: each for n, each in self.declared.items() if n not in self._from_file}
        self._from_file, self.declared = adapters, by_admin | adapters
        self._used_at = {name: at for name, at in self._used_at.items() if name in self.declared}
        self.on_change()

    def declare(self, name: str, adapter: AdapterSettings | None) -> None:
        """At run time, where None withdraws it. The config file's word stands."""
        if name in self._from_file:
            return
        if adapter:
            self.declared[name] = adapter
        else:
            self.declared.pop(name, None)
            self._used_at.pop(name, None)
        self.on_change()

    def version_in_use(self, name: str | None) -> str | None:
        """Of the weights that a request would meet now. None if the adapter is not ours."""
        if name is None or not (adapter := self.declared.get(name)):
            return None
        self.note_use(name)
        versions = [each.slots.versions.get(name, "") for each in self._holders(name)]
        return versions[0] if versions and adapter.version not in versions else adapter.version

    def note_use(self, name: str | None) -> None:
        if name in self.declared:
            self._used_at[name] = time.monotonic()

    def is_loaded(self, name: str) -> bool:
        return bool(self._holders(name))

    def up_to_date(self, name: str, adapter: AdapterSettings) -> list[Replica]:
        return [each for each in self._replicas if each.slots.holds(name, adapter)]

    def check_change(self, adapters: dict[str, AdapterSettings]) -> None:
        """Refuse a config file that adds or changes an adapter with no clear base model."""
        for name, adapter in adapters.items():
            is_ambiguous = adapter.model is None and len(self.base_models()) > 1
            if is_ambiguous and adapter != self._from_file.get(name):
                raise SettingsError(f"`adapters.{name}`: {self.obstacle(name, adapter)}")

    def obstacle(self, name: str, adapter: AdapterSettings) -> str | None:
        """Why an adapter cannot be used, as long as the fleet stays as it is."""
        models = self.base_models()
        listed = [each.listing for each in self._replicas if each.listing]
        if adapter.model is None and len(models) > 1:
            return f"it needs a `model`, since there are several: {', '.join(models)}."
        if self._is_base_name(name):
            return "a base model has that name."
        bases = [each for each in listed if adapter.model is None or adapter.model in each.weights]
        if not bases:
            return f"no replica serves its `model`. There are: {', '.join(models)}."
        if all(each.dialect.adapter_routes is None for each in bases):
            return "the engines of its model cannot load adapters."
        return None

    def reconcile_soon(self) -> list[asyncio.Task[None]]:
        """Start on each replica that may need it."""
        due = [r for r in self._replicas if r.healthy and (self.declared or r.slots.versions)]
        jobs = [partial(self.reconcile, each) for each in due if not each.slots.lock.locked()]
        return [self._tasks.start("Loading adapters", job, restarts=False) for job in jobs]

    async def reconcile(self, replica: Replica) -> None:
        """Bring one replica's adapters in line with what is declared."""
        slots = replica.slots
        async with slots.lock:
            for name in slots.versions.keys() - self.declared.keys():
                await slots.unload(name)
            for name in list(self.declared):
                adapter = self.declared.get(name)
                if not adapter or slots.holds(name, adapter):
                    continue
                able = self._able(name, adapter)
                homes = [each for each in able if name in each.adapters or each.slots.has_room]
                is_stale = name in replica.adapters and replica in able
                if is_stale or replica in homes[: adapter.copies]:
                    await slots.load(name, adapter)

    async def ensure_loaded(self, name: str) -> None:
        """Return once a replica in service has the adapter. Another may lose its slot for that."""
        began_at = time.monotonic()
        while (adapter := self.declared.get(name)) and not self.is_loaded(name):
            waited_s = time.monotonic() - began_at
            able = self._able(name, adapter)
            choices = [(each, None) for each in able if each.slots.has_room] or self._victims(able)
            if not choices or waited_s > _GIVE_UP_S:
                raise unavailable(f"The adapter {quote(name)} is not loaded: {self._why_not(name)}")
            replica, victim = choices[0]
            slots, is_wanted = replica.slots, victim and _is_in_use(victim, replica)
            if slots.lock.locked() or (is_wanted and waited_s < _WAIT_FOR_IDLE_S):
                await asyncio.sleep(_POLL_S)
                continue
            # Shielded, or a client that left would leave us not knowing what was loaded.
            await slots.lock.acquire()
            await asyncio.shield(_swap(replica, victim, name, adapter))

    async def load(self, name: str, adapter: AdapterSettings) -> list[str]:
        """Declare an adapter, and give its holders. If no replica takes it, nothing changes."""
        self._refuse_if_from_file(name)
        earlier = self.declared.get(name)
        self.declare(name, adapter)
        with contextlib.suppress(ApiError):
            await asyncio.gather(*map(self.reconcile, self._replicas))
            await self.ensure_loaded(name)
        if holders := [each.name for each in self.up_to_date(name, adapter)]:
            return holders
        refusals = filter(None, (each.slots.refusal(name, adapter) for each in self._replicas))
        reason = next(refusals, None) or self._why_not(name)
        self.declare(name, earlier)
        raise ApiError(f"The adapter {quote(name)} was not loaded: {reason}", "lora_path")

    def withdraw(self, name: str) -> None:
        """Stop declaring an adapter. Raises if there is nothing to `unload`."""
        self._refuse_if_from_file(name)
        if name not in self.declared and not any(name in each.adapters for each in self._replicas):
            raise ApiError(f"The adapter {quote(name)} is not loaded.", "lora_name", status=404)
        self.declare(name, None)

    async def unload(self, name: str) -> None:
        """From every replica, whoever loaded it there."""
        holders = [each for each in self._replicas if name in each.adapters]
        for replica in holders:
            replica.slots.versions.setdefault(name, "")  # now ours to remove, and to try again
        await asyncio.gather(*(self.reconcile(r) for r in holders if r.health.answers_probes))

    def _refuse_if_from_file(self, name: str) -> None:
        if name in self._from_file:
            message = f"The adapter {quote(name)} is in the config file. Change it there."
            raise ApiError(message, "lora_name", status=409)

    def _holders(self, name: str) -> list[Replica]:
        return [each for each in self._replicas if each.healthy and name in each.adapters]

    def _able(self, name: str, adapter: AdapterSettings) -> list[Replica]:
        """The replicas that could have it, in an order that every gateway agrees on."""
        if self._is_base_name(name):  # once loaded, it would answer that model's requests
            return []
        able = [each for each in self._serving(adapter) if not each.slots.refusal(name, adapter)]
        return sorted(able, key=lambda each: -rendezvous_weight(each.name, name.encode()))

    def _is_base_name(self, name: str) -> bool:
        listed = (each.listing for each in self._replicas if each.listing)
        return any(name in model.names for listing in listed for model in listing.models)

    def _serving(self, adapter: AdapterSettings) -> list[Replica]:
        if adapter.model is None and len(self.base_models()) != 1:
            return []
        able = [each for each in self._replicas if each.healthy and each.slots.can_load]
        return [each for each in able if adapter.model is None or adapter.model in each.weights]

    def base_models(self) -> list[str]:
        return sorted({model.name for each in self._replicas for model, _ in each.endpoints})

    def _victims(self, replicas: list[Replica]) -> list[tuple[Replica, str | None]]:
        """Declared adapters that could give up a slot: idle ones, spare copies, the stalest."""
        ranks = {
            (each, name): (
                _is_in_use(name, each),
                len(self._holders(name)) < 2,
                self._used_at.get(name, 0.0),
            )
            for each in replicas
            for name in each.adapters
            if name in self.declared
        }
        return [*sorted(ranks, key=ranks.__getitem__)]

    def _why_not(self, name: str) -> str:
        if not (adapter := self.declared.get(name)):
            return "it has been unloaded."
        if not self._serving(adapter):
            hint = "" if adapter.model else " With several models, it needs a `model`."
            return f"no healthy replica of its model can load adapters.{hint}"
        if not self._able(name, adapter):
            return "the replicas refuse it. The gateway's log has the cause."
        listed = {other for each in self._able(name, adapter) for other in each.adapters}
        if others := sorted(listed - self.declared.keys()):
            log.warning("Adapter slots are taken by %s, which nobody declared", quote(others, 500))
            return "undeclared adapters take every slot. The gateway's log names those to unload."
        return "no replica has an adapter slot to spare, or none answers."


async def _swap(replica: Replica, victim: str | None, name: str, adapter: AdapterSettings) -> None:
    """Takes over the replica's lock."""
    try:
        if victim:
            await replica.slots.unload(victim)
        if replica.slots.has_room:
            await replica.slots.load(name, adapter)
    finally:
        replica.slots.lock.release()


def _is_in_use(name: str, replica: Replica) -> bool:
    running = [each.prompt for own in replica.endpoints.values() for each in own.in_flight]
    held = [e.request.prompt for model, _ in replica.endpoints for e in model.router.queue.entries]
    return any(prompt.scope.adapter == name for prompt in (*running, *held))

"""The adapters on one replica: which the gateway put there, and loading and unloading them."""

import asyncio
import logging
import secrets
import time
from typing import TYPE_CHECKING

from warmroute_core.errors import quote
from warmroute_gateway.catalog.listing import Listing
from warmroute_gateway.engines.control import ERRORS, PROBE_TIMEOUT_S, StatusError, reason_for
from warmroute_gateway.settings.schema import AdapterSettings

if TYPE_CHECKING:
    from warmroute_gateway.fleet.replica import Replica

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 120.0
RETRY_REFUSED_S = 30.0
_MAX_PATHS_KEPT = 4096


class AdapterSlots:
    def __init__(self, replica: "Replica") -> None:
        self.size: int | None = None
        """How many adapters it can run at once, if it says."""
        self.versions: dict[str, str] = {}
        """Of those that this gateway loaded."""
        self.lock = asyncio.Lock()
        """Held around `load` and `unload`."""
        self._replica, self._name = replica, replica.name
        self._paths: dict[str, object] = {}
        self._refusals: dict[str, tuple[str, float, str]] = {}
        """The version that it refused, when, and why."""

    @property
    def can_load(self) -> bool:
        return self._replica.dialect.adapter_routes is not None

    @property
    def has_room(self) -> bool:
        return self.size is None or len(self._replica.adapters) < self.size

    def holds(self, name: str, adapter: AdapterSettings) -> bool:
        return name in self._replica.adapters and self.versions.get(name) == adapter.version

    def refusal(
        self, name: str, adapter: AdapterSettings, *, at_any_time: bool = False
    ) -> str | None:
        """Why it lately refused these weights, if it did."""
        version, refused_s, reason = self._refusals.get(name, ("", 0.0, ""))
        is_fresh = at_any_time or time.monotonic() - refused_s < RETRY_REFUSED_S
        return reason if version == adapter.version and is_fresh else None

    def take_listing(self, listing: Listing) -> bool:
        """True if someone else has pointed an adapter's name at another path."""
        paths = {name: listing.entries[name].get("root") for name in listing.adapters}
        others = paths.keys() - self.versions.keys()
        has_moved = any(self._paths.get(name, paths[name]) != paths[name] for name in others)
        self._paths = self._paths | paths if len(self._paths) < _MAX_PATHS_KEPT else paths
        return has_moved

    def forget(self) -> None:
        """Its process has ended."""
        self.versions.clear()
        self._refusals.clear()

    async def load(self, name: str, adapter: AdapterSettings) -> None:
        """Failure is logged, and shows in `holds` and `refusal`."""
        # Meanwhile a request may meet either weights, so what it caches must never be hit.
        before, self.versions[name] = self.versions.get(name, ""), secrets.token_hex()
        self._replica.on_change(self._replica)
        body = {"lora_name": name, "lora_path": adapter.path, "load_inplace": True}
        try:
            try:
                await self._post("load_lora_adapter", body)
            except StatusError as error:
                if b"already" not in error.body:
                    raise
                await self._post("unload_lora_adapter", {"lora_name": name})  # it cannot replace
                await self._post("load_lora_adapter", body)
        except ERRORS as error:
            reason = reason_for(error)
            if isinstance(error, StatusError):
                self.versions[name] = before
                self._refusals[name] = adapter.version, time.monotonic(), f"{self._name}: {reason}"
            log.warning("Cannot load adapter %s on %s: %s", quote(name), self._name, reason)
        else:
            self.versions[name] = adapter.version
            self._refusals.pop(name, None)
            log.info("Loaded adapter %s on %s", quote(name), self._name)
        await self._confirm(name)

    async def unload(self, name: str) -> None:
        try:
            await self._post("unload_lora_adapter", {"lora_name": name})
        except ERRORS as error:
            log.warning("Cannot unload %s from %s: %s", quote(name), self._name, reason_for(error))
        await self._confirm(name)

    async def _post(self, route: str, body: object) -> None:
        dialect, ask = self._replica.dialect, self._replica.control.ask
        path = f"{dialect.adapter_routes}/{route}"
        await ask(path, body, timeout_s=_LOAD_TIMEOUT_S, with_secret=dialect.takes_secret)

    async def _confirm(self, name: str) -> None:
        await asyncio.wait([self._replica.probe_soon()], timeout=4 * PROBE_TIMEOUT_S)
        if name not in self._replica.adapters:
            self.versions.pop(name, None)
        self._replica.on_change(self._replica)

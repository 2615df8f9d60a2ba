"""The names that a replica answers to: its model, and the adapters loaded on it."""

import asyncio
import time
from typing import Any

from warmroute_core.errors import ApiError, quote, unknown_model
from warmroute_core.scope import Scope
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.loop import EngineLoop
from warmroute_replica.model.adapter import Adapter, read_adapter
from warmroute_replica.model.weights_digest import short_digest


class ServingModels:
    """The base model and its adapters, by name. Only the event loop loads and unloads."""

    def __init__(self, config: ReplicaConfig, loop: EngineLoop) -> None:
        self._config = config
        self._loop = loop
        self._adapters: dict[str, Adapter] = {}
        self._changing = asyncio.Lock()
        self._created = int(time.time())

    def resolve(self, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` names, or None for the base model. On any thread."""
        if not name or name == self._config.name:
            return None
        if adapter := self._adapters.get(name):
            return adapter
        raise unknown_model(name, [self._config.name, *self._adapters])

    def weights_digest(self, adapter: Adapter | None) -> str:
        base = self._loop.engine.weights_digest
        return short_digest(base, adapter.digest) if adapter else base

    def has_weights_of(self, scope: Scope) -> bool:
        adapter = self._adapters.get(scope.adapter or "")
        return scope.adapter is None or (
            adapter is not None and adapter.digest == scope.adapter_digest
        )

    async def load(self, name: str, path: str, *, replace: bool = False) -> None:
        """Requests under way finish on the weights that they started with."""
        if name == self._config.name:
            raise ApiError(f"{quote(name)} is the base model's name. Choose another.", "lora_name")
        if not name.isprintable():
            raise ApiError(f"The adapter name {quote(name)} is not printable.", "lora_name")
        async with self._changing:
            if name in self._adapters and not replace:
                message = f"Adapter {quote(name)} is already loaded. `load_inplace` replaces it."
                raise ApiError(message, "lora_name")
            engine = self._loop.engine
            adapter = await asyncio.to_thread(read_adapter, name, path, engine.model)
            self._adapters[name] = adapter
            await self._loop.call(lambda: engine.retire_older_weights(adapter))

    def unload(self, name: str) -> None:
        if self._adapters.pop(name, None) is None:
            raise ApiError(f"Adapter {quote(name)} is not loaded.", "lora_name", status=404)

    def listing(self) -> dict[str, Any]:
        """`/v1/models`, with vLLM's extra fields."""
        entries = map(self._entry, [None, *self._adapters.values()])
        return {"object": "list", "data": list(entries)}

    def _entry(self, adapter: Adapter | None) -> dict[str, Any]:
        config = self._config
        return {
            "id": adapter.name if adapter else config.name,
            "root": adapter.path if adapter else config.source,
            "parent": config.name if adapter else None,
            "max_model_len": None if adapter else self._loop.engine.max_model_len,
            "weights_digest": self.weights_digest(adapter),
            "kv_format": None if adapter else self._loop.engine.kv_format,
            "object": "model",
            "created": self._created,
            "owned_by": "warmroute",
        }

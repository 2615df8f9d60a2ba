"""The models that the replicas list, and the names by which they can be asked for."""

from collections.abc import Callable, Iterable

from warmroute_core.bodies import Json
from warmroute_gateway.catalog.listing import Listing
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.catalog.tokenizers import TokenizerFinder
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.settings.schema import AdapterSettings


class Catalog:
    def __init__(
        self,
        config: GatewayConfig,
        tokenizers: TokenizerFinder,
        listings: Callable[[], Iterable[Listing]],
    ) -> None:
        """`listings` gives what the replicas list at the moment."""
        self.models: dict[str, ServedModel] = {}
        """By the first name that their replicas list. A model outlives its replicas."""
        self._config = config
        self._tokenizers = tokenizers
        self._listings = listings

    async def model_for(self, listing: Listing, block_size: int | None) -> ServedModel:
        name = listing.names[0]
        if name not in self.models:
            self.models[name] = ServedModel(name, block_size, self._config)
        await self._tokenizers.provide(self.models[name], listing.root)
        return self.models[name]

    def look_up(self, name: str | None) -> tuple[ServedModel, str | None] | None:
        """The base model and the adapter that a name stands for. No name means the only model."""
        if not name:
            names = {listing.names[0] for listing in self._listings()}
            return (self.models[names.pop()], None) if len(names) == 1 else None
        for listing in self._listings():
            own = name.removeprefix(listing.dialect.adapter_prefix(listing.names[0]))
            if own in listing.entries:
                return self.models[listing.names[0]], own if own in listing.adapters else None
        return None

    def entries(self, declared: dict[str, AdapterSettings]) -> dict[str, Json]:
        """Every model and adapter, loaded or only `declared`, as `/v1/models` lists it."""
        entries: dict[str, Json] = {}
        for listing in self._listings():
            for name, entry in listing.entries.items():
                limit = entry.get("max_model_len") or 0
                if name not in entries or limit > (entries[name].get("max_model_len") or 0):
                    entries[name] = entry
        for name, adapter in declared.items():
            if base := entries.get(adapter.model or next(iter(entries), "")):
                unloaded = {"id": name, "root": adapter.path, "parent": base["id"]}
                entries.setdefault(name, base | unloaded)
        return entries

    def fit_caches(self) -> None:
        """Call now and then, since the fleet's capacity changes."""
        for model in self.models.values():
            if model.reader.hasher and model.router.endpoints:
                model.reader.hasher.pieces.fit(model.router.capacity_tokens())

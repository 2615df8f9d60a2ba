"""Tells the workers of each change to the fleet and the settings, as it happens.

So a worker has heard of a replica before it can be given a plan that names it.
"""

import itertools
import logging
from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec

from warmroute_core.errors import quote
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.prompts.hasher import PromptHasher
from warmroute_gateway.state.channel import Channel, WireMessage
from warmroute_gateway.state.local import State
from warmroute_gateway.workers.messages import (
    AdapterNews,
    CaughtUp,
    EndpointFacts,
    ModelNews,
    ReplicaNews,
    SettingsNews,
)

log = logging.getLogger(__name__)


class NewsFeed:
    def __init__(self, state: State) -> None:
        """Make it before any replica is added."""
        self.replicas: WeakValueDictionary[int, Replica] = WeakValueDictionary()
        """By number."""
        self.channels: set[Channel] = set()
        self._fleet, self._file = state.fleet, state.file
        self._numbers = itertools.count()
        self._told: WeakKeyDictionary[Replica, ReplicaNews] = WeakKeyDictionary()
        self._told_hashers: dict[ServedModel, PromptHasher | None] = {}
        self._fleet.observers.append(self._observe)
        self._fleet.adapters.on_change = lambda: self._publish(self._adapter_news())
        self._file.subscribe(lambda _: self._publish(self._settings_news()))

    def subscribe(self, channel: Channel) -> None:
        self.channels.add(channel)
        for news in self._all_so_far():
            channel.send(news)

    def _all_so_far(self) -> Iterator[WireMessage]:
        yield self._settings_news()
        yield self._adapter_news()
        yield from map(_model_news, self._told_hashers)
        yield from (self._told[each] for each in self._fleet.replicas.values())
        yield CaughtUp()

    def _observe(self, replica: Replica) -> None:
        for model in self._fleet.catalog.models.values():
            if self._told_hashers.get(model, ...) is not model.reader.any_hasher:
                self._told_hashers[model] = model.reader.any_hasher
                if self.channels:
                    self._publish(_model_news(model))
        told = self._told.get(replica)
        news = _replica_news(told.number if told else next(self._numbers), replica)
        if news != told:
            self._told[replica], self.replicas[news.number] = news, replica
            self._publish(news)

    def _publish(self, news: WireMessage) -> None:
        for channel in self.channels:
            channel.send(news)

    def _settings_news(self) -> SettingsNews:
        return SettingsNews(msgspec.json.encode(self._file.settings))

    def _adapter_news(self) -> AdapterNews:
        return AdapterNews(msgspec.json.encode(self._fleet.adapters.declared))


def _model_news(model: ServedModel) -> ModelNews:
    hasher = model.reader.any_hasher
    packed = hasher.tokenizer.to_bytes() if hasher else None
    if hasher and not packed:
        message = "The tokenizer of %s cannot be copied, so workers route its prompts by their text"
        log.warning(message, quote(model.name))
    return ModelNews(model.name, model.chain.block_size, packed)


def _replica_news(number: int, replica: Replica) -> ReplicaNews:
    listing = replica.listing
    return ReplicaNews(
        number,
        replica.name,
        replica.url,
        msgspec.json.encode({"data": list(listing.entries.values())}) if listing else None,
        [
            EndpointFacts(model.name, rank, each.index.engine_block_size, each.pool_tokens)
            for (model, rank), each in replica.endpoints.items()
        ],
        replica.capabilities,
        dict(replica.slots.versions),
        replica.healthy,
        replica.health.is_hung,
        replica.is_removed,
        replica.is_prefill,
        replica.kv,
    )

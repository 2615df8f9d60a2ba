"""A worker's state, all of which its main process keeps."""

import asyncio
import time

import msgspec

from warmroute_core.overload.loop_lag import LoopLag
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.settings.file import LiveSettings
from warmroute_gateway.settings.schema import Settings, TenantSettings
from warmroute_gateway.state import remote_router
from warmroute_gateway.state.async_router import LivePlan
from warmroute_gateway.state.channel import Carrier, Channel, Handlers
from warmroute_gateway.state.local import ResponseOwner, State, look_twice
from warmroute_gateway.state.quota import Leave, Quota
from warmroute_gateway.tasks import Supervisor
from warmroute_gateway.workers import messages
from warmroute_gateway.workers.mirror import MirroredFleet

_NEWS = messages.SettingsNews, messages.AdapterNews, messages.ModelNews, messages.ReplicaNews
_REPLIES = messages.Entered, messages.Spent, messages.Recalled, *remote_router.REPLIES
_LONGEST_ID = 1024
_PING_S = 0.5


class WorkerState(State):
    fleet: MirroredFleet

    def __init__(self, config: GatewayConfig, carrier: Carrier, tasks: Supervisor) -> None:
        self.channel = Channel(carrier, (*_NEWS, messages.CaughtUp, *_REPLIES))
        self.has_caught_up = asyncio.Event()
        self._router = remote_router.RemoteRouter(self.channel)
        super().__init__(MirroredFleet(config, self.channel, tasks), LiveSettings())

    async def follow(self, lag: LoopLag) -> None:
        """Until the channel closes."""
        handlers: Handlers = {
            messages.SettingsNews: self._take_settings,
            messages.AdapterNews: self.fleet.take_adapters,
            messages.ModelNews: self.fleet.take_model,
            messages.ReplicaNews: self.fleet.take_replica,
            messages.CaughtUp: lambda _: self.has_caught_up.set(),
        }
        await self.channel.run(
            handlers, self.channel.keep_pinging(_PING_S, messages.SILENCE_S, lag)
        )

    async def plan(self, model: ServedModel, request: RouteRequest) -> LivePlan | None:
        return await self._router.plan(model, request)

    def remember_response(self, response_id: str, owner: ResponseOwner) -> None:
        super().remember_response(response_id, owner)
        self.channel.send(messages.Remember(response_id, owner))

    async def recall_response(self, response_id: str) -> ResponseOwner | None:
        async def ask() -> ResponseOwner | None:
            recall = messages.Recall(response_id[:_LONGEST_ID])
            return (await self.channel.ask(recall, messages.Recalled)).owner

        if owner := await super().recall_response(response_id):
            return owner
        if owner := await look_twice(ask):
            super().remember_response(response_id, owner)
        return owner

    def _take_settings(self, news: messages.SettingsNews) -> None:
        self.file.replace(msgspec.json.decode(news.settings, type=Settings))

    def _new_quota(self, name: str, settings: TenantSettings) -> Quota:
        return _WorkerQuota(name, settings, self.channel)


class _WorkerQuota(Quota):
    """Its own bucket follows the real one, so that a flood is refused before it is read."""

    def __init__(self, name: str, settings: TenantSettings, channel: Channel) -> None:
        super().__init__(name, settings)
        self._channel, self._name = channel, name

    async def enter(self) -> Leave | None:
        if self.settings.max_concurrent_requests:
            return await look_twice(self._ask_for_place)
        return self._channel.open(messages.Enter(self._name)).cancel  # a reload may set a limit

    async def spend(self, tokens: int, now_s: float) -> float:
        if not self.settings.tokens_per_minute:
            return 0.0
        reply = await self._channel.ask(messages.Spend(self._name, tokens), messages.Spent)
        self.set_spent(reply.spent_tokens, time.monotonic())
        return reply.excess

    def adjust(self, tokens: int, now_s: float) -> None:
        super().adjust(tokens, now_s)
        if tokens and self.settings.tokens_per_minute:
            self._channel.send(messages.Adjust(self._name, tokens))

    async def _ask_for_place(self) -> Leave | None:
        call, has_place = self._channel.open(messages.Enter(self._name)), False
        try:
            has_place = (await call.receive(messages.Entered)).has_place
        finally:
            if not has_place:
                call.cancel()
        return call.cancel if has_place else None

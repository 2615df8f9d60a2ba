"""A worker's state, all of which its main process keeps."""

import asyncio
import time
from collections.abc import Callable, Collection

import msgspec

from warmroute_core.overload.loop_lag import LoopLag
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.responses.store import ResponsePart, ResponseStore, StoredResponse
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.settings.file import LiveSettings
from warmroute_gateway.settings.schema import Settings, TenantSettings
from warmroute_gateway.state import remote_router
from warmroute_gateway.state.async_router import LivePlan
from warmroute_gateway.state.channel import Carrier, Channel, Done, Handlers
from warmroute_gateway.state.local import ResponseOwner, State, look_twice
from warmroute_gateway.state.quota import LeakyBucket, Leave, Quota, Unit
from warmroute_gateway.tasks import Supervisor
from warmroute_gateway.workers import messages
from warmroute_gateway.workers.mirror import MirroredFleet

_NEWS = messages.SettingsNews, messages.AdapterNews, messages.ModelNews, messages.ReplicaNews
_REPLIES = (
    messages.Entered,
    messages.Spent,
    messages.Recalled,
    messages.FoundResponses,
    *remote_router.REPLIES,
)
_LONGEST_ID = 1024
_PING_S = 0.5


class WorkerState(State):
    fleet: MirroredFleet

    def __init__(self, config: GatewayConfig, carrier: Carrier, tasks: Supervisor) -> None:
        self.channel = Channel(carrier, (*_NEWS, messages.CaughtUp, *_REPLIES))
        self.has_caught_up = asyncio.Event()
        self._router = remote_router.RemoteRouter(self.channel)
        super().__init__(MirroredFleet(config, self.channel, tasks), LiveSettings())
        self.responses = _WorkerResponseStore(self.responses.budget_bytes, self.channel)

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


class _WorkerResponseStore(ResponseStore):
    def __init__(self, budget_bytes: Callable[[], float], channel: Channel) -> None:
        super().__init__(budget_bytes)
        self._channel = channel

    async def put(self, tenant: str | None, response: StoredResponse) -> None:
        await self._channel.ask(messages.PutResponse(tenant, response), Done)

    async def find(
        self, tenant: str | None, ids: Collection[str], part: ResponsePart
    ) -> list[StoredResponse]:
        asked = messages.FindResponses(tenant, [*ids], part)
        return (await self._channel.ask(asked, messages.FoundResponses)).responses


class _WorkerQuota(Quota):
    def __init__(self, name: str, settings: TenantSettings, channel: Channel) -> None:
        self._channel, self._name = channel, name
        super().__init__(name, settings)

    async def enter(self) -> Leave | None:
        if self.settings.max_concurrent_requests:
            return await look_twice(self._ask_for_place)
        return self._channel.open(messages.Enter(self._name)).cancel  # a reload may set a limit

    def _new_bucket(self, unit: Unit) -> LeakyBucket:
        return _WorkerBucket(self._name, unit, self._channel)

    async def _ask_for_place(self) -> Leave | None:
        call, has_place = self._channel.open(messages.Enter(self._name)), False
        try:
            has_place = (await call.receive(messages.Entered)).has_place
        finally:
            if not has_place:
                call.cancel()
        return call.cancel if has_place else None


class _WorkerBucket(LeakyBucket):
    """Its own level follows the real one, so that a flood is refused before it is read."""

    def __init__(self, tenant: str, unit: Unit, channel: Channel) -> None:
        super().__init__()
        self._tenant, self._unit, self._channel = tenant, unit, channel

    async def spend(self, amount: int, now_s: float) -> float:
        if not self.limit:
            return 0.0
        asked = messages.Spend(self._tenant, self._unit, amount)
        reply = await self._channel.ask(asked, messages.Spent)
        self.set_spent(reply.spent, time.monotonic())
        return reply.excess

    def adjust(self, amount: int, now_s: float) -> None:
        super().adjust(amount, now_s)
        if amount and self.limit:
            self._channel.send(messages.Adjust(self._tenant, self._unit, amount))

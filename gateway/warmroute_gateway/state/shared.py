"""`--state`: the state of a gateway that is one of several. Without the store, it acts alone."""

import asyncio
import contextlib
import logging
import secrets
from collections import defaultdict
from typing import Any, NoReturn

import msgspec
from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.settings.file import LiveSettings
from warmroute_gateway.settings.schema import AdapterSettings, TenantSettings
from warmroute_gateway.state.async_router import LivePlan
from warmroute_gateway.state.channel import ChannelClosedError
from warmroute_gateway.state.drains import DRAIN, Drains
from warmroute_gateway.state.local import ResponseOwner, Role, State, look_twice
from warmroute_gateway.state.membership import Membership
from warmroute_gateway.state.peers import PATH, Peer, Peers
from warmroute_gateway.state.quota import Quota
from warmroute_gateway.state.registers import Registers
from warmroute_gateway.state.remote_router import RemoteRouter
from warmroute_gateway.state.router_service import RouterService
from warmroute_gateway.state.shared_limits import SharedLimits, SharedQuota
from warmroute_gateway.state.shared_owners import SharedOwners
from warmroute_gateway.state.shared_responses import SharedResponseStore
from warmroute_gateway.state.store import Store, StoreError
from warmroute_gateway.tasks import Supervisor

log = logging.getLogger(__name__)

_ADAPTER = "adapter:"
"""With an adapter's name, it names a register."""
_JOIN_S, _JOIN_POLL_S = 1.0, 0.01


class SharedState(State):
    def __init__(self, fleet: Fleet, file: LiveSettings, admin_url: str, lag: LoopLag) -> None:
        url, secret = fleet.config.state or "", fleet.config.secret
        own = Peer(secrets.token_hex(8), admin_url)
        self._tasks = Supervisor()
        self._store = Store(url, lag, self._assign_routers)
        self._registers = Registers(self._take_news)
        self._membership = Membership(own, secret, self._store, self._registers)
        self._peers = Peers(own, secret, self._tasks, lag, self._assign_routers)
        self._limits = SharedLimits(self._store, own.id)
        self._owners = SharedOwners(self._store)
        self._drains = Drains(fleet, self._registers)
        self._service = RouterService(self, serves_peers=True)
        self._remotes: dict[ServedModel, RemoteRouter] = {}
        self._roles: dict[str, Role] = {}
        self._waiting: defaultdict[ServedModel, set[asyncio.Timeout]] = defaultdict(set)
        self._may_route = False
        super().__init__(fleet, file)
        self.responses = SharedResponseStore(self.responses.budget_bytes, self._store, secret)
        self.admin_routes[PATH] = self._route_for_peer

    async def start(self) -> None:
        """Learn the drains and the adapters, if the store answers."""
        await self._beat(is_starting=True)
        self._tasks.start("Keeping in touch with the store", self._keep_beating)
        self._tasks.start("Sharing limits", self._limits.keep_sending)
        self._tasks.start("Sharing responses' owners", self._owners.keep_sending)

    async def join(self) -> None:
        """Become each model's router or find it, so that no first request is routed alone."""
        self._may_route = True
        self._membership.beat_soon()
        for _ in range(int(_JOIN_S / _JOIN_POLL_S)):
            if not (self._store.is_up and "alone" in self.roles().values()):
                break
            await asyncio.sleep(_JOIN_POLL_S)

    async def close(self) -> None:
        await self._tasks.close()
        with contextlib.suppress(StoreError):
            if self._store.is_up:
                await self._membership.beat(dict.fromkeys(self._membership.routers, False), 0)
        await self._store.close()

    @property
    def is_store_up(self) -> bool:
        return self._store.is_up

    def roles(self) -> dict[str, Role]:
        return {model.name: self._role(model) for model in self._models() if _is_served(model)}

    async def plan(self, model: ServedModel, request: RouteRequest) -> LivePlan | None:
        """A request that is held when the router changes joins the new one's queue."""
        while True:
            try:
                return await self._plan_until_change(model, request)
            except (ChannelClosedError, TimeoutError):
                self._assign_routers()

    async def preview(self, model: ServedModel, request: RouteRequest) -> Json:
        with contextlib.suppress(ChannelClosedError):
            remote = self._remotes.get(model)
            if remote and (preview := await remote.preview(model, request)):
                return preview
        return self.preview_here(model, request)

    def stop_holding(self) -> None:
        """Its followers take back what they have in its queue, and one of them takes the lease."""
        self._may_route = False
        self._peers.dismiss_followers()
        self._membership.beat_soon()
        self._assign_routers()
        super().stop_holding()

    def remember_response(self, response_id: str, owner: ResponseOwner) -> None:
        super().remember_response(response_id, owner)
        self._owners.remember(response_id, owner)

    async def recall_response(self, response_id: str) -> ResponseOwner | None:
        if owner := await super().recall_response(response_id):
            return owner
        if owner := await look_twice(lambda: self._owners.look_up(response_id)):
            super().remember_response(response_id, owner)
        return owner

    async def drain(self, replica: Replica, is_drained: bool) -> None:
        self._drains.set(replica, is_drained)
        await self._membership.spread()

    def requests_in_flight(self, replica: Replica) -> int:
        others = self._membership.others if self._store.is_up else ()
        return replica.requests_in_flight + sum(e.draining.get(replica.url, 0) for e in others)

    async def share_adapter(self, name: str, adapter: AdapterSettings | None) -> None:
        self._registers.set(_ADAPTER + name, adapter)
        await self._membership.spread()

    async def _plan_until_change(
        self, model: ServedModel, request: RouteRequest
    ) -> LivePlan | None:
        """Raises `TimeoutError` if the model gets another router first."""
        remote, waiting = self._remotes.get(model), self._waiting[model]
        async with asyncio.timeout(None) as interruption:
            waiting.add(interruption)
            try:
                # The router may not yet have seen a replica or an adapter that we have.
                plan = await remote.plan(model, request) if remote else None
                return plan or await self.plan_here(model, request)
            finally:
                waiting.remove(interruption)

    async def _route_for_peer(self, request: web.Request) -> web.StreamResponse:
        return await self._peers.serve(request, self._service.handlers)

    def _new_quota(self, name: str, settings: TenantSettings) -> Quota:
        return SharedQuota(name, settings, self._limits)

    def _take_news(self, register: str, value: Any) -> None:
        if register.startswith(DRAIN):
            self._drains.take_news(register.removeprefix(DRAIN))
        elif register.startswith(_ADAPTER):
            adapter = None if value is None else msgspec.convert(value, AdapterSettings)
            self.fleet.adapters.declare(register.removeprefix(_ADAPTER), adapter)

    async def _keep_beating(self) -> NoReturn:
        while True:
            await self._membership.until_due()
            await self._beat()

    async def _beat(self, *, is_starting: bool = False) -> None:
        membership = self._membership
        with contextlib.suppress(StoreError):
            if not self._store.is_up:
                await self._store.connect(is_starting=is_starting)
            self._drains.forget_absent()
            membership.own.draining = self._drains.requests_in_flight()
            leases = {_lease(each): self._may_route and _is_served(each) for each in self._models()}
            if await membership.beat(leases):
                for quota in self.quotas.values():
                    assert isinstance(quota, SharedQuota)
                    quota.restate()
            self._peers.follow(set(membership.routers.values()) - {membership.own.peer})
            self._assign_routers()

    def _assign_routers(self) -> None:
        """Call when the store, a lease or a channel has changed."""
        for model in self._models():
            holder, earlier = self._holder(model), self._remotes.pop(model, None)
            remote = self._peers.routers.get(holder) if holder else None
            if remote := remote if remote and remote.is_open else None:
                self._remotes[model] = remote
            model.is_routed_elsewhere = remote is not None
            if remote is not earlier:
                for interruption in self._waiting[model]:
                    if not interruption.expired():
                        interruption.reschedule(0)
            role = self._role(model)
            if role != "alone" and (remote is not earlier or role != self._roles.get(model.name)):
                router = f"the gateway at {holder.url}" if remote and holder else "this gateway"
                log.info("Requests for %s are routed by %s", quote(model.name), router)
            self._roles[model.name] = role

    def _holder(self, model: ServedModel) -> Peer | None:
        is_sharing = self._store.is_up and self._may_route
        return self._membership.routers.get(_lease(model)) if is_sharing else None

    def _role(self, model: ServedModel) -> Role:
        if model in self._remotes:
            return "follower"
        return "router" if self._holder(model) == self._membership.own.peer else "alone"

    def _models(self) -> list[ServedModel]:
        return list(self.fleet.catalog.models.values())


def _lease(model: ServedModel) -> str:
    """With another block size, a gateway's keys would match none of the router's."""
    return f"{model.chain.block_size}:{model.name}"


def _is_served(model: ServedModel) -> bool:
    return any(each.healthy for each in model.router.all_endpoints)

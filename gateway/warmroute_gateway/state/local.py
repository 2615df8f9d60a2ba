"""The state of a gateway that is alone. Its subclasses share the same things with others."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, TypeVar

from warmroute_core.bodies import Json
from warmroute_gateway.catalog.model import ServedModel
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.responses.store import ResponseStore
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.settings.file import LiveSettings
from warmroute_gateway.settings.schema import AdapterSettings, Settings, TenantSettings
from warmroute_gateway.state.async_router import AsyncRouter, LivePlan
from warmroute_gateway.state.preview import describe_preview
from warmroute_gateway.state.quota import Quota

_T = TypeVar("_T")
_SECOND_LOOK_S = 0.05

Role = Literal["router", "follower", "alone"]
"""A gateway routes a model for all, has another route it, or routes just its own requests."""


class ResponseOwner(NamedTuple):
    """Of a `/v1/responses` answer, which its engine keeps."""

    model: str
    endpoint: str
    tenant: str | None


class State:
    def __init__(self, fleet: Fleet, file: LiveSettings) -> None:
        self.fleet, self.file = fleet, file
        self.quotas: dict[str, Quota] = {}
        """By tenant."""
        self.responses = ResponseStore(lambda: file.settings.limits.responses_mib * 2**20)
        self.admin_routes: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        """Handlers of GET for the admin port, by path. They do their own authentication."""
        self._routers: dict[ServedModel, AsyncRouter] = {}
        file.subscribe(self._take_tenants)

    async def start(self) -> None:
        """Before the replicas are probed."""

    async def join(self) -> None:
        """Once they have been and the admin port is served, before the first request."""

    async def close(self) -> None:
        """After the last request."""

    @property
    def is_store_up(self) -> bool | None:
        """None if there is none."""
        return None

    def roles(self) -> dict[str, Role]:
        """For each model that it can serve, if it is meant to share them."""
        return {}

    async def plan(self, model: ServedModel, request: RouteRequest) -> LivePlan | None:
        """From the model's router, wherever that is. None if no replica can take the request.

        If this raises, the request has left no load behind.
        """
        return await self.plan_here(model, request)

    async def plan_here(self, model: ServedModel, request: RouteRequest) -> LivePlan | None:
        if not (router := self._routers.get(model)):
            router = self._routers[model] = AsyncRouter(model.router)
        plan = await router.plan(request, self.file.settings.limits)
        return LivePlan(model.router, plan) if plan else None

    async def preview(self, model: ServedModel, request: RouteRequest) -> Json:
        """What that router would do, as `/explain` shows it."""
        return self.preview_here(model, request)

    def preview_here(self, model: ServedModel, request: RouteRequest) -> Json:
        return describe_preview(model.router, request, time.monotonic())

    def stop_holding(self) -> None:
        """The gateway is stopping."""
        for model in self.fleet.catalog.models.values():
            model.router.holds = False
            model.router.wake()

    def remember_response(self, response_id: str, owner: ResponseOwner) -> None:
        if model := self.fleet.catalog.models.get(owner.model):
            model.remember_response(response_id, owner.endpoint, owner.tenant)

    async def recall_response(self, response_id: str) -> ResponseOwner | None:
        """Afterwards its model's `responses` have it, if anyone knows it."""
        for model in self.fleet.catalog.models.values():
            if known := model.responses.get(response_id):
                return ResponseOwner(model.name, *known)
        return None

    async def drain(self, replica: Replica, is_drained: bool) -> None:
        """Returns once it holds on every gateway."""
        replica.drain(is_drained)

    def requests_in_flight(self, replica: Replica) -> int:
        """From every gateway, if it is drained."""
        return replica.requests_in_flight

    async def share_adapter(self, name: str, adapter: AdapterSettings | None) -> None:
        """Have the other gateways declare what this one has loaded, or unloaded."""

    def _new_quota(self, name: str, settings: TenantSettings) -> Quota:
        return Quota(name, settings)

    def _take_tenants(self, settings: Settings) -> None:
        earlier, self.quotas = self.quotas, {}
        for name, tenant in (settings.tenants or {}).items():
            quota = self.quotas[name] = earlier.get(name) or self._new_quota(name, tenant)
            quota.take_settings(tenant)


async def look_twice(look: Callable[[], Awaitable[_T | None]]) -> _T | None:
    """A client can have its answer, and ask again elsewhere, before word of that has spread."""
    if found := await look():
        return found
    await asyncio.sleep(_SECOND_LOOK_S)
    return await look()

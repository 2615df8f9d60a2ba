"""Plan: get a request an endpoint, which may mean waiting in its model's queue."""

from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.pipeline.retry import Retries
from warmroute_gateway.state.async_router import LivePlan
from warmroute_gateway.state.local import State


async def next_plan(retries: Retries, fleet: Fleet, state: State) -> LivePlan | None:
    """None if there is to be no further attempt on this model."""
    if retries.are_over:
        return None
    model = retries.model
    if plan := await state.plan(model, retries.route_request):
        return plan
    if retries.can_fall_back:
        return None
    await fleet.probe_until(lambda: model.router.has_candidate(retries.route_request))
    if not model.router.has_candidate(retries.route_request):
        retries.readmit()
    if adapter := retries.route_request.prompt.scope.adapter:
        await fleet.adapters.ensure_loaded(adapter)
    return await state.plan(model, retries.route_request)

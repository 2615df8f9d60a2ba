"""Plan: get a request an endpoint, which may mean waiting in its model's queue."""

from warmroute_core.errors import ApiError
from warmroute_gateway.pipeline.retry import Retries
from warmroute_gateway.state.async_router import LivePlan
from warmroute_gateway.state.local import State


async def next_plan(retries: Retries, state: State) -> LivePlan | None:
    """None if there is to be no further attempt on this model."""
    if retries.are_over:
        return None
    try:
        plan = await state.plan(retries.model, retries.route_request)
        return plan or await _plan_again(retries, state)
    except ApiError as error:
        if not retries.can_fall_back:
            raise
        retries.take_refusal(error)
        return None


async def _plan_again(retries: Retries, state: State) -> LivePlan | None:
    """No replica seemed able to take it. One may have come back, or can load its adapter."""
    fleet, router = state.fleet, retries.model.router
    if not retries.can_fall_back:
        await fleet.probe_until(lambda: router.has_candidate(retries.route_request))
        if not router.has_candidate(retries.route_request):
            retries.readmit()
    if adapter := retries.route_request.prompt.scope.adapter:
        await fleet.adapters.ensure_loaded(adapter)
    return await state.plan(retries.model, retries.route_request)

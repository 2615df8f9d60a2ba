"""The load that each leg of a plan puts on its endpoint, whichever process has made the plan."""

from warmroute_gateway.routing.endpoint import Endpoint, Leg, Pull
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.request import RouteRequest


def acquire_prefill(endpoint: Endpoint, prompt: Prompt, pull: Pull | None, now_s: float) -> Leg:
    """It has no answer to make room for, and its end shows, as a stream's first token does."""
    return endpoint.acquire(prompt, 1, 0, now_s, streamed=True, pull=pull)


def acquire_answer(
    endpoint: Endpoint, request: RouteRequest, reserve_tokens: int, pull: Pull | None, now_s: float
) -> Leg:
    prompt, sequences = request.prompt_for(endpoint), request.sequences
    return endpoint.acquire(
        prompt, sequences, reserve_tokens, now_s, streamed=request.streamed, pull=pull
    )

"""Settle: give back what a request has held, and take in what its answer showed."""

import time

from warmroute_gateway.pipeline.apis import RESPONSES
from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.body import RequestBody
from warmroute_gateway.pipeline.events import RequestInfo, Served
from warmroute_gateway.pipeline.read import ParsedRequest
from warmroute_gateway.state.local import ResponseOwner, State

_KEPT_BYTES = 4 * 2**20


def settle_attempt(attempt: Attempt, state: State) -> None:
    """Release its load, exactly once, however it ended."""
    request, leg, model = attempt.request, attempt.plan.leg, attempt.request.model
    usage = attempt.usage if request.is_predictable and leg.prompt.length else None
    attempt.plan.release(was_prefilled=attempt.was_prefilled, usage=usage)
    if usage and usage.prompt_tokens:
        model.reader.check_count(leg.prompt, attempt.replica.engine, usage.prompt_tokens)
    if attempt.answer_id and request.api is RESPONSES:
        owner = ResponseOwner(model.name, leg.endpoint.name, request.salter.tenant)
        state.remember_response(attempt.answer_id, owner)


def settle_request(info: RequestInfo, request: ParsedRequest) -> Served | None:
    """After its last attempt. None if no replica computed its prompt."""
    now_s, prefilled = time.monotonic(), [each for each in info.attempts if each.was_prefilled]
    if request.tenant:  # it was charged for its prompt on arrival
        request.tenant.quota.adjust(
            _cost(request, info.attempts, prefilled) - request.prompt_tokens, now_s
        )
    if not prefilled:
        request.routing.history.note_unserved()
        return None
    first_at, usage = prefilled[0].first_token_at, prefilled[-1].usage
    later_tokens = usage.output_tokens // request.routing.sequences - 1 if usage else 0
    token_s = (now_s - first_at) / later_tokens if first_at and later_tokens > 0 else None
    ttft_s = first_at and first_at - request.routing.arrived_at
    raw = request.body.raw if request.body.is_light and request.body.size <= _KEPT_BYTES else None
    return Served(info, request, prefilled[-1].plan, usage, ttft_s, token_s, raw)


def settle_body(info: RequestInfo, body: RequestBody) -> None:
    """Last of all. A large body that came to nothing was still work, and its tenant pays for it."""
    body.release()
    has_left_after_reading = info.status == 499 and info.request is not None
    is_own_fault = 400 <= info.status < 500 and info.status != 429 and not has_left_after_reading
    if info.tenant and is_own_fault and not any(each.was_prefilled for each in info.attempts):
        info.tenant.charge_for_reading(body.size, time.monotonic())


def _cost(request: ParsedRequest, attempts: list[Attempt], prefilled: list[Attempt]) -> int:
    """In tokens, against its tenant's limit."""
    if prefilled and (usage := prefilled[-1].usage) and usage.prompt_tokens:
        return usage.prompt_tokens + usage.output_tokens
    if not prefilled and (not attempts or attempts[-1].was_refused):
        return 0
    # With no usage, as when a client leaves early, each event counts as a token.
    return request.prompt_tokens + sum(each.events for each in attempts)

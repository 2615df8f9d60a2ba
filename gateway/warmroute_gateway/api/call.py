"""Reads a client's request into what routing and the relay need of it."""

from typing import Any

import msgspec
from aiohttp import web

from warmroute_core.bodies import Json, parse_object
from warmroute_core.errors import ApiError
from warmroute_core.resume import RESUME_FIELD
from warmroute_core.scope import Scope
from warmroute_gateway.api.apis import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Api,
    batch_in,
    count_in,
    max_tokens_in,
)
from warmroute_gateway.api.salts import Salting
from warmroute_gateway.api.tenants import Tenant
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.routing.endpoint import Endpoint
from warmroute_gateway.routing.request import RouteRequest

_MAX_SEQUENCES = 1024
_TOKEN_TEXT_BYTES = 4
_OVERHEAD_BYTES = 16 * 2**10
"""What holding a request takes beside its body."""
_UNUSUAL = (
    "add_special_tokens",
    "chat_template",
    "previous_response_id",
    "prompt_logprobs",
    "truncate_prompt_tokens",
)
_NOT_FOR_TENANTS = sorted(name for each in DIALECTS.values() for name in each.steering_fields)


class Call(msgspec.Struct, frozen=True):
    """What is kept of a request. Its parsed body is several times larger, and is let go."""

    raw: bytes
    api: Api
    model: ServedModel
    tenant: Tenant | None
    ticket: RouteRequest
    salting: Salting
    changes: dict[str, Any]
    prompt_tokens: int
    """Of all its prompts, as far as we can tell."""
    options_with_usage: Json | None
    """The `stream_options` that would add a usage event, if the client asked for none."""
    is_typical: bool
    """Whether its usage can be compared with what we counted and predicted."""
    may_resume: bool


async def read_call(
    request: web.Request,
    raw: bytes,
    arrival_s: float,
    api: Api,
    fleet: Fleet,
    tenant: Tenant | None,
) -> Call:
    body = parse_object(raw)
    if tenant:
        _check_rights(body, tenant, fleet)
        tenant.spend(0, arrival_s)  # before any adapter gives up its slot for this
    model, adapter = await fleet.resolve(body.get("model"))
    given_salt = body.get("cache_salt")
    client_salt = given_salt if isinstance(given_salt, str) else None
    salting = Salting(fleet.config.secret, tenant.name if tenant else None, client_salt)
    scope = Scope(model.name, adapter, salting.salt(fleet.adapters.version_in_use(adapter)))
    if scope.salt != client_salt and given_salt != client_salt:
        raise ApiError("`cache_salt` must be a string.", "cache_salt")

    session = request.headers.get("x-session-id") or body.get("prompt_cache_key")
    batch = batch_in(body)
    sequences = (count_in(body, "n") or 1) * max(1, len(batch))
    prompt = await api.read(model.reader, body, scope)
    other_rules = model.other_rules.items() if api is CHAT else ()
    variants = {
        name: await model.reader.read_chat(body, scope, rules) for name, rules in other_rules
    }
    ticket = RouteRequest(
        prompt,
        arrival_s,
        streamed=body.get("stream") is True,
        sequences=min(sequences, _MAX_SEQUENCES),
        max_tokens=max_tokens_in(body),
        may_end_sooner=api is MESSAGES,
        priority=priority if type(priority := body.get("priority")) is int else 0,
        size_bytes=len(raw) + len(prompt.text) + _OVERHEAD_BYTES,
        session=session if isinstance(session, str) else None,
        variants=variants,
        flow=tenant.flow if tenant else None,
        needs=api.salts if tenant and not fleet.settings.allow_unsalted_engines else None,
        pinned_to=_maker_of(body.get("previous_response_id"), model, tenant)
        if api is RESPONSES
        else None,
    )
    changes = {k: v for each in DIALECTS.values() for k, v in each.disarm(body).items()}
    is_openai_stream = ticket.streamed and api.has_choices
    return Call(
        raw,
        api,
        model,
        tenant,
        ticket,
        salting,
        changes,
        prompt_tokens=ticket.prompt.length + sum(map(_rough_tokens, batch[1:])),
        options_with_usage=_with_usage(body.get("stream_options")) if is_openai_stream else None,
        is_typical=sequences == 1 and all(body.get(name) is None for name in _UNUSUAL),
        may_resume=is_openai_stream and sequences == 1 and RESUME_FIELD not in body,
    )


def _with_usage(options: object) -> Json | None:
    if not isinstance(options, dict | None) or (options and options.get("include_usage")):
        return None
    # That one has no effect without `include_usage`, and must not gain one.
    kept = {
        name: each for name, each in (options or {}).items() if name != "continuous_usage_stats"
    }
    return kept | {"include_usage": True}


def _rough_tokens(prompt: object) -> int:
    if isinstance(prompt, str):
        return len(prompt.encode()) // _TOKEN_TEXT_BYTES
    return len(prompt) if isinstance(prompt, list) else 0


def _check_rights(body: Json, tenant: Tenant, fleet: Fleet) -> None:
    only_model = next(iter(fleet.models)) if len(fleet.models) == 1 else None
    tenant.check_model(body.get("model") or only_model)
    for name in _NOT_FOR_TENANTS:
        if body.get(name):
            raise ApiError(f"`{name}` is not allowed through this gateway.", name, status=403)


def _maker_of(response_id: object, model: ServedModel, tenant: Tenant | None) -> Endpoint | None:
    """An engine would give any client any stored conversation, so a tenant gets only its own."""
    if not response_id:
        return None
    maker, owner = model.responses.get(str(response_id), (None, None))
    if tenant and owner != tenant.name:
        message = "This gateway knows of no response of yours with that `previous_response_id`."
        raise ApiError(message, "previous_response_id", status=404)
    return maker

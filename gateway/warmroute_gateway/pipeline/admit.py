"""Admit: who is asking, and how much they may have. Each gateway counts limits for itself."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote, too_busy
from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.routing.request import Flow
from warmroute_gateway.settings.schema import TenantSettings

_FREE_BYTES, _TOKEN_TEXT_BYTES = 2**16, 4
"""A refused request costs its tenant a token for so many bytes, after the first so many."""
_STEERING_FIELDS = sorted(name for each in DIALECTS.values() for name in each.steering_fields)
_STEERING_PATHS = [(name, *name.partition(".")[::2]) for name in _STEERING_FIELDS]


class Tenant:
    """It outlives a reload, so its counts do too."""

    def __init__(self, name: str, settings: TenantSettings) -> None:
        self.name = name
        self.settings = settings
        self.flow = Flow()
        self.requests = 0
        self._spent_tokens, self._spent_s = 0.0, 0.0
        """A bucket that leaks `tokens_per_minute`, and when it was last looked at."""
        self._last_refused = 0, 0
        """The bytes and the tokens of a large request that was read and then refused."""

    def may_use(self, model: str) -> bool:
        return self.settings.models is None or model in self.settings.models

    def check_budget(self, body_bytes: int, now_s: float) -> None:
        """Before any work on a body. One as large as the last that was refused counts as that."""
        refused_bytes, refused_tokens = self._last_refused
        self._check(refused_tokens if body_bytes >= 0.9 * refused_bytes else 0, now_s)

    def spend(self, tokens: int, now_s: float, body_bytes: int = 0) -> None:
        try:
            self._check(tokens, now_s)
        except ApiError:
            if body_bytes > _FREE_BYTES:
                self._last_refused = body_bytes, tokens
            raise
        if body_bytes >= 0.9 * self._last_refused[0]:
            self._last_refused = 0, 0
        self.adjust(tokens, now_s)

    def charge_for_reading(self, body_bytes: int, now_s: float) -> None:
        """A minute's tokens at most, so that one slip does not lock a tenant out for long."""
        if (tokens := (body_bytes - _FREE_BYTES) // _TOKEN_TEXT_BYTES) <= 0:
            return
        self._last_refused = body_bytes, tokens
        self.adjust(0, now_s)
        room = max(0.0, (self.settings.tokens_per_minute or 0) - self._spent_tokens)
        self.adjust(min(tokens, int(room)), now_s)

    def _check(self, tokens: int, now_s: float) -> None:
        """A prompt that is larger than the limit has to wait for an empty bucket."""
        self.adjust(0, now_s)
        limit = self.settings.tokens_per_minute
        if limit and (excess := self._spent_tokens + min(max(1, tokens), limit) - limit) > 0:
            message = f"This tenant is over its limit of {limit:,} tokens a minute."
            raise too_busy(message, math.ceil(60 * excess / limit))

    def adjust(self, tokens: int, now_s: float) -> None:
        """Add what an answer turned out to cost, or take off what was never computed."""
        limit = self.settings.tokens_per_minute
        left = max(0.0, self._spent_tokens - (now_s - self._spent_s) * (limit or 0) / 60)
        self._spent_tokens, self._spent_s = max(0.0, left + tokens) if limit else 0.0, now_s


class Tenants:
    def __init__(self) -> None:
        self._by_name: dict[str, Tenant] = {}
        self._by_key: dict[str, Tenant] | None = None

    def apply(self, tenants: dict[str, TenantSettings] | None) -> None:
        earlier, self._by_name, by_key = self._by_name, {}, {}
        for name, settings in (tenants or {}).items():
            tenant = self._by_name[name] = earlier.get(name) or Tenant(name, settings)
            tenant.settings, tenant.flow.weight = settings, settings.weight
            by_key.update(dict.fromkeys(settings.keys, tenant))
        self._by_key = None if tenants is None else by_key

    def authenticate(self, keys: Sequence[str]) -> Tenant | None:
        """None if there are no tenants."""
        if self._by_key is None:
            return None
        for key in keys:
            digest = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
            if tenant := self._by_key.get(digest):
                return tenant
        message = "The API key is not valid." if keys else "Send an API key as a bearer token."
        raise ApiError(message, status=401, headers={"WWW-Authenticate": "Bearer"})


@contextlib.contextmanager
def admit(tenant: Tenant | None, body_bytes: int, now_s: float) -> Iterator[None]:
    """Check its tenant's limits, and count it against them for as long as the block lasts."""
    if tenant:
        if (limit := tenant.settings.max_concurrent_requests) and tenant.requests >= limit:
            raise too_busy(f"This tenant already has its limit of {limit} concurrent requests.", 1)
        tenant.check_budget(body_bytes, now_s)
        tenant.requests += 1
    try:
        yield
    finally:
        if tenant:
            tenant.requests -= 1


def check_rights(tenant: Tenant, body: Json, catalog: Catalog) -> None:
    """A model is refused in the same words whether it exists or not."""
    model = body.get("model") or (next(iter(catalog.models)) if len(catalog.models) == 1 else None)
    if (allowed := tenant.settings.models) is not None and model not in allowed:
        asked = f"may not use {quote(model)}" if model else "must name a model"
        message = f"This key {asked}. It may use: {', '.join(allowed) or 'nothing'}."
        raise ApiError(message, "model", status=403)
    for name, outer, inner in _STEERING_PATHS:
        value = body.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value or isinstance(value, (int, float)):  # rank 0 is a rank, and false is read as 0
            raise ApiError(f"`{name}` is not allowed through this gateway.", name, status=403)

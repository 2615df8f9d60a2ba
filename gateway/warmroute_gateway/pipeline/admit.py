"""Admit: who is asking, and how much they may have. `state/` keeps the counts."""

import hashlib
import math
from collections.abc import Mapping, Sequence

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError, quote, too_busy
from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.settings.schema import AliasSettings, Settings, TenantSettings
from warmroute_gateway.state.quota import Leave, Quota, Unit

_FREE_BYTES, _TOKEN_TEXT_BYTES = 2**16, 4
"""A refused request costs its tenant a token for so many bytes, after the first so many."""
_STEERING_FIELDS = sorted(name for each in DIALECTS.values() for name in each.steering_fields)
_STEERING_PATHS = [(name, *name.partition(".")[::2]) for name in _STEERING_FIELDS]


class Tenant:
    """It outlives a reload, as its quota does."""

    def __init__(self, quota: Quota) -> None:
        self.name, self.flow, self.quota = quota.flow.name, quota.flow, quota
        self._last_refused = 0, 0
        """The bytes and the tokens of a large request that was read and then refused."""

    @property
    def settings(self) -> TenantSettings:
        return self.quota.settings

    @property
    def is_batch(self) -> bool:
        return self.settings.service_class == "batch"

    def may_use(self, name: object, settings: Settings) -> bool:
        """An alias is open to it if it is listed, or if any of its sides is."""
        if (allowed := self.settings.models) is None or name in allowed:
            return True
        alias = settings.aliases.get(name) if isinstance(name, str) else None
        return alias is not None and any(each in allowed for each in alias.sides)

    def part_of(self, name: str, settings: Settings) -> AliasSettings:
        """An alias, less the models that it would lead this tenant to against its list."""
        alias, allowed = settings.aliases[name], self.settings.models
        if allowed is None or name in allowed:
            return alias
        weights = {each: weight for each, weight in alias.weights.items() if each in allowed}
        return AliasSettings(weights, tuple(each for each in alias.fallbacks if each in allowed))

    async def admit(self, body_bytes: int, now_s: float) -> Leave:
        """Check its limits, and count a request against them until the result is called."""
        self.check_budget(body_bytes, now_s)
        if not (leave := await self.quota.enter()):
            limit = self.settings.max_concurrent_requests
            raise too_busy(f"This tenant already has its limit of {limit} concurrent requests.", 1)
        try:
            if excess := await self.quota.buckets["requests"].spend(1, now_s):
                raise self._over_rate("requests", excess)
        except BaseException:
            leave()
            raise
        return leave

    def check_budget(self, body_bytes: int, now_s: float) -> None:
        """Before any work on a body. One as large as the last that was refused counts as that."""
        refused_bytes, refused_tokens = self._last_refused
        tokens = refused_tokens if body_bytes >= 0.9 * refused_bytes else 0
        if excess := self.quota.tokens.excess(tokens, now_s):
            raise self._over_rate("tokens", excess)

    async def spend(self, tokens: int, now_s: float, body_bytes: int = 0) -> None:
        if excess := await self.quota.tokens.spend(tokens, now_s):
            if body_bytes > _FREE_BYTES:
                self._last_refused = body_bytes, tokens
            raise self._over_rate("tokens", excess)
        if body_bytes >= 0.9 * self._last_refused[0]:
            self._last_refused = 0, 0

    def charge_for_reading(self, body_bytes: int, now_s: float) -> None:
        """A minute's tokens at most, so that one slip does not lock a tenant out for long."""
        if (tokens := (body_bytes - _FREE_BYTES) // _TOKEN_TEXT_BYTES) <= 0:
            return
        self._last_refused = body_bytes, tokens
        bucket = self.quota.tokens
        bucket.adjust(min(tokens, int(max(0.0, bucket.limit - bucket.spent(now_s)))), now_s)

    def _over_rate(self, unit: Unit, excess: float) -> ApiError:
        bucket = self.quota.buckets[unit]
        message = f"This tenant is over its limit of {bucket.limit:,} {unit} a minute."
        return too_busy(message, math.ceil(bucket.leak_s(excess)))


class Tenants:
    def __init__(self) -> None:
        self._by_name: dict[str, Tenant] = {}
        self._by_key: dict[str, Tenant] | None = None

    def apply(self, tenants: dict[str, TenantSettings] | None, quotas: Mapping[str, Quota]) -> None:
        earlier, self._by_name, by_key = self._by_name, {}, {}
        for name, settings in (tenants or {}).items():
            tenant = self._by_name[name] = earlier.get(name) or Tenant(quotas[name])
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


def check_rights(tenant: Tenant, body: Json, catalog: Catalog, settings: Settings) -> None:
    """A model is refused in the same words whether it exists or not."""
    model = body.get("model") or (next(iter(catalog.models)) if len(catalog.models) == 1 else None)
    if not tenant.may_use(model, settings):
        allowed = tenant.settings.models or ()
        asked = f"may not use {quote(model)}" if model else "must name a model"
        message = f"This key {asked}. It may use: {', '.join(allowed) or 'nothing'}."
        raise ApiError(message, "model", status=403)
    for name, outer, inner in _STEERING_PATHS:
        value = body.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value or isinstance(value, (int, float)):  # rank 0 is a rank, and false is read as 0
            raise ApiError(f"`{name}` is not allowed through this gateway.", name, status=403)

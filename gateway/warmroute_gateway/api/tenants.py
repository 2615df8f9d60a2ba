"""Who is asking, and how much they may have. Limits are counted by each gateway for itself."""

import hashlib
import math

from aiohttp import web

from warmroute_core.errors import ApiError, quote, too_busy
from warmroute_core.web import bearer_token
from warmroute_gateway.routing.request import Flow
from warmroute_gateway.settings.schema import TenantSettings


class Tenant:
    """It outlives a reload, so its counts do too."""

    def __init__(self, name: str, settings: TenantSettings) -> None:
        self.name = name
        self.settings = settings
        self.flow = Flow()
        self.requests = 0
        self._spent_tokens, self._spent_s = 0.0, 0.0
        """A bucket that leaks `tokens_per_minute`, and when it was last looked at."""

    def may_use(self, model: str) -> bool:
        return self.settings.models is None or model in self.settings.models

    def check_model(self, model: object) -> None:
        """The refusal is the same whether the model exists or not."""
        if (allowed := self.settings.models) is not None and model not in allowed:
            asked = f"may not use {quote(model)}" if model else "must name a model"
            message = f"This key {asked}. It may use: {', '.join(allowed) or 'nothing'}."
            raise ApiError(message, "model", status=403)

    def enter(self) -> None:
        """Count a request. `leave` must follow, unless this raises."""
        if (limit := self.settings.max_concurrent_requests) and self.requests >= limit:
            raise too_busy(f"This tenant already has its limit of {limit} concurrent requests.", 1)
        self.requests += 1

    def leave(self) -> None:
        self.requests -= 1

    def spend(self, tokens: int, now_s: float) -> None:
        """A prompt that is larger than the limit has to wait for an empty bucket."""
        self.adjust(0, now_s)
        limit = self.settings.tokens_per_minute
        if limit and (excess := self._spent_tokens + min(max(1, tokens), limit) - limit) > 0:
            message = f"This tenant is over its limit of {limit:,} tokens a minute."
            raise too_busy(message, math.ceil(60 * excess / limit))
        self.adjust(tokens, now_s)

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

    def authenticate(self, request: web.Request) -> Tenant | None:
        """None if there are no tenants. Anthropic's SDK sends `x-api-key`, and may send both."""
        if self._by_key is None:
            return None
        keys = list(filter(None, (bearer_token(request), request.headers.get("x-api-key"))))
        for key in keys:
            digest = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
            if tenant := self._by_key.get(digest):
                return tenant
        message = "The API key is not valid." if keys else "Send an API key as a bearer token."
        raise ApiError(message, status=401, headers={"WWW-Authenticate": "Bearer"})

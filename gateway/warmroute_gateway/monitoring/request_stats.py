"""Takes in each request that has ended, and works out why its tokens hit or missed."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection

import msgspec

from warmroute_core.bodies import parse_object
from warmroute_gateway.catalog.catalog import Catalog
from warmroute_gateway.monitoring import model_stats
from warmroute_gateway.monitoring.model_stats import Divergence, ModelStats
from warmroute_gateway.monitoring.outcomes import divide_prompt
from warmroute_gateway.monitoring.positions import FieldPosition, locate
from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.recent import STRIDE, PrefixHistory

REQUESTS_KEPT = 2000


class RequestRecord(msgspec.Struct, gc=False):
    """What `/explain` keeps of a request."""

    model: str
    adapter: str | None
    tenant: str | None
    replica: str
    attempts: int
    held_s: float | None
    time_to_first_token_s: float | None
    predicted_cached_tokens: int
    reported_cached_tokens: int | None
    outcomes: dict[str, int]
    divergence: FieldPosition | None
    candidates: dict[str, int]
    """The tokens that each replica had cached when it was sent."""


class RequestStats(Listener):
    def __init__(self) -> None:
        self.by_model: defaultdict[str, ModelStats] = defaultdict(ModelStats)
        self.requests: Counter[tuple[str, str, str]] = Counter()
        """By model, tenant and status."""
        self.records: OrderedDict[tuple[str, str | None], RequestRecord] = OrderedDict()
        """By id and tenant, since clients choose their ids."""
        self._tenants: Collection[str] = ()

    def keep_only(self, tenants: Collection[str]) -> None:
        """The series of a tenant that has left the config file go with it."""
        self._tenants = tenants
        for key in [key for key in self.requests if self._has_left(key[1])]:
            del self.requests[key]
        for stats in self.by_model.values():
            kept = stats.prompt_tokens.items()
            stats.prompt_tokens = {key: each for key, each in kept if not self._has_left(key[1])}

    def _has_left(self, tenant: str | None) -> bool:
        return bool(tenant) and tenant not in self._tenants

    async def keep_time(self, catalog: Catalog) -> None:
        """Until cancelled."""
        while True:
            began_at = time.monotonic()
            for name, model in catalog.models.items():
                self.by_model[name].end_period(model)
            await asyncio.sleep(began_at + model_stats.PERIOD_S - time.monotonic())

    def on_failed_attempt(self, attempt: Attempt, kind: str, reason: str) -> None:
        self.by_model[attempt.request.model.name].failed_attempts[kind] += 1

    def on_end(self, info: RequestInfo) -> None:
        model = info.request.model.name if info.request else ""
        tenant = info.tenant.name if info.tenant else ""
        self.requests[model, "" if self._has_left(tenant) else tenant, str(info.status)] += 1
        if info.request and info.request.is_unreadable:
            self.by_model[model].unreadable_requests += 1
        if (held_s := info.held_s()) is not None:
            self.by_model[model].hold.observe(held_s)

    def on_served(self, served: Served) -> None:
        request, leg = served.request, served.plan.leg
        stats, scope = self.by_model[request.model.name], leg.prompt.scope
        if served.ttft_s is not None:
            stats.count_first_token(served.ttft_s)
        if served.output_token_s is not None:
            stats.time_per_output_token.observe(served.output_token_s)
        if not request.routing.prompt.length:
            return
        outcomes = divide_prompt(served)
        divergence = self._find_change(served, stats, outcomes) if "new" in outcomes else None
        tenant = None if self._has_left(served.tenant) else served.tenant
        stats.count_prompt(scope.adapter or "", tenant or "", outcomes)

        predicted = leg.endpoint.in_engine_tokens(leg)
        reported = served.usage.cached_tokens if served.usage else None
        if reported is not None and request.is_predictable:
            stats.count_prediction(predicted, reported)
        if (speed := request.model.router.speed).is_known:
            hit_share = outcomes.get("cached", 0) + outcomes.get("assumed_cached", 0)
            hit_tokens = leg.prompt.length * hit_share // sum(outcomes.values())
            stats.saved_s = (stats.saved_s or 0) + speed.prefill_s(0, hit_tokens)

        key = served.info.incoming.id, served.tenant
        self.records[key] = RequestRecord(
            scope.model,
            scope.adapter,
            served.tenant,
            leg.endpoint.name,
            len(served.info.attempts),
            served.info.held_s(),
            served.ttft_s,
            predicted,
            reported,
            outcomes,
            divergence,
            {each.name: tokens for each, tokens in served.plan.candidates.items()},
        )
        self.records.move_to_end(key)
        if len(self.records) > REQUESTS_KEPT:
            self.records.popitem(last=False)

    def _find_change(
        self, served: Served, stats: ModelStats, outcomes: dict[str, int]
    ) -> FieldPosition | None:
        """Move to `prompt_changed` whatever of `new` has been seen behind another prefix."""
        request, prompt, total = served.request, served.plan.leg.prompt, sum(outcomes.values())
        seen_bytes = _seen_bytes(prompt, 1 - outcomes["new"] / total)
        if seen_bytes >= len(prompt.text):
            return None
        change = stats.changes.examine(prompt, seen_bytes, request.model.router.capacity_tokens())
        if not change or _only_adds(request.routing.history, request.model.chain.block_size):
            return None
        tokens = min(outcomes["new"], total * change.moved_bytes // prompt.text_bytes)
        outcomes["prompt_changed"], outcomes["new"] = tokens, outcomes["new"] - tokens
        position = FieldPosition("body")
        if served.raw:
            body = parse_object(served.raw)
            position = locate(body, prompt.text, change.diverges_at, is_exact=change.is_exact)
        stats.count_divergence(Divergence(served.tenant, *position, tokens))
        return position


def _seen_bytes(prompt: Prompt, seen_share: float) -> int:
    """How much of its text is known to have come before, behind the same prefix."""
    seen_bytes = int(prompt.text_bytes * seen_share)
    return seen_bytes if prompt.by_text else min(seen_bytes, prompt.recalled_bytes)


def _only_adds(history: PrefixHistory, block_size: int) -> bool:
    """Whether it goes on from the end of an earlier prompt. If so, nothing has changed."""
    earlier = history.previous
    return earlier is not None and earlier.reach_tokens < history.seen_tokens + STRIDE * block_size

"""Takes in each request that has ended, and works out why its tokens hit or missed."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

import msgspec

from warmroute_gateway.fleet.fleet import Fleet
from warmroute_gateway.fleet.model import ServedModel
from warmroute_gateway.monitoring import model_stats
from warmroute_gateway.monitoring.model_stats import ModelStats
from warmroute_gateway.monitoring.outcomes import divide_prompt
from warmroute_gateway.monitoring.positions import FieldPosition, locate
from warmroute_gateway.routing.plan import Plan
from warmroute_gateway.routing.prompt import Prompt, Usage
from warmroute_gateway.routing.recent import STRIDE
from warmroute_gateway.routing.request import RouteRequest

REQUESTS_KEPT = 2000
_MAX_LOCATED_BODY_BYTES = 4 * 2**20
"""A larger one would hold up other requests while it is parsed again."""


class Served(msgspec.Struct, frozen=True):
    """A request whose prompt a replica has computed."""

    request_id: str
    raw: bytes
    model: ServedModel
    tenant: str | None
    ticket: RouteRequest
    plan: Plan
    usage: Usage | None
    is_typical: bool
    """Whether its usage can be compared with what we counted and predicted."""
    attempts: int
    held_s: float
    first_token_s: float | None
    """From its arrival. This and the next are known for streams alone."""
    output_token_s: float | None


class Record(msgspec.Struct, gc=False):
    """What `/explain` keeps of a request."""

    model: str
    adapter: str | None
    tenant: str | None
    replica: str
    attempts: int
    held_s: float
    time_to_first_token_s: float | None
    predicted_cached_tokens: int
    reported_cached_tokens: int | None
    outcomes: dict[str, int]
    divergence: FieldPosition | None
    candidates: tuple[str, ...]
    cached_tokens: list[int]
    """On each of `candidates`, when it was sent."""


class RequestStats:
    def __init__(self) -> None:
        self.on_served: Callable[[Served], None] = lambda _: None
        self.by_model: defaultdict[str, ModelStats] = defaultdict(ModelStats)
        self.requests: Counter[tuple[str, str, str]] = Counter()
        """By model, tenant and status."""
        self.failed_attempts: Counter[tuple[str, str]] = Counter()
        """By model and kind."""
        self.records: OrderedDict[str, Record] = OrderedDict()

    async def keep_time(self, fleet: Fleet) -> None:
        """Until cancelled."""
        while True:
            began_s = time.monotonic()
            for name, model in fleet.models.items():
                self.by_model[name].end_period(model)
            await asyncio.sleep(began_s + model_stats.PERIOD_S - time.monotonic())

    def take(self, served: Served) -> None:
        stats, ticket, leg = self.by_model[served.model.name], served.ticket, served.plan.leg
        if served.first_token_s is not None:
            stats.count_first_token(served.first_token_s)
        if served.output_token_s is not None:
            stats.output_token.observe(served.output_token_s)
        if not ticket.prompt.length:
            return
        self.on_served(served)
        scope = ticket.prompt.scope
        outcomes = divide_prompt(
            ticket.reuse, served.plan, served.usage, is_typical=served.is_typical
        )
        divergence = self._find_change(served, stats, outcomes) if "new" in outcomes else None
        stats.count_prompt(scope.adapter or "", served.tenant or "", outcomes)

        predicted = leg.endpoint.in_engine_tokens(leg)
        reported = served.usage.cached_tokens if served.usage else None
        if reported is not None and served.is_typical:
            stats.count_prediction(predicted, reported)
        if (speed := served.model.router.speed).is_known:
            hit_share = outcomes.get("cached", 0) + outcomes.get("assumed_cached", 0)
            hit_tokens = leg.prompt.length * hit_share // sum(outcomes.values())
            stats.saved_s = (stats.saved_s or 0) + speed.prefill_s(0, hit_tokens)

        candidates, cached_tokens = served.plan.candidates, list(served.plan.candidates.values())
        self.records[served.request_id] = Record(
            scope.model,
            scope.adapter,
            served.tenant,
            leg.endpoint.name,
            served.attempts,
            served.held_s,
            served.first_token_s,
            predicted,
            reported,
            outcomes,
            divergence,
            tuple([each.name for each in candidates]),
            cached_tokens,
        )
        self.records.move_to_end(served.request_id)
        if len(self.records) > REQUESTS_KEPT:
            self.records.popitem(last=False)

    def _find_change(
        self, served: Served, stats: ModelStats, outcomes: dict[str, int]
    ) -> FieldPosition | None:
        """Move to `prompt_changed` whatever of `new` has been seen behind another prefix."""
        prompt, total = served.plan.leg.prompt, sum(outcomes.values())
        seen_bytes = _seen_bytes(prompt, 1 - outcomes["new"] / total)
        if seen_bytes >= len(prompt.text):
            return None
        change = stats.changes.examine(prompt, seen_bytes, served.model.router.capacity_tokens())
        if not change or _only_adds(served):
            return None
        tokens = min(outcomes["new"], total * change.moved_bytes // prompt.text_bytes)
        outcomes["prompt_changed"], outcomes["new"] = tokens, outcomes["new"] - tokens
        place = FieldPosition("body")
        if len(served.raw) <= _MAX_LOCATED_BODY_BYTES:
            body = msgspec.json.decode(served.raw)
            place = locate(body, prompt.text, change.diverges_at, is_exact=change.is_exact)
        stats.count_divergence(served.tenant or "", place, tokens)
        return place


def _seen_bytes(prompt: Prompt, seen_share: float) -> int:
    """How much of its text is known to have come before, behind the same prefix."""
    seen_bytes = int(prompt.text_bytes * seen_share)
    return seen_bytes if prompt.by_text else min(seen_bytes, prompt.recalled_bytes)


def _only_adds(served: Served) -> bool:
    """Whether it goes on from the end of an earlier prompt. If so, nothing has changed."""
    earlier, step = served.ticket.reuse.previous, STRIDE * served.model.chain.block_size
    return earlier is not None and earlier.reach_tokens < served.ticket.reuse.seen_tokens + step

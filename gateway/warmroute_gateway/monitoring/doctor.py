"""Sends each replica a few small requests, to see whether it does what routing relies on."""

import asyncio
import secrets
import time
from typing import Literal, NamedTuple

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_core.scope import Scope
from warmroute_gateway.engines.control import ERRORS, reason_for
from warmroute_gateway.fleet.live_endpoint import LiveEndpoint
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.monitoring.host_tier import has_host_tier, host_tier_advice
from warmroute_gateway.monitoring.sources import Sources
from warmroute_gateway.pipeline.apis import StreamMarkers
from warmroute_gateway.prompts.reader import UNKNOWN_LIMIT_TOKENS
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.routing.endpoint import Capability
from warmroute_gateway.routing.prompt import Prompt, Usage

_ANSWER_WAIT_S = 60.0
EVENT_WAIT_S = 3.0
_MAX_ADAPTERS = 8


class Verdict(NamedTuple):
    status: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str | None = None


async def examine_fleet(sources: Sources) -> list[Json]:
    replicas = [replica for _, replica in sorted(sources.fleet.replicas.items())]
    reports = await asyncio.gather(*(_examine(sources, replica) for replica in replicas))
    return [report for each in reports for report in each]


async def _examine(sources: Sources, replica: Replica) -> list[Json]:
    if not (replica.listing and replica.health.answers_probes):
        detail = f"{replica.url} fails its probes."
        verdict = Verdict("failed", detail, "See the gateway's log and the replica's.")
        return [_report(replica.name, None, {"answers": verdict})]
    reports = []
    for endpoint in list(replica.endpoints.values()):
        verdicts: dict[str, Verdict] = {}
        try:
            await _Examination(sources, endpoint).run(verdicts)
        except ERRORS as error:
            detail = f"A test request failed: {reason_for(error)}."
            verdicts["answers"] = Verdict("failed", detail, "See the replica's log.")
        reports.append(_report(endpoint.name, replica.engine, verdicts))
    return reports


def _report(name: str, engine: str | None, verdicts: dict[str, Verdict]) -> Json:
    findings = [{"check": check, **verdict._asdict()} for check, verdict in verdicts.items()]
    return {"replica": name, "engine": engine, "findings": findings}


class _Examination:
    def __init__(self, sources: Sources, endpoint: LiveEndpoint) -> None:
        self._sources = sources
        self._endpoint, self._model = endpoint, endpoint.model
        self._dialect = endpoint.replica.dialect
        self._salt = secrets.token_hex()
        index, hasher = self._endpoint.index, self._model.reader.any_hasher
        words = 3 * max(index.block_size, index.engine_block_size) + 32
        words = min(words, (self._endpoint.replica.max_model_len or 2**31) // 3)
        text = secrets.token_hex(4) + " the" * words
        self._is_chat = hasher is not None and hasher.tokenizer.has_chat_template
        chat = {"messages": [{"role": "user", "content": text}]}
        self._body: Json = chat if self._is_chat else {"prompt": text}

    async def run(self, verdicts: dict[str, Verdict]) -> None:
        ours = await self._read()
        first = await self._ask(self._model.name, self._salt)
        verdicts["tokens"] = self._check_tokens(ours, first)
        verdicts["metrics"] = self._check_metrics()
        verdicts["events"] = await self._check_events(ours)
        again = await self._ask(self._model.name, self._salt)
        verdicts["cached_tokens"] = self._check_hits(again)
        verdicts["salts"] = await self._check_salts(again.cached_tokens)
        verdicts["adapters"] = await self._check_adapters(again.cached_tokens)
        verdicts["host_tier"] = self._check_host_tier()

    def _check_tokens(self, ours: Prompt | None, usage: Usage) -> Verdict:
        if ours is None:
            remedy = "Start the gateway with --tokenizer NAME."
            return Verdict("failed", "The gateway has no tokenizer, and routes by text.", remedy)
        if ours.length == usage.prompt_tokens:
            return Verdict("ok", f"Both count {ours.length} tokens.")
        detail = f"The gateway counts {ours.length} tokens, and the replica {usage.prompt_tokens}."
        return Verdict("failed", detail, "Give the gateway its --tokenizer and --chat-template.")

    def _check_metrics(self) -> Verdict:
        if self._endpoint.gauges:
            return Verdict("ok", "It reports its load.")
        return self._lacks("Its /metrics does not show its load.", self._dialect.metrics_flag)

    async def _check_events(self, ours: Prompt | None) -> Verdict:
        index = self._endpoint.index
        if not self._endpoint.publishes_events:
            return self._lacks("It publishes no KV events.", self._dialect.events_flag)
        if not index.caches_prefixes:
            return Verdict("skipped", "Its prefix cache is off.")
        if ours and not index.events_name_scopes:
            ours = await self._read(is_salted=False)
            await self._ask(self._model.name, None)
        key, deadline_s = ours and index.last_whole_key(ours), time.monotonic() + EVENT_WAIT_S
        while not (key in index.announced.in_pool if key else index.is_subscribed):
            if time.monotonic() < deadline_s:
                await asyncio.sleep(0.02)
            elif index.is_subscribed:
                detail = "Its events do not show the tokens that the gateway expects."
                return Verdict("failed", detail, "Check --tokenizer and --chat-template.")
            else:
                remedy = self._dialect.lost_events_remedy
                return Verdict("failed", "Its events do not reach the gateway.", remedy)
        if not index.saw_every_event:
            remedy = "Give --kv-events-config a replay_endpoint, and restart the replica."
            return Verdict("failed", "Some of its earlier events were missed.", remedy)
        return Verdict("ok", "They show the test prompt." if key else "They arrive.")

    def _check_hits(self, again: Usage) -> Verdict:
        if again.cached_tokens:
            return Verdict("ok", f"A repeat had {again.cached_tokens} of {again.prompt_tokens}.")
        if again.cached_tokens is None and self._endpoint.index.caches_prefixes:
            return self._lacks("Its answers have no `cached_tokens`.", self._dialect.hits_flag)
        remedy = self._dialect.cache_remedy
        return Verdict("failed", "A repeated prompt was not cached.", remedy)

    async def _check_salts(self, repeat_hit: int | None) -> Verdict:
        settings, able = self._sources.file.settings, self._endpoint.replica.capabilities
        has_some = Capability.SALTS in able and Capability.MESSAGE_SALTS not in able
        if has_some and settings.tenants and not settings.allow_unsalted_engines:
            detail = "Its release ignores `cache_salt` on /v1/messages, so gets no tenant's there."
            return Verdict("failed", detail, "Upgrade the engine.")
        if not repeat_hit:
            return Verdict("skipped", "This needs `cached_tokens`.")
        hit = (await self._ask(self._model.name, secrets.token_hex())).cached_tokens
        if not hit:
            return Verdict("ok", "Another salt shared nothing.")
        detail = f"It ignores `cache_salt`: another salt had {hit} tokens cached."
        if self._dialect.capabilities or self._sources.file.settings.tenants:
            return Verdict("failed", detail, "Upgrade the engine, or keep tenants off it.")
        return Verdict("skipped", f"{detail} No flag changes that, and there are no tenants.")

    async def _check_adapters(self, repeat_hit: int | None) -> Verdict:
        slots, adapters = self._endpoint.replica.slots, self._sources.fleet.adapters
        flag = self._dialect.adapters_flag
        remedy = "Check its path" + (f", and start the replica with {flag}." if flag else ".")
        for name, adapter in adapters.declared.items():
            if refusal := slots.refusal(name, adapter, at_any_time=True):
                return Verdict("failed", f"{quote(name)} was refused by {refusal}", remedy)
        names = self._endpoint.replica.adapters[:_MAX_ADAPTERS]
        for name in names:
            asked = self._dialect.adapter_prefix(self._model.name) + name
            try:
                hit = (await self._ask(asked, self._salt)).cached_tokens
            except ERRORS as error:
                return Verdict("failed", f"{quote(name)} fails: {reason_for(error)}.", remedy)
            if hit:
                detail = f"{quote(name)} shares cached tokens with another model."
                return Verdict("failed", detail, "Upgrade the engine.")
        if not names:
            return Verdict("skipped", "It has none.")
        apart = ", each with a cache of its own" if repeat_hit else ""
        return Verdict("ok", f"{len(names)} answered{apart}.")

    def _check_host_tier(self) -> Verdict:
        """Its lack is never a failure."""
        if has_host_tier(self._endpoint):
            return Verdict("ok", "It keeps evicted blocks in host memory.")
        outcomes = self._sources.stats.by_model[self._model.name].recent_outcomes()
        if advice := host_tier_advice([self._endpoint], outcomes):
            return Verdict(
                "skipped", "It shows none, and its model's prefixes are being evicted.", advice
            )
        return Verdict("skipped", "It shows none.")

    def _lacks(self, detail: str, flag: str | None) -> Verdict:
        if flag:
            return Verdict("failed", detail, f"Start it with {flag}")
        return Verdict("skipped", f"{detail} No flag is known for that.")

    async def _read(self, *, is_salted: bool = True) -> Prompt | None:
        """By the tokenizer, even if that has been set aside."""
        if not (hasher := self._model.reader.any_hasher):
            return None
        scope = Scope(self._model.name, salt=self._salt if is_salted else None)
        reader, rules = self._model.reader, self._dialect.rules
        if self._is_chat:
            return await reader.read_chat_with(hasher, self._body, scope, rules)
        text = self._body["prompt"]
        return await hasher.chain(scope, text, UNKNOWN_LIMIT_TOKENS, add_special_tokens=True)

    async def _ask(self, model: str, salt: str | None) -> Usage:
        path = "/v1/chat/completions" if self._is_chat else "/v1/completions"
        body = self._body | {"model": model, "max_tokens": 1, "cache_salt": salt}
        control, rank = self._endpoint.replica.control, self._endpoint.rank
        answer = await control.ask(path, body, timeout_s=_ANSWER_WAIT_S, rank=rank)
        scanner = AnswerScanner(lambda: None, StreamMarkers())
        scanner.see_body(answer)
        if scanner.usage is None:
            raise ValueError("its answer has no `usage`")
        return scanner.usage

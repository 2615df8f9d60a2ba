"""SGLang."""

import contextlib
import re
import secrets
from collections.abc import Iterable

import msgspec

from warmroute_core.bodies import Json
from warmroute_gateway.engines.control import PROBE_TIMEOUT_S, Control, StatusError
from warmroute_gateway.engines.dialect import COMMON_ROUTES, Bootstrap, Dialect, EventPorts
from warmroute_gateway.engines.sglang_rules import SglangRules
from warmroute_gateway.engines.vllm import PUBLISHER
from warmroute_gateway.routing.endpoint import Capability, KvFacts

_FLUSH_WAIT_S = 10
"""It flushes only when idle, and waits so long for that."""


class _ModelInfo(msgspec.Struct):
    tokenizer_path: str | None = None
    model_path: str | None = None


class _EventConfig(msgspec.Struct):
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1


class _ServerInfo(msgspec.Struct):
    kv_events: _EventConfig | None = None


class _Disaggregation(msgspec.Struct):
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None


class Sglang(Dialect):
    name = "sglang"
    title = "SGLang"
    rules = SglangRules()
    routes = (*COMMON_ROUTES, "/v1/rerank", "/v1/score")
    may_keep_responses = True
    steering_fields = (
        *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("data_parallel_rank", "disagg_prefill_dp_rank", "routed_dp_rank"),
        *("custom_logit_processor", "custom_params", "sampling_params.custom_params"),
        *("extra_key", "input_ids", "lora_path", "rid", "session_params"),
    )
    steering_headers = ("x-override-", "x-sgl-", "x-sglext-")
    pairing_fields = ("bootstrap_room",)
    namespace_field = "extra_key"
    unknown_name_statuses = (400, 404)
    unknown_name_error = re.compile(rb"never been loaded|no longer loaded|LoRA is not enabled")
    too_long_error = re.compile(rb"context length (?:is |of |\()(\d+)|allowed length \((\d+)")
    capabilities = {Capability.SALTS: (0, 5, 12), Capability.MESSAGE_SALTS: (1, 0, 1)}
    health_route = "/ready"  # its /health generates a token, and waits behind any prefill
    version_route = "/server_info"
    adapter_routes = ""
    block_size = 1
    counters = {
        "sglang:num_requests_total": "requests",
        "sglang:prompt_tokens_total": "queries",
        "sglang:cached_tokens_total": "hits",
    }
    gauges = {
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "waiting",
        "sglang:token_usage": "kv_share",
        "sglang:page_size": "block_size",
        "sglang:max_total_num_tokens": "pool_tokens",
        "sglang:lora_pool_slots_total": "adapter_slots",
    }
    tier_metrics = {"sglang:cached_tokens_total": ("hits", "cache_source")}
    rank_label = "dp_rank"
    counts_lazily = True
    events_flag = f"--kv-events-config '{{{PUBLISHER}}}'"
    hits_flag = "--enable-cache-report"
    metrics_flag = "--enable-metrics"
    adapters_flag = "--enable-lora"
    host_tier_flag = "--enable-hierarchical-cache"
    cache_remedy = "Start it without --disable-radix-cache."

    def adapter_prefix(self, model: str) -> str:
        return f"{model}:"

    def bootstrap_fields(self, prefill: Bootstrap) -> Json:
        """The room pairs the halves. It must also be the prefill's rank, modulo their number."""
        room = secrets.randbelow(2**63 // prefill.ranks) * prefill.ranks + prefill.rank
        return {
            "bootstrap_host": prefill.host,
            "bootstrap_port": prefill.port,
            "bootstrap_room": room,
        }

    async def find_kv(self, control: Control, entries: Iterable[Json]) -> KvFacts:
        with contextlib.suppress(StatusError, msgspec.DecodeError):
            info = msgspec.json.decode(await control.ask("/server_info"), type=_Disaggregation)
            if info.disaggregation_mode in ("prefill", "decode"):
                port = info.disaggregation_bootstrap_port or 0
                return KvFacts(self.name, must_split=True, bootstrap_port=port)
        return KvFacts()

    async def find_tokenizer(self, control: Control) -> str | None:
        for route in ("/model_info", "/get_model_info"):  # the second in older releases
            with contextlib.suppress(StatusError, msgspec.DecodeError):
                info = msgspec.json.decode(await control.ask(route), type=_ModelInfo)
                return info.tokenizer_path or info.model_path
        return None

    async def find_event_ports(self, control: Control) -> dict[int, EventPorts]:
        config = msgspec.json.decode(await control.ask("/server_info"), type=_ServerInfo).kv_events
        if config is None:
            return {}
        live, replay = config.endpoint_port_base, config.replay_endpoint_port_base
        return {n: EventPorts(live + n, replay and replay + n) for n in range(config.dp_size)}

    async def reset_cache(self, control: Control, *, external: bool) -> None:
        await control.ask(
            f"/flush_cache?timeout={_FLUSH_WAIT_S}", {}, timeout_s=_FLUSH_WAIT_S + PROBE_TIMEOUT_S
        )


DIALECT = Sglang()

"""SGLang."""

import msgspec

from warmroute_gateway.engines.control import Control
from warmroute_gateway.engines.dialect import Dialect, EventPorts
from warmroute_gateway.engines.sglang_rules import SglangRules
from warmroute_gateway.engines.vllm import PUBLISHER
from warmroute_gateway.routing.endpoint import Capability


class _EventConfig(msgspec.Struct):
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1


class _ServerInfo(msgspec.Struct):
    kv_events: _EventConfig | None = None


class Sglang(Dialect):
    name = "sglang"
    rules = SglangRules()
    steering_fields = ("lora_path", "session_params")
    capabilities = {Capability.SALTS: (0, 5, 12)}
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
    events_flag = f"--kv-events-config '{{{PUBLISHER}}}'"
    hits_flag = "--enable-cache-report"
    metrics_flag = "--enable-metrics"
    adapters_flag = "--enable-lora"
    cache_remedy = "Start it without --disable-radix-cache."

    def adapter_prefix(self, model: str) -> str:
        return f"{model}:"

    async def find_event_ports(self, control: Control) -> dict[int, EventPorts]:
        config = msgspec.json.decode(await control.ask("/server_info"), type=_ServerInfo).kv_events
        if config is None:
            return {}
        live, replay = config.endpoint_port_base, config.replay_endpoint_port_base
        return {n: EventPorts(live + n, replay and replay + n) for n in range(config.dp_size)}

    async def reset_cache(self, control: Control, *, external: bool) -> None:
        await control.ask("/flush_cache", {})


DIALECT = Sglang()

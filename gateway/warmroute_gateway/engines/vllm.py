"""vLLM."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.chat import VLLM_RULES
from warmroute_gateway.engines.control import PROBE_TIMEOUT_S, Control, StatusError
from warmroute_gateway.engines.dialect import COMMON_ROUTES, Dialect, EventPorts
from warmroute_gateway.routing.endpoint import Capability, KvFacts

PUBLISHER = '"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"'
"""Each rank adds its number to both ports, so they must lie well apart."""
_ERASE_TIMEOUT_S = 120.0


class _Publisher(msgspec.Struct):
    publisher: str | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _Prefilled(msgspec.Struct):
    kv_transfer_params: Json | None = None


def _cache_config(labels: dict[str, str]) -> dict[str, Any]:
    config: dict[str, Any] = {"caches_prefixes": labels.get("enable_prefix_caching") != "False"}
    if "scheduling_policy" in labels:
        config["scheduling_policy"] = labels["scheduling_policy"]
    if (size := labels.get("block_size", "")).isdecimal():
        config["block_size"] = int(size)
        if (blocks := labels.get("num_gpu_blocks", "")).isdecimal():
            config["pool_tokens"] = int(size) * int(blocks)
    return config


def _lora_config(labels: dict[str, str]) -> dict[str, Any]:
    slots = labels.get("max_lora", "")
    return {"adapter_slots": int(slots)} if slots.isdecimal() else {}


class Vllm(Dialect):
    name = "vllm"
    title = "vLLM"
    rules = VLLM_RULES
    routes = (*COMMON_ROUTES, "/v1/rerank", "/v1/score")
    may_keep_responses = True
    steering_fields = (
        "ec_transfer_params",
        "kv_transfer_params",
        "vllm_xargs.ec_transfer_params",
        "vllm_xargs.kv_transfer_params",
        "vllm_xargs.prefix_lm_len",
        "vllm_xargs.session_id",
    )
    steering_headers = ("x-vllm-",)
    too_long_error = re.compile(rb"maximum (?:context length is|model length of) (\d+)")
    capabilities = {Capability.SALTS: (0, 10, 2), Capability.MESSAGE_SALTS: (0, 27)}
    prefill_fields = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
    pairing_fields = ("kv_transfer_params",)
    version_route = "/version"
    adapter_routes = "/v1"
    counters = {
        "vllm:request_success_total": "requests",
        "vllm:prompt_tokens_total": "prompt",
        "vllm:prompt_tokens_cached_total": "cached",
        "vllm:prefix_cache_queries_total": "queries",
        "vllm:prefix_cache_hits_total": "hits",
        "vllm:gpu_prefix_cache_queries_total": "block_queries",
        "vllm:gpu_prefix_cache_hits_total": "block_hits",
    }
    gauges = {
        "vllm:num_requests_running": "running",
        "vllm:num_requests_waiting": "waiting",
        "vllm:kv_cache_usage_perc": "kv_share",
        "vllm:gpu_cache_usage_perc": "kv_share",
    }
    tier_metrics = {"vllm:prompt_tokens_cached_by_source_total": ("hits", "source")}
    info_metrics = {
        "vllm:cache_config_info": _cache_config,
        "vllm:lora_requests_info": _lora_config,
    }
    rank_label = "engine"
    events_flag = f"""--kv-events-config '{{"enable_kv_cache_events": true, {PUBLISHER}}}'"""
    hits_flag = "--enable-prompt-tokens-details"
    metrics_flag = "no --disable-log-stats"
    adapters_flag = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    host_tier_flag = "--kv-offloading-size"
    cache_remedy = "Start it without --no-enable-prefix-caching."

    def sanitize(self, body: Json) -> Json:
        """With `kv_cache_report_mode` it would announce hits as stores, with no removals."""
        extras = body.get("vllm_xargs")
        is_armed = isinstance(extras, dict) and extras.pop("kv_cache_report_mode", None)
        return {"vllm_xargs": extras} if is_armed else {}

    def decode_fields(self, prefill_answer: bytes) -> Json:
        try:
            params = msgspec.json.decode(prefill_answer, type=_Prefilled).kv_transfer_params
        except (ValueError, RecursionError):
            return {}
        return {"kv_transfer_params": params} if params else {}

    async def find_kv(self, control: Control, entries: Iterable[Json]) -> KvFacts:
        """No route says whether it has a connector. One that has none keeps no KV when asked."""
        return KvFacts(self.name)

    async def find_event_ports(self, control: Control) -> dict[int, EventPorts]:
        page = await control.ask("/kv_event_sources")
        return {
            rank: EventPorts(port, _port(each.replay_endpoint))
            for rank, each in msgspec.json.decode(page, type=dict[int, _Publisher]).items()
            if each.publisher == "zmq" and (port := _port(each.endpoint)) is not None
        }

    async def reset_cache(self, control: Control, *, external: bool) -> None:
        try:
            answer = await reset_prefix_cache(control, external=external, with_secret=False)
        except StatusError as error:
            if error.status == 404:
                raise ValueError("vLLM has that route only with VLLM_SERVER_DEV_MODE=1") from None
            raise
        if b"false" in answer:
            raise ValueError("vLLM refuses while requests hold blocks")


async def reset_prefix_cache(control: Control, *, external: bool, with_secret: bool) -> bytes:
    path = "/reset_prefix_cache?reset_external=true" if external else "/reset_prefix_cache"
    timeout_s = _ERASE_TIMEOUT_S if external else PROBE_TIMEOUT_S
    return await control.ask(path, {}, timeout_s=timeout_s, with_secret=with_secret)


def _port(address: str | None) -> int | None:
    match = re.fullmatch(r"tcp://.*:(\d+)", address or "")
    return int(match[1]) if match else None


DIALECT = Vllm()

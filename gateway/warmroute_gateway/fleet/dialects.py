"""How the engines differ, outside their metrics and events."""

import contextlib
import re
from dataclasses import dataclass

import msgspec

from warmroute_core.chat import VLLM_RULES, Rules
from warmroute_gateway.fleet.control import Control, StatusError
from warmroute_gateway.routing.endpoint import Capability

Version = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    """What the engine puts in `owned_by`."""
    rules: Rules = VLLM_RULES
    """For turning messages into text."""
    block_size: int | None = None
    """Where the engine does not report one."""
    streams_usage: bool = True
    """Whether it is known to take `stream_options.include_usage`."""
    qualifies_adapters: bool = False
    """Whether an adapter is asked for as `base:adapter`."""
    adapter_routes: str | None = None
    """What comes before `/load_lora_adapter`, if it has that."""
    version_route: str | None = None
    capabilities: tuple[tuple[Capability, Version], ...] = (
        (Capability.SALTS, ()),
        (Capability.MESSAGE_SALTS, ()),
    )
    """Each with the first release that is sure to have it."""
    reset_route: str | None = None
    events_flag: str | None = None
    hits_flag: str | None = None
    metrics_flag: str | None = None
    adapters_flag: str | None = None
    """What to start it with for KV events, `cached_tokens`, its load, and loading adapters."""
    cache_remedy: str = "Turn on its prefix cache."


_PUBLISHER = '"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"'
_CACHE_REMEDY = "Start it without --no-enable-prefix-caching."

WARMROUTE = Dialect(
    "warmroute",
    adapter_routes="/v1",
    capabilities=tuple((each, ()) for each in Capability),
    reset_route="/reset_prefix_cache",
    cache_remedy=_CACHE_REMEDY,
)
VLLM = Dialect(
    "vllm",
    adapter_routes="/v1",
    version_route="/version",
    capabilities=((Capability.SALTS, (0, 10, 2)), (Capability.MESSAGE_SALTS, (0, 27))),
    reset_route="/reset_prefix_cache",
    events_flag=f"""--kv-events-config '{{"enable_kv_cache_events": true, {_PUBLISHER}}}'""",
    hits_flag="--enable-prompt-tokens-details",
    metrics_flag="no --disable-log-stats",
    adapters_flag="--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    cache_remedy=_CACHE_REMEDY,
)
SGLANG = Dialect(
    "sglang",
    Rules(part_separator=" ", keeps_tool_key_order=True, prints_only_chosen_tools=True),
    block_size=1,
    qualifies_adapters=True,
    adapter_routes="",
    version_route="/server_info",
    capabilities=((Capability.SALTS, (0, 5, 12)),),
    reset_route="/flush_cache",
    events_flag=f"--kv-events-config '{{{_PUBLISHER}}}'",
    hits_flag="--enable-cache-report",
    metrics_flag="--enable-metrics",
    adapters_flag="--enable-lora",
    cache_remedy="Start it without --disable-radix-cache.",
)
LLAMA_CPP = Dialect("llamacpp", block_size=1, capabilities=(), metrics_flag="--metrics")
UNKNOWN = Dialect("unknown", streams_usage=False)

DIALECTS = {each.name: each for each in (WARMROUTE, VLLM, SGLANG, LLAMA_CPP, UNKNOWN)}


class _Release(msgspec.Struct):
    version: str = ""


async def find_capabilities(dialect: Dialect, control: Control) -> frozenset[Capability]:
    """An engine that does not say which release it is counts as a recent one."""
    version: Version = ()
    if dialect.version_route:
        with contextlib.suppress(StatusError, msgspec.DecodeError):
            page = await control.ask(dialect.version_route)
            numbers = re.findall(r"\d{1,9}", msgspec.json.decode(page, type=_Release).version)
            version = tuple(map(int, numbers[:3]))
    return frozenset(
        each for each, since in dialect.capabilities if not version or version >= since
    )

"""How the engines differ, outside their metrics and events."""

from dataclasses import dataclass

from warmroute_core.chat import VLLM_RULES, Rules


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


WARMROUTE = Dialect("warmroute")
VLLM = Dialect("vllm")
SGLANG = Dialect(
    "sglang",
    Rules(part_separator=" ", keeps_tool_key_order=True, prints_only_chosen_tools=True),
    block_size=1,
    qualifies_adapters=True,
)
LLAMA_CPP = Dialect("llamacpp", block_size=1)
UNKNOWN = Dialect("unknown", streams_usage=False)

DIALECTS = {each.name: each for each in (WARMROUTE, VLLM, SGLANG, LLAMA_CPP, UNKNOWN)}

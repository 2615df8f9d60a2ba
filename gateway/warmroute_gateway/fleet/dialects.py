"""How the engines differ, outside their metrics and events."""

import contextlib
import re
from dataclasses import dataclass

import msgspec

from warmroute_core.chat import VLLM_RULES, Rules
from warmroute_gateway.fleet.control import Control, StatusError
from warmroute_gateway.routing.target import Ability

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
    abilities: tuple[tuple[Ability, Version], ...] = (
        (Ability.SALTS, ()),
        (Ability.MESSAGE_SALTS, ()),
    )
    """Each with the first release that is sure to have it."""


WARMROUTE = Dialect("warmroute", adapter_routes="/v1", abilities=tuple((a, ()) for a in Ability))
VLLM = Dialect(
    "vllm",
    adapter_routes="/v1",
    version_route="/version",
    abilities=((Ability.SALTS, (0, 10, 2)), (Ability.MESSAGE_SALTS, (0, 27))),
)
SGLANG = Dialect(
    "sglang",
    Rules(part_separator=" ", keeps_tool_key_order=True, prints_only_chosen_tools=True),
    block_size=1,
    qualifies_adapters=True,
    adapter_routes="",
    version_route="/server_info",
    abilities=((Ability.SALTS, (0, 5, 12)),),
)
LLAMA_CPP = Dialect("llamacpp", block_size=1, abilities=())
UNKNOWN = Dialect("unknown", streams_usage=False)

DIALECTS = {each.name: each for each in (WARMROUTE, VLLM, SGLANG, LLAMA_CPP, UNKNOWN)}


class _Release(msgspec.Struct):
    version: str = ""


async def find_abilities(dialect: Dialect, control: Control) -> frozenset[Ability]:
    """An engine that does not say which release it is counts as a recent one."""
    version: Version = ()
    if dialect.version_route:
        with contextlib.suppress(StatusError, msgspec.DecodeError):
            page = await control.ask(dialect.version_route)
            numbers = re.findall(r"\d{1,9}", msgspec.json.decode(page, type=_Release).version)
            version = tuple(map(int, numbers[:3]))
    return frozenset(each for each, since in dialect.abilities if not version or version >= since)

"""KV events: how a replica tells gateways what its cache holds.

On the wire they are JSON Lines, and an empty line is a heartbeat. Names follow vLLM's events.
A "hash" here is an opaque handle, good only for naming a parent or a removal in the same stream.
"""

import enum
from collections.abc import Iterable
from typing import Annotated

import msgspec

EVENTS_PATH = "/v1/kv_events"
HEARTBEAT_S = 2.0


class Tier(enum.StrEnum):
    """Where a block is kept, fastest first. The KV pool is `DEVICE` on a CPU too."""

    DEVICE = "GPU"
    HOST = "CPU"
    DISK = "STORAGE"
    PEER = "PEER"
    """Another replica. Hits can come from there, and no event names it."""

    @property
    def label(self) -> str:
        """In metrics and reports."""
        return self.name.lower()


LOWER_TIERS = (Tier.HOST, Tier.DISK)


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True):
    """Consecutive blocks that can now be hit. `token_ids` covers all of them.

    With no `token_ids`, they are any blocks that another tier holds, and are now in this one too.
    """

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
    block_size: Annotated[int, msgspec.Meta(ge=1, lt=2**32)]
    lora_name: str | None = None
    cache_salt: str | None = None
    medium: Tier = Tier.DEVICE


class BlockRemoved(msgspec.Struct, tag=True, omit_defaults=True):
    block_hashes: list[int]
    medium: Tier = Tier.DEVICE


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared

_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[KVEvent] = msgspec.json.Decoder(KVEvent)


def encode_events(events: Iterable[KVEvent]) -> bytes:
    return _encoder.encode_lines(events)


class EventDecoder:
    """Reads a stream that arrives in pieces of any size."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[KVEvent]:
        """The events that `data` completes. Raises `msgspec.DecodeError` on anything else."""
        lines, _, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        try:
            return _decoder.decode_lines(lines)
        except RecursionError:
            raise msgspec.DecodeError("an event is nested too deeply") from None

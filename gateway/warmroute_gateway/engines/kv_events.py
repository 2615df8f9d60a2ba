"""Decodes the KV events of stock vLLM and SGLang, in every encoding, into our own.

Only what is sure to match a prompt's keys is kept: full-attention blocks of text.
"""

from typing import Any

import msgspec

from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored, KVEvent, Tier

_ARRAY_FIELDS = {
    "BlockStored": (
        "type",
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
    ),
    "BlockRemoved": ("type", "block_hashes", "medium", "group_idx"),
}
_TIERS: dict[str | None, Tier] = {
    **dict.fromkeys((None, "GPU"), Tier.DEVICE),
    **dict.fromkeys(("CPU", "CPU_PINNED"), Tier.HOST),
    **dict.fromkeys(("STORAGE", "FS", "OBJ", "DISK", "EXTERNAL"), Tier.DISK),
}
_WHOLE_CONTEXT_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_MEDIA_PADDING = 1_000_000
"""SGLang puts ids from here up in the place of media."""


class EngineEventDecoder:
    """For one publisher. Only stores say what kind a group is, so it remembers for removals."""

    def __init__(self) -> None:
        self.names_scopes = True
        """False once the engine proves too old to say a block's salt and adapter."""
        self._group: int | None = None

    def decode(self, payload: bytes) -> list[KVEvent]:
        """Raises `ValueError` if the payload is not a batch of events."""
        try:
            decoded = map(self._event, msgspec.msgpack.decode(payload)[1])
            return [event for event in decoded if event]
        except (TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"unexpected shape of event: {error!r}") from error

    def _event(self, raw: Any) -> KVEvent | None:
        fields = raw if isinstance(raw, dict) else self._from_array(raw)
        kind = fields["type"]
        if kind == "AllBlocksCleared":
            return AllBlocksCleared()
        tier = _TIERS.get(fields.get("medium"))
        if (
            tier is None
            or fields.get("locality") not in (None, "LOCAL")
            or fields.get("ownership") is not None
        ):
            return None
        if kind == "BlockStored":
            return self._stored(fields, tier)
        if kind == "BlockRemoved" and fields.get("group_idx") in (None, self._group):
            return BlockRemoved([_handle(each) for each in fields["block_hashes"]], tier)
        return None

    def _from_array(self, raw: list[Any]) -> dict[str, Any]:
        fields = dict(zip(_ARRAY_FIELDS.get(raw[0], ("type",)), raw, strict=False))
        if isinstance(fields.get("lora_name"), dict):  # where SGLang once put the salt
            fields["cache_salt"] = fields.pop("lora_name").get("cache_salt")
        if raw[0] == "BlockStored" and "extra_keys" not in fields:
            self.names_scopes = False
        return fields

    def _stored(self, fields: dict[str, Any], tier: Tier) -> BlockStored | None:
        if fields.get("kv_cache_spec_kind") not in _WHOLE_CONTEXT_KINDS:
            return None
        group = fields.get("group_idx")
        if self._group is None and tier is Tier.DEVICE:
            self._group = group
        if group not in (None, self._group):  # a hybrid model repeats a block for each group
            return None
        hashes, tokens, size = fields["block_hashes"], fields["token_ids"], fields["block_size"]
        if not tokens and tier is not Tier.DEVICE:  # offloading names blocks that we know already
            return BlockStored([_handle(each) for each in hashes], None, [], 1, medium=tier)
        adapter = fields.get("lora_name")
        is_unnamed = fields.get("lora_id") and not adapter
        if not tokens or len(tokens) != len(hashes) * size or is_unnamed:
            return None
        if isinstance(tokens[0], list):  # speculative decoding pairs each token with the next
            tokens = [pair[0] for pair in tokens]
        extras = [(keys or [])[bool(adapter) :] for keys in fields.get("extra_keys") or ()]
        blocks = _blocks_before_media(tokens, size, extras)
        salt = fields.get("request_cache_salt", fields.get("cache_salt"))
        parent = fields["parent_block_hash"]
        event = {
            "block_hashes": [_handle(each) for each in hashes[:blocks]],
            "parent_block_hash": None if parent is None else _handle(parent),
            "token_ids": tokens[: blocks * size],
            "block_size": size,
            "lora_name": adapter,
            "cache_salt": extras[0][-1] if extras and extras[0] else salt,
            "medium": tier,
        }
        return msgspec.convert(event, BlockStored) if blocks else None


def _blocks_before_media(tokens: list[int], size: int, extras: list[list[Any]]) -> int:
    blocks = len(tokens) // size
    if min(tokens) < 0 or max(tokens) >= _MEDIA_PADDING:
        blocks = next(at for at, id in enumerate(tokens) if not 0 <= id < _MEDIA_PADDING) // size
    for index, keys in enumerate(extras[:blocks]):
        # All that plain text can have is a salt, on its first block.
        if keys and (index or len(keys) > 1 or not isinstance(keys[0], str)):
            return index
    return blocks


def _handle(block_hash: int | bytes) -> int:
    return int.from_bytes(block_hash) if isinstance(block_hash, bytes) else block_hash + 0

"""What a replica's KV events say it holds, in the gateway's own keys."""

from typing import NamedTuple

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link, pack
from warmroute_core.events import BlockRemoved, BlockStored, KVEvent
from warmroute_core.scope import Scope


class _Block(NamedTuple):
    """One of the engine's blocks, whose size may differ from the gateway's."""

    keys: list[int]
    """Of the gateway's blocks that end inside it."""
    end: Link


class Mirror:
    def __init__(self, model: str, chain: HashChain) -> None:
        self._model = model
        self._chain = chain
        self._blocks: dict[int, _Block] = {}
        self.copies: dict[int, int] = {}
        """For each key held, how many of the engine's blocks complete it."""

    def apply(self, event: KVEvent) -> None:
        if isinstance(event, BlockStored):
            self._store(event)
        elif isinstance(event, BlockRemoved):
            for handle in event.block_hashes:
                self._remove(handle)
        else:
            self.clear()

    def clear(self) -> None:
        self._blocks.clear()
        self.copies.clear()

    def _store(self, event: BlockStored) -> None:
        if event.parent_block_hash is None:
            link = self._chain.start(Scope(self._model, event.lora_name, event.cache_salt))
        elif parent := self._blocks.get(event.parent_block_hash):
            link = parent.end
        else:
            return
        packed, step, copies = pack(event.token_ids), event.block_size * TOKEN_BYTES, self.copies
        for index, handle in enumerate(event.block_hashes):
            keys, link = self._chain.extend(link, packed[index * step : (index + 1) * step])
            self._blocks[handle] = _Block(keys, link)
            for key in keys:
                copies[key] = copies.get(key, 0) + 1

    def _remove(self, handle: int) -> None:
        if block := self._blocks.pop(handle, None):
            for key in block.keys:
                self.copies[key] -= 1
                if not self.copies[key]:
                    del self.copies[key]

"""What a replica's KV events say it holds, in the gateway's own keys."""

from typing import NamedTuple

from warmroute_core.chain import TOKEN_BYTES, HashChain, Link, pack
from warmroute_core.events import BlockStored
from warmroute_core.scope import Scope

_Block = tuple[int, bytes, *tuple[int, ...]]
"""One of the engine's blocks: the link at its end, then the keys of our blocks that end inside it.

There are millions, and plain tuples like these cost the garbage collector nothing.
"""


class Stored(NamedTuple):
    parent: int | None
    """The key before `keys`, or None at the start of a prompt."""
    keys: list[int]


class Mirror:
    def __init__(self, model: str, chain: HashChain) -> None:
        self._model = model
        self._chain = chain
        self._blocks: dict[int, _Block] = {}
        self._twins: dict[int, int] = {}
        """Further copies of a block. vLLM announces each copy, and each one's removal."""
        self.copies: dict[int, int] = {}
        """For each key held, how many of the engine's blocks complete it."""

    def __len__(self) -> int:
        return len(self._blocks)

    def store(self, event: BlockStored) -> Stored | None:
        """None if the blocks cannot be placed, because their parent was never announced."""
        if event.parent_block_hash is None:
            link = self._chain.start(Scope(self._model, event.lora_name, event.cache_salt))
            parent_key = None
        elif parent := self._blocks.get(event.parent_block_hash):
            link = Link(*parent[:2])
            parent_key = link.key if link.key in self.copies else None
        else:
            return None
        stored = Stored(parent_key, [])
        packed, step, copies = pack(event.token_ids), event.block_size * TOKEN_BYTES, self.copies
        for index, handle in enumerate(event.block_hashes):
            keys, link = self._chain.extend(link, packed[index * step : (index + 1) * step])
            stored.keys.extend(keys)
            if handle in self._blocks:
                self._twins[handle] = self._twins.get(handle, 0) + 1
                continue
            self._blocks[handle] = (link.key, link.tail, *keys)
            for key in keys:
                copies[key] = copies.get(key, 0) + 1
        return stored

    def remove(self, handles: list[int]) -> list[int]:
        """Gives the keys that are no longer held."""
        gone = []
        for handle in handles:
            if twins := self._twins.pop(handle, 0):
                if twins > 1:
                    self._twins[handle] = twins - 1
            elif block := self._blocks.pop(handle, None):
                for key in reversed(block[2:]):
                    self.copies[key] -= 1
                    if not self.copies[key]:
                        del self.copies[key]
                        gone.append(key)
        return gone

    def clear(self) -> None:
        self._blocks.clear()
        self._twins.clear()
        self.copies.clear()

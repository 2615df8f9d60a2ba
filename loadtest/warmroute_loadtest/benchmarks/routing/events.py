"""Publishes a modelled cache's changes as vLLM's KV events, over ZMQ."""

import itertools
import time

import msgspec
import zmq

from warmroute_core.bodies import Json
from warmroute_core.events import BlockRemoved, BlockStored, KVEvent, Tier
from warmroute_loadtest.benchmarks.scale import BLOCK_SIZE


class ModelledPublisher:
    def __init__(self) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self.port: int = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._blocks: dict[int, tuple[int | None, list[int]]] = {}
        """Each one's parent and tokens, which the modelled cache does not keep."""
        self._batch: list[Json] = []
        self._numbers = itertools.count()

    def learn(self, keys: list[int], tokens: list[int]) -> None:
        for at in reversed(range(len(keys))):
            if keys[at] in self._blocks:
                return
            own = tokens[at * BLOCK_SIZE : (at + 1) * BLOCK_SIZE]
            self._blocks[keys[at]] = keys[at - 1] if at else None, own

    def add(self, event: KVEvent) -> None:
        if isinstance(event, BlockRemoved):
            fields = {"block_hashes": event.block_hashes, "medium": event.medium}
            self._batch.append({"type": "BlockRemoved"} | fields)
        elif isinstance(event, BlockStored):
            self._batch.append(self._stored(event.block_hashes, event.medium))

    def flush(self) -> None:
        if self._batch:
            payload = msgspec.msgpack.encode([time.time(), self._batch, 0])
            self._socket.send_multipart([b"", next(self._numbers).to_bytes(8), payload])
            self._batch = []

    def _stored(self, keys: list[int], tier: Tier) -> Json:
        return {
            "type": "BlockStored",
            "block_hashes": keys,
            "parent_block_hash": self._blocks[keys[0]][0],
            "token_ids": [token for key in keys for token in self._blocks[key][1]],
            "block_size": BLOCK_SIZE,
            "lora_id": None,
            "medium": tier,
            "lora_name": None,
        }

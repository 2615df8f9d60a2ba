"""The tensors behind the block pool."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class LayerSettings(NamedTuple):
    scale: float
    window: int
    """How many tokens a query sees, its own included. Zero for all."""
    softcap: float
    """Zero for none."""


@dataclass(frozen=True, slots=True)
class AttentionShape:
    layers: tuple[LayerSettings, ...]
    heads: int
    kv_heads: int
    head_size: int

    @property
    def group(self) -> int:
        """Query heads to each KV head."""
        return self.heads // self.kv_heads

    def token_bytes(self, dtype: torch.dtype) -> int:
        return len(self.layers) * 2 * self.kv_heads * self.head_size * dtype.itemsize


class KVStore:
    """Slot `block * block_size + offset` holds one token."""

    def __init__(
        self,
        shape: AttentionShape,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape = shape
        self.blocks = blocks
        self.block_size = block_size
        self.dtype = dtype
        self.device = device
        self.block_bytes = block_size * shape.token_bytes(dtype)
        memory = zero_bytes(blocks * self.block_bytes, device)
        self.memory = memory.view(dtype).view(
            len(shape.layers), 2, -1, shape.kv_heads, shape.head_size
        )
        self.layers = [(keys, values) for keys, values in self.memory]

    def resized(self, blocks: int, block_size: int) -> "KVStore":
        """An empty store for the same model."""
        return KVStore(self.shape, blocks, block_size, self.dtype, self.device)


def zero_bytes(count: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(count, dtype=torch.uint8, device=device)
    # numpy's zeros cost no memory until they are written, and it asks for huge pages.
    memory = torch.from_numpy(np.zeros(count + 64, np.uint8))
    to_cache_line = -memory.data_ptr() % 64
    return memory[to_cache_line : to_cache_line + count]

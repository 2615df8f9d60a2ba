"""The least time that a step could take, from rates measured on this device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from warmroute_replica.model.batch import BatchItem
from warmroute_replica.model.projections import is_projection, sizes_of
from warmroute_replica.model.runner import ModelRunner


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """Until the device has finished too."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_s = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start_s


def median_seconds(action: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    action()
    return statistics.median(seconds(action, device) for _ in range(repeats))


@dataclass(frozen=True, slots=True)
class Roofline:
    bytes_per_s: float
    """Read and written, in a large copy."""
    operations_per_s: float
    """In a large matrix product."""

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> Self:
        side, size_bytes = (8192, 2**31) if device.type == "cuda" else (1024, 2**28)
        source, target = torch.ones(2, size_bytes // 4, device=device)
        copy_s = median_seconds(lambda: target.copy_(source), device)
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        product_s = median_seconds(lambda: left @ right.T, device)
        return cls(2 * size_bytes / copy_s, 2 * side**3 / product_s)

    def floor_s(self, runner: ModelRunner, items: list[BatchItem]) -> float:
        """Reading every weight and each context once, or the arithmetic, whichever is longer."""
        shape, dtype, head = runner.store.shape, runner.store.dtype, runner.model.lm_head
        sizes = {each: sizes_of(each) for each in runner.model.modules() if is_projection(each)}
        weights = {layer: inputs * outputs for layer, (inputs, outputs) in sizes.items()}
        head_weights, layer_weights = weights.pop(head), sum(weights.values())
        read_bytes, products = (head_weights + layer_weights) * dtype.itemsize, 0.0
        for item in items:
            new = len(item.tokens)
            read_bytes += (item.start + new) * shape.token_bytes(dtype)
            pairs = new * (item.start + (new + 1) / 2) * len(shape.layers)
            products += new * layer_weights + item.logit_rows * head_weights
            products += 2 * pairs * shape.heads * shape.head_size
        return max(read_bytes / self.bytes_per_s, 2 * products / self.operations_per_s)

"""Sends small host data to a device without waiting for the work that is queued there."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def to_device(
    values: Sequence[float] | NDArray[np.generic], device: torch.device, dtype: DTypeLike = np.int64
) -> Tensor:
    return staged(np.asarray(values, dtype), device).to(device, non_blocking=True)


def staged(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """A host tensor that the device can copy from later."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor

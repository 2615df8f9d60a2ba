"""A model's linear layers, whichever class they are."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_projection(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | Conv1D)


def sizes_of(layer: nn.Module) -> tuple[int, int]:
    """Its inputs and outputs."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    assert isinstance(layer, nn.Linear)
    return layer.in_features, layer.out_features


def matrix_of(layer: nn.Linear | Conv1D) -> Tensor:
    """Its weight as `[outputs, inputs]`."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight

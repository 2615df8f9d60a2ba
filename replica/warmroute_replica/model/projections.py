"""A model's linear layers, whichever class they are."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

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


@contextlib.contextmanager
def hooked(layers: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """While this lasts, `hook` is given each of these layers, its inputs and its output."""
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


def matrix_of(layer: nn.Linear | Conv1D) -> Tensor:
    """Its weight as `[outputs, inputs]`."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight

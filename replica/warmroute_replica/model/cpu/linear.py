"""Linear layers whose weights are packed for linear.c."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from warmroute_replica.model.projections import matrix_of


class PackedLinear(nn.Linear):
    """It has no `weight`. One that bfloat16 holds exactly is kept so, and costs half to read."""

    def __init__(self, library: ctypes.CDLL, matrix: Tensor, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self._linear, self._dtype = library.linear, matrix.dtype
        self._bias = None if bias is None else bias.detach().contiguous()
        panel, strip = (
            ctypes.c_int64.in_dll(library, name).value for name in ("panel_outputs", "strip_inputs")
        )
        narrow = matrix.to(torch.bfloat16)
        kept = narrow if torch.equal(narrow.to(matrix.dtype), matrix) else matrix
        padding = 0, -self.in_features % strip, 0, -self.out_features % panel
        kept = nn.functional.pad(kept, padding) if any(padding) else kept
        lanes = kept.unflatten(1, (-1, 4 // kept.itemsize)).unflatten(0, (-1, panel))
        self._packed = lanes.transpose(1, 2).contiguous()

    def matrix(self) -> Tensor:
        padded = self._packed.transpose(1, 2).flatten(2).flatten(0, 1)
        return padded[: self.out_features, : self.in_features].to(self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        *leading, inputs = input.shape
        if input.dtype != self._dtype or inputs != self.in_features:
            raise TypeError(f"{input.dtype} of size {inputs} cannot go into this layer")
        input = input.contiguous()
        output = torch.empty((*leading, self.out_features), dtype=self._dtype)
        if not self._linear(
            output.data_ptr(),
            input.data_ptr(),
            self._packed.data_ptr(),
            None if self._bias is None else self._bias.data_ptr(),
            input.numel() // inputs,
            inputs,
            self.out_features,
            self._packed.itemsize,
            torch.get_num_threads(),
        ):
            raise MemoryError
        return output


@contextlib.contextmanager
def trying_packed_weights(model: nn.Module, library: ctypes.CDLL) -> Iterator[None]:
    """Pack the model's linear layers, and put them back if the block raises.

    Each plain weight is dropped as it is packed, so the model is never in memory twice.
    """
    swapped = []
    try:
        for name, layer in list(model.named_modules()):
            if type(layer) in (nn.Linear, Conv1D) and matrix_of(layer).dtype == model.dtype:
                packed = PackedLinear(library, matrix_of(layer), layer.bias)
                model.set_submodule(name, packed)
                del layer.weight
                swapped.append((name, layer, packed))
        yield
    except Exception:
        for name, layer, packed in swapped:
            weight = packed.matrix().T if isinstance(layer, Conv1D) else packed.matrix()
            layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
            model.set_submodule(name, layer)
        raise

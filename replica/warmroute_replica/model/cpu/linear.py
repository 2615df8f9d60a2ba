"""Linear layers whose weights are packed for linear.c."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from warmroute_replica.model.cpu.library import Linear
from warmroute_replica.model.projections import matrix_of

_MAX_ROWS_BESIDE_AMX = 48
"""AMX, which only torch uses, multiplies far faster. Few rows wait for memory either way."""


class PackedLinear(nn.Linear):
    """It has no `weight`. One that bfloat16 holds exactly is kept so, and costs half to read."""

    def __init__(self, library: ctypes.CDLL, matrix: Tensor, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = outputs, inputs = matrix.shape
        self._linear, self._dtype = library.linear, matrix.dtype
        self._bias = None if bias is None else bias.contiguous()
        has_amx = matrix.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
        self._plain = matrix.detach() if has_amx else None
        self.max_rows = _MAX_ROWS_BESIDE_AMX if has_amx else sys.maxsize
        """More go to torch."""
        self._packed = _pack(matrix, library)
        self.for_c = Linear(
            weight=self._packed.data_ptr(),
            bias=None if self._bias is None else self._bias.data_ptr(),
            inputs=inputs,
            outputs=outputs,
            weight_size=self._packed.itemsize,
        )

    def matrix(self) -> Tensor:
        padded = self._packed.transpose(1, 2).flatten(2).flatten(0, 1)
        return padded[: self.out_features, : self.in_features].to(self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        *leading, inputs = input.shape
        if input.dtype != self._dtype or inputs != self.in_features:
            raise TypeError(f"{input.dtype} of size {inputs} cannot go into this layer")
        rows = input.numel() // inputs
        if self._plain is not None and rows > self.max_rows:
            return nn.functional.linear(input, self._plain, self._bias)
        input = input.contiguous()
        output = torch.empty((*leading, self.out_features), dtype=self._dtype)
        self._linear(self.for_c, output.data_ptr(), input.data_ptr(), rows, torch.get_num_threads())
        return output


def _pack(matrix: Tensor, library: ctypes.CDLL) -> Tensor:
    panel, strip = (
        ctypes.c_int64.in_dll(library, name).value for name in ("panel_outputs", "strip_inputs")
    )
    narrow = matrix.to(torch.bfloat16)
    kept = narrow if torch.equal(narrow.to(matrix.dtype), matrix) else matrix
    padded = nn.functional.pad(kept, (0, -kept.shape[1] % strip, 0, -len(kept) % panel))
    lanes = padded.unflatten(1, (-1, 4 // kept.itemsize)).unflatten(0, (-1, panel))
    packed: Tensor = lanes.transpose(1, 2).contiguous()
    return packed


@contextlib.contextmanager
def trying_packed_weights(model: Any, library: ctypes.CDLL) -> Iterator[None]:
    """Pack the model's linear layers, and put them back if the block raises.

    Each plain weight is dropped as it is packed, so a large model need not fit in memory twice.
    """
    swapped = []
    try:
        for name, layer in list(model.named_modules()):
            if type(layer) in (nn.Linear, Conv1D) and layer.weight.dtype == model.dtype:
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

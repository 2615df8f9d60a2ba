"""Runs each decoder layer through `torch.compile`, which fuses the work between its projections.

Attention is an opaque operator that takes only tensors. So the layers share one compilation, and
it depends neither on a step's plan nor on the pool.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from warmroute_replica.model.hook import Attention, call_model

_step_attention: ContextVar[Attention] = ContextVar("attention")
"""An operator cannot be given an object as an argument."""


@torch.library.custom_op("warmroute::attend", mutates_args=())
def _attend_op(layer_number: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _step_attention.get()(int(layer_number.numpy()[0]), query, key, value).contiguous()


@_attend_op.register_fake
def _attend_shape(layer_number: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query.new_empty(query.shape)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    output: Tensor = _attend_op(module.layer_number, query, key, value)
    return output


def _run_layer(layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    return type(layer).forward(layer, *arguments, **named)


class CompiledLayers:
    """`forward` takes the compiled layers. The model's other callers still get the stock ones."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._stance = "default"
        compiled = torch.compile(_run_layer, fullgraph=True)
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(_choose, compiled, layer)
            if isinstance(number := getattr(layer, "layer_idx", None), int):
                # An int would be compiled in. On the host, reading it makes no device wait.
                layer.layer_number = torch.tensor([number], device="cpu")

    def forward(
        self, attention: Attention, tokens: Tensor, positions: Tensor, rows: Tensor
    ) -> Tensor:
        token = _step_attention.set(attention)
        try:
            with torch.compiler.set_stance(self._stance):
                return call_model(self._model, _attend, tokens, positions, rows)
        finally:
            _step_attention.reset(token)

    def stop_compiling(self) -> None:
        """From now on, a step that no compilation fits runs the stock code, and stalls nobody."""
        self._stance = "eager_on_recompile"


def _choose(compiled: Callable[..., Any], layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    run = compiled if named.get("attend") is _attend else _run_layer
    return run(layer, *arguments, **named)

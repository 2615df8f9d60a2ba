"""Runs Llama-style decoder layers in a dozen calls, where the stock code makes about fifty."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_FAMILIES = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}


class _FusedLayer:
    """Calls the layer's own projections, so adapters still apply."""

    def __init__(self, library: ctypes.CDLL, layer: Any) -> None:
        self._library = library
        self._attention = attention = layer.self_attn
        self._qkv = attention.q_proj, attention.k_proj, attention.v_proj
        self._out = attention.o_proj
        self._mlp = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self._norms = [(norm.weight, norm.variance_epsilon) for norm in norms]

    def __call__(
        self,
        state: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attend: Callable[..., Tensor],
        **_: Any,
    ) -> Tensor:
        """Changes `state` in place."""
        state, attention, threads = state.contiguous(), self._attention, torch.get_num_threads()
        tokens, size = state.shape[1], attention.head_dim
        normed = self._add_and_norm(0, state, None)
        heads = [project(normed).view(tokens, -1, size) for project in self._qkv]
        cosines, sines = (each.contiguous() for each in position_embeddings)
        for index in range(2):
            if len(self._norms) > 2:
                heads[index] = self._add_and_norm(2 + index, heads[index], None)
            addresses = heads[index].data_ptr(), cosines.data_ptr(), sines.data_ptr()
            self._library.rotate(*addresses, tokens, heads[index].shape[1], size, threads)
        normed = self._add_and_norm(
            1, state, self._out(attend(attention, *heads).view(1, tokens, -1))
        )
        to_gate, to_up, down = self._mlp
        gate, up = to_gate(normed), to_up(normed)
        self._library.gate_in_place(gate.data_ptr(), up.data_ptr(), gate.numel(), threads)
        return state.add_(down(gate))

    def _add_and_norm(self, norm: int, state: Tensor, change: Tensor | None) -> Tensor:
        weight, epsilon = self._norms[norm]
        output, size = torch.empty_like(state), state.shape[-1]
        self._library.add_and_norm(
            output.data_ptr(),
            state.data_ptr(),
            None if change is None else change.data_ptr(),
            weight.data_ptr(),
            state.numel() // size,
            size,
            epsilon,
            torch.get_num_threads(),
        )
        return output


def can_fuse(model: Any) -> bool:
    return bool(_layers(model)) and model.config.get_text_config().hidden_act == "silu"


@contextlib.contextmanager
def trying_fused_layers(model: Any, library: ctypes.CDLL) -> Iterator[None]:
    """Fuse the model's layers, and undo that if the block raises."""
    layers = _layers(model)
    for layer, fused in zip(layers, [_FusedLayer(library, each) for each in layers], strict=True):
        layer.forward = fused
    try:
        yield
    except Exception:
        for layer in layers:
            del layer.forward
        raise


def _layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if type(layer).__name__ in _FAMILIES]

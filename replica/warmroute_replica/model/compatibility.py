"""Decides at start-up whether the engine would get a model right.

A model is accepted by test, not by name. The rules cover what a short test cannot see.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from warmroute_replica.model.hook import IMPLEMENTATION, call_model
from warmroute_replica.model.parity import MismatchError, ParityCheck
from warmroute_replica.model.runner import ModelRunner
from warmroute_replica.model.store import AttentionShape, KVStore, LayerSettings

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNDERSTOOD_ARGUMENTS = {"scaling", "sliding_window", "softcap", "position_ids", "use_cache"}


class UnsupportedModelError(Exception):
    """The message completes the sentence "This model cannot be served: ..."."""


def check_config(config: Any, model_class: Any) -> None:
    """What can be told before any weight is downloaded."""
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModelError(
            f"it has {', '.join(sorted(others))} layers, and only full and sliding-window "
            "attention are supported"
        )
    if config.is_encoder_decoder or not model_class.is_backend_compatible():
        raise UnsupportedModelError(
            f"{model_class.__name__} computes attention in its own way, which cannot be paged"
        )
    if getattr(text, "attn_temperature_tuning", False):
        raise UnsupportedModelError("its attention temperature ignores the positions it is given")


def position_limit(config: Any) -> int | None:
    """The longest context that the model gets right, if its config says."""
    text = config.get_text_config()
    limit: int | None = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        # Past its original length, longrope picks frequencies by the longest sequence in a
        # batch. Dynamic RoPE does so too, but only past `max_position_embeddings`.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limit = parameters["original_max_position_embeddings"]
    return limit


@torch.inference_mode()
def use_paged_attention(model: Any, parity: ParityCheck) -> ModelRunner:
    """Switch a model from stock to paged attention, provided that the two agree."""
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        runner = ModelRunner(model, KVStore(_probe(model), 1, 1, model.dtype, model.device))
        parity.check(runner)
    except MismatchError as error:
        raise UnsupportedModelError(f"on a paged cache in {model.dtype}, {error}") from error
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise UnsupportedModelError(f"it does not run on a paged cache ({error})") from error
    return runner


def _probe(model: Any) -> AttentionShape:
    """Run two tokens, and watch what each layer asks of attention."""
    numbers, layers = [], []
    shapes: set[tuple[int, int, int]] = set()

    def watch(module: Any, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        if not arguments.pop("is_causal", getattr(module, "is_causal", True)):
            raise UnsupportedModelError("its attention is not causal")
        for name, given in arguments.items():
            is_used = isinstance(given, Tensor) or bool(given)
            if is_used and name not in _UNDERSTOOD_ARGUMENTS | {"return_dict"}:
                what = "attention sinks" if name == "s_aux" else f"the argument {name!r}"
                raise UnsupportedModelError(f"its attention needs {what}")
        _, heads, size = query.shape
        numbers.append(module.layer_idx)
        shapes.update((heads, tensor.shape[1], tensor.shape[2]) for tensor in (key, value))
        scale = arguments.get("scaling") or size**-0.5
        window, softcap = arguments.get("sliding_window") or 0, arguments.get("softcap") or 0
        layers.append(LayerSettings(float(scale), window, float(softcap)))
        return query.new_zeros((len(query), heads, value.shape[2]))

    tokens = torch.tensor([0, 1], device=model.device)
    call_model(model, watch, tokens, tokens, tokens)
    config = model.config.get_text_config()
    if numbers != list(range(config.num_hidden_layers)):
        raise UnsupportedModelError("not every layer is exactly one attention layer")
    if len(shapes) != 1:
        raise UnsupportedModelError("its keys and values are not all of one size")
    if not any(layer.window for layer in layers) and _declares_window(config):
        raise UnsupportedModelError("its sliding window is not passed to its attention layers")
    return AttentionShape(tuple(layers), *shapes.pop())


def _declares_window(config: Any) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    # A config keeps keys that its model never reads.
    is_read = "sliding_window" in inspect.signature(type(config).__init__).parameters
    limit = position_limit(config) or float("inf")
    return is_read and 0 < (config.sliding_window or 0) < limit

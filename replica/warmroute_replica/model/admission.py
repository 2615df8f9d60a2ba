"""Decides at start-up whether the engine would get a model right.

A model is admitted by test, not by name. The rules cover what a short test cannot see.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from warmroute_replica.model.attention import IMPLEMENTATION, KVShape, KVStore
from warmroute_replica.model.runner import ModelRunner, Work

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNDERSTOOD_ARGUMENTS = {"scaling", "sliding_window", "softcap", "position_ids", "use_cache"}
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""Of the logits' relative error. A half type's is mostly its own rounding."""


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
def admit(model: Any) -> KVShape:
    """Switch a model from stock to paged attention, provided that the two agree."""
    vocabulary = model.get_input_embeddings().num_embeddings
    length = min(24, position_limit(model.config) or 24)
    prompts = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
    prompts[1, :4] = prompts[0, :4]
    expected = model(input_ids=prompts.to(model.device), use_cache=False).logits
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        shape = _probe(model)
        actual = _run_paged(model, shape, *prompts.tolist())
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise UnsupportedModelError(f"it does not run on a paged cache ({error})") from error
    expected = torch.cat([expected[0], expected[1, 4:]]).float()
    error_share = float((actual.float() - expected).norm() / expected.norm())
    if not error_share <= _TOLERANCE[model.dtype]:
        raise UnsupportedModelError(
            f"on a paged cache in {model.dtype}, its logits are {error_share:.1%} away from "
            "transformers' own"
        )
    return shape


def _probe(model: Any) -> KVShape:
    """Run two tokens, and watch what each layer asks of attention."""
    layers, windows = [], set()
    shapes: set[tuple[int, int]] = set()

    def watch(module: Any, query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
        if not arguments.pop("is_causal", getattr(module, "is_causal", True)):
            raise UnsupportedModelError("its attention is not causal")
        for name, given in arguments.items():
            is_used = isinstance(given, Tensor) or bool(given)
            if is_used and name not in _UNDERSTOOD_ARGUMENTS | {"return_dict"}:
                what = "attention sinks" if name == "s_aux" else f"the argument {name!r}"
                raise UnsupportedModelError(f"its attention needs {what}")
        layers.append(module.layer_idx)
        shapes.update((tensor.shape[1], tensor.shape[3]) for tensor in (key, value))
        windows.add(arguments.get("sliding_window"))
        return query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))

    tokens = torch.tensor([[0, 1]], device=model.device)
    model(input_ids=tokens, position_ids=tokens, use_cache=False, attend=watch)
    config = model.config.get_text_config()
    if layers != list(range(config.num_hidden_layers)):
        raise UnsupportedModelError("not every layer is exactly one attention layer")
    if len(shapes) != 1:
        raise UnsupportedModelError("its keys and values are not all of one size")
    if windows == {None} and _declares_window(config):
        raise UnsupportedModelError("its sliding window is not passed to its attention layers")
    return KVShape(len(layers), *shapes.pop())


def _declares_window(config: Any) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    # A config keeps keys that its model never reads.
    is_read = "sliding_window" in inspect.signature(type(config).__init__).parameters
    limit = position_limit(config) or float("inf")
    return is_read and 0 < (config.sliding_window or 0) < limit


def _run_paged(model: Any, shape: KVShape, first: list[int], second: list[int]) -> Tensor:
    """Chunked, packed and decoded, with the second prompt hitting the first one's first block."""
    runner = ModelRunner(model, KVStore(shape, 12, 4, model.dtype, model.device))
    first_blocks, second_blocks = [7, 1, 9, 3, 11, 5], [7, 10, 0, 8, 2, 6]

    def work(tokens: list[int], blocks: list[int], start: int, end: int) -> Work:
        return Work(tokens[start:end], start, blocks, end - start)

    last = len(first) - 1
    [opening] = runner.run([work(first, first_blocks, 0, 6)])
    middles = runner.run([work(first, first_blocks, 6, last), work(second, second_blocks, 4, last)])
    ends = runner.run(
        [work(first, first_blocks, last, last + 1), work(second, second_blocks, last, last + 1)]
    )
    return torch.cat([opening, middles[0], ends[0], middles[1], ends[1]])

"""Reads a PEFT LoRA folder, and refuses what would not give PEFT's answer."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from warmroute_core.errors import ApiError, quote
from warmroute_replica.model.projections import is_projection, sizes_of

_WEIGHT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, slots=True)
class LowRankUpdate:
    """A layer's output gains `input @ down @ up * scale`."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True, eq=False, slots=True)
class Adapter:
    name: str
    path: str
    digest: str
    """Of everything that changes its answers."""
    updates: dict[nn.Module, LowRankUpdate]
    rank: int
    """The highest of any layer."""


def read_adapter(name: str, path: str, model: Any) -> Adapter:
    """Load an adapter for `model`, on its device, or raise `ApiError`. The model is unchanged."""
    try:
        folder = Path(path).expanduser()
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        _check_settings(settings)
        digest = hashlib.sha256()
        updates = {}
        for layer_name, (a, b) in sorted(_read_pairs(folder).items()):
            layer = _target(model, layer_name, a, b)
            scale = _scale(settings, layer_name, rank=len(a))
            digest.update(f"{layer_name} {len(a)} {scale}".encode())
            digest.update(a.float().numpy().tobytes() + b.float().numpy().tobytes())
            down, up = (matrix.T.to(model.device, model.dtype, copy=True) for matrix in (a, b))
            if not (down.isfinite().all() and (up * scale).isfinite().all()):
                raise ValueError(f"its weights for {layer_name} are not finite in {model.dtype}")
            updates[layer] = LowRankUpdate(down, up, scale)
    except Exception as error:  # the folder is the user's, and can be wrong in any way
        reason = f"a setting is missing: {error}" if isinstance(error, KeyError) else error
        message = f"Cannot load adapter {quote(name)} from {quote(path)}: {reason}"
        raise ApiError(message, "lora_path") from error
    rank = max(len(update.up) for update in updates.values())
    return Adapter(name, path, digest.hexdigest(), updates, rank)


def _check_settings(settings: dict[str, Any]) -> None:
    if settings["peft_type"] != "LORA":
        raise ValueError(f"its peft_type is {quote(settings['peft_type'])}; only LORA is supported")
    for setting in _UNSUPPORTED_SETTINGS:
        if settings.get(setting):
            raise ValueError(f"it sets {setting}, which is not supported")
    if (init := settings.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"init_lora_weights={quote(init)} changes the base weights; "
            "convert it to a plain LoRA with PEFT"
        )


def _read_pairs(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's A and B."""
    file, older = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    if older.exists() and not file.exists():
        weights = torch.load(older, map_location="cpu", weights_only=True)
    else:
        weights = safetensors.torch.load(file.read_bytes())
    halves: dict[str, dict[str, Tensor]] = {}
    for weight_name, weight in weights.items():
        match = _WEIGHT_NAME.fullmatch(weight_name)
        if not match:
            raise ValueError(
                f"it holds {quote(weight_name)}; only LoRA matrices for the linear layers "
                "inside the decoder are supported"
            )
        halves.setdefault(match[1], {})[match[2]] = weight
    if not halves or any(len(pair) != 2 for pair in halves.values()):
        raise ValueError("it does not hold a lora_A and a lora_B for each layer")
    return {layer_name: (pair["A"], pair["B"]) for layer_name, pair in halves.items()}


def _target(model: Any, layer_name: str, a: Tensor, b: Tensor) -> nn.Module:
    try:
        layer: nn.Module = model.get_submodule(layer_name)
    except AttributeError:
        raise ValueError(f"the model has no layer {quote(layer_name)}") from None
    if not is_projection(layer) or layer is model.get_output_embeddings():
        raise ValueError(f"{layer_name} is not a linear layer inside the decoder")
    inputs, outputs = sizes_of(layer)
    if a.shape != (len(a), inputs) or b.shape != (outputs, len(a)):
        raise ValueError(
            f"it was made for another model: {layer_name} maps {inputs} to {outputs} here, "
            f"and {a.shape[-1]} to {len(b)} in the adapter"
        )
    return layer


def _scale(settings: dict[str, Any], layer_name: str, rank: int) -> float:
    overrides = (settings.get("alpha_pattern") or {}).items()
    alpha = next(
        (alpha for pattern, alpha in overrides if re.fullmatch(rf"(.*\.)?({pattern})", layer_name)),
        settings["lora_alpha"],
    )
    return float(alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))

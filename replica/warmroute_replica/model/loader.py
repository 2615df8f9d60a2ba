"""Loads a model onto a device, and sizes its KV pool."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from warmroute_core.errors import StartupError
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.host import default_kv_bytes
from warmroute_replica.model.admission import UnsupportedModelError, admit, check_config
from warmroute_replica.model.attention import KVShape

_ACTIVATION_SHARE = 0.15
"""Of a replica's GPU memory, kept free for a step's temporary tensors."""


@dataclass(frozen=True, slots=True)
class LoadedModel:
    model: Any
    kv_shape: KVShape


def load_model(config: ReplicaConfig) -> LoadedModel:
    """Blocks, and may download. Raises `StartupError` for a model that cannot be served."""
    device = _device(config.device)
    # Several replicas share a terminal, so show the download's progress bar and no other.
    transformers.utils.logging.disable_progress_bar()
    if not HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()
    try:
        model = _from_pretrained(config, device)
        return LoadedModel(model, admit(model))
    except UnsupportedModelError as error:
        raise StartupError(
            f"{config.model} cannot be served: {error}. "
            "`warmroute gateway` can front another engine that runs it."
        ) from error
    except Exception as error:  # the files are the user's, and can be wrong in any way
        raise StartupError(f"Cannot load the model {config.model!r}: {error}") from error


def pool_blocks(config: ReplicaConfig, loaded: LoadedModel) -> int:
    if config.kv_blocks:
        return config.kv_blocks
    model = loaded.model
    if config.kv_cache_memory_bytes:
        budget_bytes = config.kv_cache_memory_bytes
    elif model.device.type == "cuda":
        share = torch.cuda.mem_get_info()[1] * config.gpu_memory_utilization
        budget_bytes = int(share * (1 - _ACTIVATION_SHARE)) - torch.cuda.memory_allocated()
    else:
        budget_bytes = default_kv_bytes()
    block_bytes = config.block_size * loaded.kv_shape.token_bytes(model.dtype)
    if budget_bytes < block_bytes:
        raise StartupError(
            f"{max(0, budget_bytes):,} bytes are left for the KV pool, and one block takes "
            f"{block_bytes:,}. Raise --kv-cache-memory-bytes or --gpu-memory-utilization."
        )
    return budget_bytes // block_bytes


def _from_pretrained(config: ReplicaConfig, device: torch.device) -> Any:
    model_config = AutoConfig.from_pretrained(config.model, trust_remote_code=False)
    if type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"{model_config.model_type} is not a causal language model")
    check_config(model_config, MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)])
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        config.model,
        dtype=_dtype(config.dtype, model_config.dtype, device),
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would make them random
        raise UnsupportedModelError(f"its files lack {len(missing)} weights, such as {missing[0]}")
    return model.to(device).eval().requires_grad_(False)


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device is cuda, but torch {torch.__version__} finds no CUDA GPU.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _dtype(name: str, saved_as: object, device: torch.device) -> torch.dtype:
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 and saved_as != torch.float16 else torch.float16
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if has_bfloat16 and saved_as == torch.bfloat16 else torch.float32

"""Models that `--load-format dummy` makes with no network. Importing this needs no torch."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from warmroute_replica.cache_folder import cache_folder

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
SHAPES: dict[str, tuple[str, tuple[int, ...], bool]] = {
    "llama-3.1-8b": ("llama", (128_256, 4096, 14_336, 32, 32, 8, 128, 131_072), False),
    "qwen3-0.6b": ("qwen3", (151_936, 1024, 3072, 28, 16, 8, 128, 40_960), True),
    "tiny": ("llama", (512, 64, 128, 2, 4, 2, 16, 40_960), False),
}
"""Each one's family, its sizes, and whether its output head is its embedding."""
_TURN_START, _TURN_END = "<|start|>", "<|end|>"
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@functools.cache
def shape_folder(name: str) -> str:
    """A model's folder with no weights. Its tokenizer makes one token of each byte."""
    family, sizes, is_tied = SHAPES[name]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_TURN_START, _TURN_END])
    config: dict[str, Any] = dict(zip(_SIZES, sizes, strict=True)) | {
        "model_type": family,
        "dtype": "bfloat16",
        "tie_word_embeddings": is_tied,
        "bos_token_id": None,
        "eos_token_id": tokenizer.token_to_id(_TURN_END),
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _TURN_END,
        "chat_template": _CHAT_TEMPLATE,
    }
    folder = cache_folder(f"shapes/{name}")
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:  # other replicas may be reading
        for file, text in (
            ("config.json", json.dumps(config)),
            ("tokenizer.json", tokenizer.to_str()),
            ("tokenizer_config.json", json.dumps(tokenizer_config)),
        ):
            Path(draft, file).write_text(text, encoding="utf-8")
            Path(draft, file).replace(folder / file)
    return str(folder)

"""A tiny random Llama as a GGUF, for llama.cpp and Ollama. It has the tiny byte-level tokenizer."""

import itertools
import json
import struct

import numpy as np

from tests.support import tiny

WIDTH, HEADS, LAYERS = 256, 4, 4
CUE = "<|bos|>"
"""After this token the model calls a tool, so a template ends with it when there are tools."""
_CALL = ["<tool_call>Ċ", '{"name":Ġ"weather",Ġ"arguments":Ġ{"city":', 'Ġ"Oslo"}}', "Ċ</tool_call>"]
"""Tokens of its own, spelt as the byte-level vocabulary spells a newline and a space."""
_ALIGNMENT = 32
_TYPE_CODES = {bool: 7, int: 5, float: 6, str: 8, list: 9}
_UINT32, _NORMAL, _CONTROL = 4, 1, 3


def save(path, context_tokens, template):
    tokenizer = json.loads(tiny.byte_level_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get) + _CALL
    fields = {
        "general.architecture": "llama",
        "llama.block_count": LAYERS,
        "llama.context_length": context_tokens,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [_CONTROL if t in tiny.SPECIAL else _NORMAL for t in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["merges"]],
        "tokenizer.ggml.bos_token_id": tokens.index("<|bos|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }
    tensors, data = _weights(tokens), b""
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields))
    for name, value in fields.items():
        code = _UINT32 if type(value) is int else _TYPE_CODES[type(value)]
        head += _packed(name) + struct.pack("<I", code) + _packed(value)
    for name, tensor in tensors.items():
        head += _packed(f"{name}.weight") + struct.pack("<I", tensor.ndim)
        head += struct.pack(f"<{tensor.ndim}QIQ", *reversed(tensor.shape), 0, len(data))  # 0 is F32
        data += _aligned(tensor.astype("<f4").tobytes())
    path.write_bytes(_aligned(head) + data)
    return str(path)


def _weights(tokens):
    """Until its cue it says only whole words, which tokenise back as they were, and never stops."""
    normal = np.random.default_rng(0).normal
    is_word = np.array([token[0] == "Ġ" and token[1:] in tiny.WORDS for token in tokens])
    weights = {
        "token_embd": normal(size=(len(tokens), WIDTH)),
        "output_norm": np.ones(WIDTH),
        "output": normal(size=(len(tokens), WIDTH)) * is_word[:, None],
    }
    for before, after in itertools.pairwise(map(tokens.index, [CUE, *_CALL, "<|end|>"])):
        weights["output"][after] = 0.3 * weights["token_embd"][before]
        weights["token_embd"][before] *= 100  # drowns what the layers add
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            weights[f"blk.{layer}.{name}"] = np.ones(WIDTH)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            weights[f"blk.{layer}.{name}"] = normal(scale=WIDTH**-0.5, size=(WIDTH, WIDTH))
    return weights


def _packed(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        head = struct.pack("<IQ", _TYPE_CODES[type(value[0])], len(value))
        return head + b"".join(map(_packed, value))
    return struct.pack({bool: "<?", int: "<i", float: "<f"}[type(value)], value)


def _aligned(data):
    return data + bytes(-len(data) % _ALIGNMENT)

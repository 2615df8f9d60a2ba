"""The Triton kernels: on a GPU if there is one, and under Triton's interpreter if not."""

import json
import os
import random
import subprocess
import sys
from array import array

import pytest
import torch

from tests.support import gpu
from tests.support.steps import attention_error, random_spans
from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.store import AttentionShape, LayerSettings

pytestmark = pytest.mark.slow

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
HALF = torch.bfloat16 if gpu.HAS_GPU else torch.float16  # the interpreter has no bfloat16


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "softcap", "block_size", "dtype"),
    [
        (8, 2, 128, 0, 0.0, 16, HALF),
        (6, 2, 24, 0, 0.0, 16, torch.float32),
        (2, 2, 8, 11, 0.0, 1, torch.float32),
        (2, 1, 256, 300, 3.0, 5, HALF),
        (20, 1, 16, 200, 3.0, 128, torch.float32),
    ],
)
def test_attention_equals_its_definition(heads, kv_heads, size, window, softcap, block_size, dtype):
    shape = AttentionShape((LayerSettings(2 * size**-0.5, window, softcap),), heads, kv_heads, size)
    table = array("i", range(-(-1100 // block_size)))
    steps = {
        "mixed": random_spans(random.Random(size), block_size, 7, longest=500),
        "split decoding": [AttentionSpan(0, 1099, 1100, table)],
        "split prefill": [AttentionSpan(0, 1090, 1100, table)],
        "large prefill": [AttentionSpan(0, 0, 260 if size < 100 or gpu.HAS_GPU else 40, table)],
    }
    for name, spans in steps.items():
        error = attention_error(gpu.card().attention, shape, spans, block_size, dtype, gpu.DEVICE)
        assert error < TOLERANCE[dtype], name


@pytest.mark.skipif(gpu.HAS_GPU, reason="the tests above compile them for this GPU")
@pytest.mark.parametrize(("capability", "shared_memory_bytes"), [(80, 166_912), (90, 232_448)])
def test_kernels_compile_for_real_cards_and_fit_their_memory(capability, shared_memory_bytes):
    command = [sys.executable, "-m", "tests.support.triton_build", capability, shared_memory_bytes]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    built = json.loads(subprocess.check_output([*map(str, command)], env=environment))
    assert {each["kernel"] for each in built} == {"store", "attend", "merge"}
    for each in built:
        assert each["shared_bytes"] <= shared_memory_bytes
        assert each["uses_tensor_cores"] == (each["kernel"] == "attend")

"""Compiles, with no GPU, the launches that real steps make. Prints what each needs, as JSON."""

import json
import sys
from array import array
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from warmroute_replica.model.batch import AttentionSpan
from warmroute_replica.model.cuda import kernels
from warmroute_replica.model.cuda.attention import Gpu
from warmroute_replica.model.store import AttentionShape, KVStore, LayerSettings

LLAMA = AttentionShape((LayerSettings(128**-0.5, 0, 0.0),), 32, 8, 128)
GEMMA = AttentionShape((LayerSettings(256**-0.5, 4096, 50.0),), 16, 8, 256)


class Compiler:
    """Takes a kernel's place."""

    def __init__(self, kernel, built):
        self.kernel, self.built = kernel, built

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        result = self.kernel.warmup(*arguments, grid=(1,), **options)
        self.built.append(
            {
                "kernel": self.kernel.__name__,
                "constants": [each for each in arguments if not torch.is_tensor(each)],
                "shared_bytes": result.metadata.shared,
                "uses_tensor_cores": "mma" in result.asm["ptx"],
            }
        )


def main(capability, shared_memory_bytes):
    built, target = [], GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    for name in ("store", "attend", "merge"):
        setattr(kernels, name, Compiler(getattr(kernels, name), built))
    table = array("i", range(128))
    for shape, tokens in ((LLAMA, 1), (LLAMA, 32), (LLAMA, 512), (GEMMA, 512)):
        store = KVStore(shape, 128, 16, torch.bfloat16, torch.device("cpu"))
        spans = [AttentionSpan(0, 2048 - tokens, 2048, table)]
        heads = shape.heads, shape.kv_heads, shape.kv_heads
        inputs = [torch.zeros(tokens, n, shape.head_size, dtype=store.dtype) for n in heads]
        Gpu(132, shared_memory_bytes).attention(store, spans)(0, *inputs)
    print(json.dumps(built))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

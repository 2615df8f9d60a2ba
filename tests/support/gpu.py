"""The GPU's paths on a GPU if there is one, and on stand-ins for one if not."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from warmroute_replica.model.cuda.attention import Gpu, TritonAttention

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def card():
    # Few processors keep the interpreter's idle programs few, and still make tiles split.
    return Gpu.of(DEVICE) if HAS_GPU else Gpu(processors=4, shared_memory_bytes=2**18)


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it replays operations on the tensors that they first had, with no
    Python between them. So a value that was read on the host while recording goes stale."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = functools.partial(operator, *args, **kwargs or {})
        return call() if operator.namespace == "warmroute" else self.note(call)  # it notes its own

    def note(self, call):
        result = call()
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{call.func} gave the host a value"
        self.calls.append((call, result))
        return result

    def replay(self):
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def pretend_gpu(monkeypatch):
    """Triton interprets, graphs are recordings, and layers are traced but get no new kernels."""
    torch.compiler.reset()
    if HAS_GPU:
        return

    def capture(step):
        recording, attend = Recording(), TritonAttention.__call__

        def attend_as_one_call(*arguments):
            with _disable_current_modes():
                return recording.note(functools.partial(attend, *arguments))

        step()
        with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"), recording:
            # A traced layer would hide its operations from the recording.
            patch.setattr(torch.compiler, "set_stance", contextlib.nullcontext)
            patch.setattr(TritonAttention, "__call__", attend_as_one_call)
            step()
        return recording.replay

    monkeypatch.setattr("warmroute_replica.model.startup.is_gpu", lambda _: True)
    monkeypatch.setattr(Gpu, "of", lambda _: card())
    monkeypatch.setattr("warmroute_replica.model.cuda.graphs.cuda_capture", lambda: capture)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))

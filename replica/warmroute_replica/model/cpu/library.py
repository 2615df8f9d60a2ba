"""Compiles the C files beside this one, and loads the result."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from ctypes import c_bool, c_double, c_int64, c_void_p
from pathlib import Path

import torch

from warmroute_replica.cache_folder import cache_folder

_FOLDER = Path(__file__).parent
# Loaded after torch, the library shares torch's OpenMP threads.
_FLAGS = ("-O2", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-fPIC", "-shared")
_TYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
DTYPES = frozenset(_TYPE_FLAGS)
_SIGNATURES = {
    "linear": (c_bool, [c_void_p] * 4 + [c_int64] * 5),
    "attend": (c_bool, [c_void_p] * 7 + [c_int64, c_double, c_double]),
    "add_and_norm": (None, [c_void_p] * 4 + [c_int64, c_int64, c_double, c_int64]),
    "rotate": (None, [c_void_p] * 3 + [c_int64] * 4),
    "gate_in_place": (None, [c_void_p] * 2 + [c_int64] * 2),
}


class BuildError(Exception):
    pass


@functools.cache
def load_library(dtype: torch.dtype, target: tuple[str, ...] = ("-march=native",)) -> ctypes.CDLL:
    """Its functions take addresses and check nothing. Calls release the GIL."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *target, *_FLAGS, *_TYPE_FLAGS[dtype]]
    # The macros name the compiler and the processor's features, so machines can share a cache.
    macros = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
    sources = sorted(_FOLDER.glob("*.[ch]"))
    recipe = [shlex.join(compiler).encode(), macros, *(each.read_bytes() for each in sources)]
    file = cache_folder("kernels") / f"{hashlib.sha256(b''.join(recipe)).hexdigest()[:32]}.so"
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            built = Path(folder, file.name)
            _run([*compiler, *map(str, _FOLDER.glob("*.c")), "-lm", "-o", str(built)])
            built.replace(file)
    library = ctypes.CDLL(str(file))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, check=True, capture_output=True).stdout
    except FileNotFoundError:
        raise BuildError(f"there is no C compiler {command[0]!r}; install gcc, or set CC") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()[:500]
        raise BuildError(f"{command[0]} failed: {reason}") from None

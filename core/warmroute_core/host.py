"""How much of this machine a process may use. Container limits count."""

import math
import os
import resource
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MAX_DEFAULT_KV_BYTES = 4 * 2**30


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if limit := _cgroup_limit("cpu.max"):
        quota, period = limit
        cores = min(cores, math.ceil(quota / period))
    return cores


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_cgroup_limit("memory.max")])


def memory_limit_bytes() -> int:
    ulimits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limits = [psutil.virtual_memory().total, *_cgroup_limit("memory.max"), *ulimits]
    return min(each for each in limits if each != resource.RLIM_INFINITY)


def container_limit_bytes() -> int | None:
    return next(iter(_cgroup_limit("memory.max")), None)


def default_kv_bytes(replicas: int = 1) -> int:
    """The KV pool of each CPU replica: together, a quarter of the available memory at most."""
    return min(_MAX_DEFAULT_KV_BYTES, available_bytes() // 4 // replicas)


def _cgroup_limit(name: str) -> list[int]:
    file = _CGROUP / name
    words = file.read_text().split() if file.exists() else []
    return [] if "max" in words else [int(word) for word in words]

"""How much host memory `--host-cache-gib auto` takes."""

from pathlib import Path

from warmroute_core.host import available_bytes, container_limit_bytes, memory_limit_bytes
from warmroute_replica.config import ReplicaConfig

_SHARE = 0.6
"""Of a replica's memory. It is pinned, so the machine can never take it back."""
_OWN_BYTES = 8 * 2**30
"""Left for the process itself, with CUDA's libraries and its requests."""
_MOST_POOLS = 8
_LEAST_BYTES = 2**30
_GPUS = Path("/proc/driver/nvidia/gpus")
"""It lists all the machine's, whichever this process may use."""


def automatic_host_bytes(config: ReplicaConfig, pool_bytes: int) -> int:
    """For a replica on a GPU."""
    sharers = config.host_sharers or _guess_sharers(config)
    own_bytes = min(memory_limit_bytes() // sharers, available_bytes())
    size = min(int(_SHARE * own_bytes), own_bytes - _OWN_BYTES, _MOST_POOLS * pool_bytes)
    return size if size >= _LEAST_BYTES else 0


def _guess_sharers(config: ReplicaConfig) -> int:
    """A container's limit is its own. Without one, each GPU may have replicas like this one."""
    if container_limit_bytes():
        return 1
    gpus = len([*_GPUS.iterdir()]) if _GPUS.is_dir() else 1
    return max(1, gpus) * int(1 / config.gpu_memory_utilization)

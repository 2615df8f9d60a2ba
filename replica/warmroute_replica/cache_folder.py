"""Where a replica keeps what it can make again, such as compiled kernels."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "warmroute", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"{error}; set XDG_CACHE_HOME to a folder that can be written") from error
    return folder

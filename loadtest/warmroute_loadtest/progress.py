"""Shows on standard error how a long run is going."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    doing: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None
) -> "tqdm[Any]":
    """Nothing shows for a short run, and a log file gets a line now and then."""
    delay_s, interval_s = (1, 0.2) if sys.stderr.isatty() else (5, 5)
    return tqdm(
        items, doing, total, leave=False, unit=f" {unit}", delay=delay_s, mininterval=interval_s
    )

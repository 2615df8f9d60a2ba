"""The folders under tests/release, and how names are spelled in their lists."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

FOLDER = Path(__file__).parents[1] / "release"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/config.yaml"))

_CLOSED_LABELS = {
    "direction",
    "finished_reason",
    "kind",
    "mode",
    "outcome",
    "source",
    "state",
    "tier",
}
"""Their values are names too, since queries select by them."""


def listed(release, kind):
    path = release / f"{kind}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


def key_paths(value, path=""):
    """As in `models[].recent.hit_rate`. A `*` stands for keys that are token ids."""
    if isinstance(value, list):
        for each in value:
            yield from key_paths(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            inner = f"{path}.{'*' if key.isdigit() else key}".removeprefix(".")
            yield inner
            if key != "top_logprobs" or "choices[].logprobs.content" in path:  # else keyed by text
                yield from key_paths(each, inner)


def metric_names(page):
    """Each metric with its type, and then with each of its labels."""
    yield from (f"{name} is a {kind}" for name, kind in re.findall(r"# TYPE (\S+) (\S+)", page))
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            for label, value in sample.labels.items():
                yield f"{sample.name}{{{label}{f'={value}' * (label in _CLOSED_LABELS)}}}"

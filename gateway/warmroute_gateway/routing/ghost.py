"""The prefixes that have been asked for lately, whether or not any replica still holds them."""

from warmroute_gateway.routing.history import prefix_length

_STRIDE = 8
"""Only every so many keys are kept."""


class Ghost:
    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def visit(self, keys: list[int], max_blocks: int) -> int:
        """Remember a prompt, and give how many of its leading blocks had been seen before."""
        sample, recent, older = keys[_STRIDE - 1 :: _STRIDE], self._recent, self._older
        seen = prefix_length(sample, lambda key: key in recent or key in older)
        recent.update(sample)
        if len(recent) * _STRIDE * 2 > max_blocks:
            self._older, self._recent = recent, set()
        return seen * _STRIDE

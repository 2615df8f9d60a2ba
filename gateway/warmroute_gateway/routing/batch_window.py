"""How many sequences an endpoint may be running, for a batch request to join them.

No engine says how many it can run. So this is found as TCP finds its window: it grows while the
engine keeps up, and falls to just under what is running once requests wait in the engine's queue.
"""

FIRST_SEQUENCES = 4
_GROWTH, _MARGIN = 0.25, 0.125
_CALM_SCRAPES = 10
"""It does not grow for so many after it has fallen."""


class BatchWindow:
    def __init__(self) -> None:
        self.sequences = FIRST_SEQUENCES
        self._has_gauges = self._was_reached = self._had_queue = False
        self._scrapes_to_wait = 0

    def admits(self, sequences: int, *, streamed: bool) -> bool:
        """With no gauges, a stream's first token is the only sign that an engine has room."""
        if sequences <= self.sequences or (streamed and not self._has_gauges):
            return True
        self._was_reached = True
        return False

    def take_gauges(self, running: int, waiting: int) -> None:
        """A queue that lasts from one scrape to the next is not just a prompt's wait for a step."""
        self._has_gauges = True
        if waiting and self._had_queue:
            self.sequences = max(1, running - max(1, int(_MARGIN * running)))
            self._scrapes_to_wait = _CALM_SCRAPES
        elif self._scrapes_to_wait:
            self._scrapes_to_wait -= 1
        elif self._was_reached and not waiting:
            self.sequences += max(1, int(_GROWTH * self.sequences))
        self._had_queue, self._was_reached = waiting > 0, False

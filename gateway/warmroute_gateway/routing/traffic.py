"""What is learned from one model's traffic. Routing states its thresholds in these units."""

from warmroute_gateway.routing.prompt import Prompt, Usage
from warmroute_gateway.routing.speed import PrefillSpeed

_FADE = 0.01
_SCALE_LIMITS = (0.4, 2.0)
"""Text is within these. A ratio outside them comes from media."""


class MovingAverage:
    """A plain mean at first, and then one that fades."""

    def __init__(self, initial: float = 0.0) -> None:
        self.value = initial
        self._count = 0

    def add(self, sample: float) -> None:
        self._count += 1
        self.value += (sample - self.value) * max(_FADE, 1 / self._count)


class TrafficStats:
    def __init__(self) -> None:
        self.speed = PrefillSpeed()
        self.prompt_tokens = MovingAverage()
        self.cached_tokens = MovingAverage()
        self.seen_tokens = MovingAverage()
        self.output_tokens = MovingAverage()
        self._gap_s, self._gap_squared = MovingAverage(), MovingAverage()
        self.token_scale = MovingAverage(1.0)
        """The engine's tokens for each of ours. It is 1 unless prompts are chained as text."""

    @property
    def reuse_share(self) -> float:
        """The share of prompt tokens that a large enough cache would serve."""
        reusable = max(self.seen_tokens.value, self.cached_tokens.value)
        return min(1.0, reusable / (self.prompt_tokens.value or 1))

    @property
    def gap_s(self) -> float:
        """From one use of a block to the next. Zero until one has been reused.

        Each gap is weighted by its length, since a block that is found idle is likelier to be in
        a long one.
        """
        return self._gap_squared.value / (self._gap_s.value or 1)

    def typical_prefill_s(self) -> float:
        return self.speed.prefill_s(int(self.cached_tokens.value), int(self.prompt_tokens.value))

    def note_request(self, prompt: Prompt, cached_tokens: int, idle_s: float | None) -> None:
        if prompt.keys:
            self.prompt_tokens.add(prompt.length)
            self.cached_tokens.add(cached_tokens)
        if idle_s is not None:
            self._gap_s.add(idle_s)
            self._gap_squared.add(idle_s**2)

    def note_usage(self, prompt: Prompt, usage: Usage) -> None:
        self.output_tokens.add(usage.output_tokens)
        if prompt.keys:
            low, high = _SCALE_LIMITS
            scale = usage.prompt_tokens / prompt.length if prompt.by_text else 1
            self.token_scale.add(min(high, max(low, scale)))

"""How long a prefill takes, learned from first tokens."""

_MEMORY = 0.998
_SWEEPS = 4
_MIN_SAMPLES = 8
_MAX_SURPRISE = 4.0
"""A sample counts as at most so many times its prediction, so that one stall cannot skew it."""
_UNIT = 1e-4
"""A token's price until speeds are known. Only ratios of prices matter until then."""


def depth_sum(start: int, end: int) -> float:
    """The positions of the tokens from `start` to `end`, added up."""
    return (end - start) * (start + end) / 2


class PrefillSpeed:
    """`fixed_s + token_s * new + depth_s * depth_sum`, by non-negative least squares."""

    def __init__(self) -> None:
        self.fixed_s, self.token_s, self.depth_s = 0.0, _UNIT, 0.0
        self.is_known = False
        self._samples = 0
        self._weights = [0.0, 0.0, 0.0]
        self._xx = [[0.0] * 3 for _ in range(3)]
        self._xy = [0.0] * 3

    def prefill_s(self, start: int, end: int) -> float:
        """Without the fixed part, which is the same wherever a request goes."""
        return (end - start) * (self.token_s + self.depth_s * (start + end) / 2)

    def work_s(self, tokens: int, depths: float) -> float:
        return self.token_s * tokens + self.depth_s * depths

    def learn(self, tokens: int, depths: float, seconds: float) -> None:
        """Take in one busy period: its new tokens, their `depth_sum`, and how long it lasted."""
        if seconds <= 0:
            return
        expected_s = self.fixed_s + self.work_s(tokens, depths) if self.is_known else seconds
        seconds = min(seconds, _MAX_SURPRISE * expected_s)
        # Noise grows with length. Unweighted, the long samples would drown the fixed part.
        x, importance = (1.0, tokens, depths), 1 / expected_s
        xx, xy, weights = self._xx, self._xy, self._weights
        for i in range(3):
            xy[i] = _MEMORY * xy[i] + importance * x[i] * seconds
            xx[i] = [_MEMORY * old + importance * x[i] * x[j] for j, old in enumerate(xx[i])]
        for i in (1, 2, 0) * (_SWEEPS if self.is_known else 20 * _SWEEPS):
            row = xx[i]
            if row[i]:
                fitted = row[0] * weights[0] + row[1] * weights[1] + row[2] * weights[2]
                weights[i] = max(0.0, weights[i] + (xy[i] - fitted) / row[i])
        self._samples += 1
        if self._samples >= _MIN_SAMPLES and xx[0][1]:
            self.is_known = True
            self.fixed_s, token_s, self.depth_s = weights
            # Prompts of one size cannot tell the parts apart, and a token is never free.
            self.token_s = max(token_s, 0.05 * xy[0] / xx[0][1])

"""Log-probabilities, by the model's own distribution: before bias, penalties and temperature."""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmroute_replica.model.staging import to_device

_LOWEST = -9999.0
"""JSON has no minus infinity."""
_ROWS_AT_ONCE = 64


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    rank: int


class Logprobs(NamedTuple):
    """One position's. They are kept until an answer ends, and as objects take ten times as much."""

    row: "array[float]"
    """The chosen token, its log-probability and its rank; then the first two for each other."""

    @property
    def chosen(self) -> TokenLogprob:
        token, logprob, rank = self.row[:3]
        return TokenLogprob(int(token), logprob, int(rank))

    @property
    def top(self) -> list[TokenLogprob]:
        best = enumerate(zip(self.row[3::2], self.row[4::2], strict=True), start=1)
        return [TokenLogprob(int(token), logprob, rank) for rank, (token, logprob) in best]


def score(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """A row for each of `tokens`, to be copied from the device in one piece and given to `read`."""
    tables = []
    for some, wanted in zip(logits.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
        logprobs = some.float().log_softmax(-1).clamp_(min=_LOWEST)
        chosen = logprobs.gather(1, wanted[:, None])
        ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
        best = logprobs.topk(min(top, logprobs.shape[1]))
        pairs = torch.stack([best.indices.float(), best.values], 2).flatten(1)
        tables.append(torch.cat([wanted[:, None].float(), chosen, ranks.float(), pairs], 1))
    return torch.cat(tables)


def read(row: NDArray[np.float32], top: int) -> Logprobs:
    return Logprobs(array("f", row[: 3 + 2 * top].tobytes()))


def logprobs_of(logits: Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    """For each row of `logits`, its token and the `top` likeliest."""
    table = score(logits, to_device(tokens, logits.device), top)
    return [read(row, top) for row in table.cpu().numpy()]

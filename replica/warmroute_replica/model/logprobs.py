"""Log-probabilities, by the model's own distribution: before bias, penalties and temperature."""

from typing import NamedTuple

import torch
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
    """One position's."""

    chosen: TokenLogprob
    top: list[TokenLogprob]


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


def read(row: list[float], top: int) -> Logprobs:
    token, logprob, rank, *pairs = row[: 3 + 2 * top]
    best = enumerate(zip(pairs[::2], pairs[1::2], strict=True), start=1)
    candidates = [TokenLogprob(int(other), value, place) for place, (other, value) in best]
    return Logprobs(TokenLogprob(int(token), logprob, int(rank)), candidates)


def logprobs_of(logits: Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    """For each row of `logits`, its token and the `top` likeliest."""
    table = score(logits, to_device(tokens, logits.device), top)
    return [read(row, top) for row in table.tolist()]

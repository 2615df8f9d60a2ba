"""From logits to tokens and log-probabilities. The order of the steps is vLLM's."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0
"""JSON has no minus infinity."""
_LOGPROB_ROWS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None


class Candidate(NamedTuple):
    token: int
    logprob: float
    rank: int


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One position, by the model's own distribution: before bias, penalties and temperature."""

    chosen: Candidate
    top: list[Candidate]


class Sampler:
    """Picks one sequence's tokens.

    Its random numbers depend on its seed and its position alone: not on its batch-mates, and not
    on where its earlier tokens were picked.
    """

    def __init__(self, params: SamplingParams, choice: int, device: torch.device) -> None:
        self._params = params
        seed = secrets.randbits(63) if params.seed is None else params.seed
        self._seed = f"{seed} {choice}"
        self._generator = torch.Generator(device)

    def sample(
        self, logits: Tensor, tokens: list[int], prompt_tokens: int, banned: list[int]
    ) -> Tensor:
        """The next token, as a scalar on the device. `logits` is not changed."""
        params = self._params
        scores = logits.to(torch.float32, copy=True)
        if params.logit_bias:
            scores[list(params.logit_bias)] += scores.new_tensor(list(params.logit_bias.values()))
        self._penalise(scores, tokens, prompt_tokens)
        if banned:
            scores[banned] = -torch.inf
        if params.temperature < _GREEDY_BELOW:
            return scores.argmax()
        weights = self._truncate(((scores - scores.max()) / params.temperature).softmax(-1))
        mixed = hashlib.sha256(f"{self._seed} {len(tokens) - prompt_tokens}".encode()).digest()
        self._generator.manual_seed(int.from_bytes(mixed[:7]))
        # An exponential race: a draw from the weights that rounding in them seldom changes.
        waits = -torch.rand(len(weights), generator=self._generator, device=weights.device).log_()
        return (weights / waits).argmax()

    def _penalise(self, scores: Tensor, tokens: list[int], prompt_tokens: int) -> None:
        params = self._params
        if params.repetition_penalty != 1:
            seen = torch.tensor(list(set(tokens)), device=scores.device)
            old, penalty = scores[seen], params.repetition_penalty
            scores[seen] = torch.where(old > 0, old / penalty, old * penalty).nan_to_num_()
        if (params.presence_penalty or params.frequency_penalty) and len(tokens) > prompt_tokens:
            generated = torch.tensor(tokens[prompt_tokens:], device=scores.device)
            seen, counts = generated.unique(return_counts=True)
            scores[seen] -= params.presence_penalty + params.frequency_penalty * counts

    def _truncate(self, weights: Tensor) -> Tensor:
        """Zero the weights that `min_p`, `top_k` and `top_p` rule out."""
        params = self._params
        if params.min_p:
            weights[weights < params.min_p * weights.max()] = 0
        if 0 < params.top_k < len(weights):
            kept, tokens = weights.topk(params.top_k)
            weights = torch.zeros_like(weights).scatter_(0, tokens, kept)
        if params.top_p < 1:
            total = weights.sum()
            # Weights under this floor add up to less than the part cut off, so need no sorting.
            floor = torch.minimum((1 - params.top_p) * total / len(weights), weights.max())
            [likely] = torch.where(weights >= floor)
            kept, order = weights[likely].sort(descending=True, stable=True)
            kept[1:][kept.cumsum(0)[:-1] >= params.top_p * total] = 0
            weights = torch.zeros_like(weights).scatter_(0, likely[order], kept)
        return weights


def logprobs_of(logits: Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    """For each row of `logits`, its token and the `top` likeliest."""
    results = []
    wanted = torch.tensor(tokens, dtype=torch.long, device=logits.device)[:, None]
    for start in range(0, len(tokens), _LOGPROB_ROWS_AT_ONCE):
        rows = slice(start, start + _LOGPROB_ROWS_AT_ONCE)
        logprobs = logits[rows].float().log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
        chosen = logprobs.gather(1, wanted[rows])
        ranks = (logprobs > chosen).sum(1) + 1
        best = logprobs.topk(min(top, logprobs.shape[1]))
        columns = (chosen[:, 0], ranks, best.indices, best.values)
        for token, logprob, rank, best_tokens, best_logprobs in zip(
            tokens[rows], *(column.tolist() for column in columns), strict=True
        ):
            pairs = enumerate(zip(best_tokens, best_logprobs, strict=True), start=1)
            candidates = [Candidate(other, value, place) for place, (other, value) in pairs]
            results.append(Logprobs(Candidate(token, logprob, rank), candidates))
    return results

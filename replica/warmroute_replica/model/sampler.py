"""From logits to tokens, for a whole batch on its device. The order of the steps is vLLM's."""

import hashlib
from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmroute_replica.model import logprobs
from warmroute_replica.model.logprobs import Logprobs
from warmroute_replica.model.staging import to_device

_GREEDY_BELOW = 1e-5
_SHORT_BIAS = 128
"""So many tokens, which are listed again for each row."""


@dataclass(frozen=True, slots=True, eq=False)
class TokenBias:
    """What to add to some tokens' logits. Made once for a request, whose answers share it."""

    tokens: NDArray[np.int64]
    amounts: NDArray[np.float32]

    @classmethod
    def of(cls, amounts: Mapping[int, float]) -> Self:
        return cls(np.fromiter(amounts, np.int64), np.fromiter(amounts.values(), np.float32))

    @classmethod
    def banning(cls, tokens: Collection[int]) -> Self:
        return cls(np.fromiter(tokens, np.int64), np.full(len(tokens), -np.inf, np.float32))


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: TokenBias | None = None
    seed: int | None = None


class SamplingState:
    """One answer's tokens, as sampling needs them. A step pays only for the new one."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self.params = params
        self.in_prompt = np.unique(np.array(prompt if params.repetition_penalty != 1 else [], int))
        """Empty with no repetition penalty."""
        self.in_answer, self.counts = array("q"), array("q")
        """Each generated token once, and how often it has come."""
        self._places: dict[int, int] = {}
        self._choice = self._generated = 0

    def fork(self, choice: int) -> "SamplingState":
        """For another answer to the prompt, which is not gone through again."""
        other = SamplingState(self.params, [])
        other.in_prompt, other._choice = self.in_prompt, choice
        return other

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.counts))) == len(self.counts):
            self.in_answer.append(token)
            self.counts.append(0)
        self.counts[place] += 1
        self._generated += 1

    def next_seed(self) -> int:
        """From the position alone, so it does not matter where earlier tokens were picked."""
        text = f"{self.params.seed} {self._choice} {self._generated}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class SamplingInput(NamedTuple):
    """What one row of logits is sampled for."""

    state: SamplingState
    banned: TokenBias | None = None
    top_logprobs: int | None = None
    """None if no log-probabilities are wanted."""
    allowed: bytes | None = None
    """A bit for each token, the lowest first. None allows them all."""


class SampledToken(NamedTuple):
    token: int
    logprobs: Logprobs | None


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unseeded, self._seeded = torch.Generator(device), torch.Generator(device)
        self._unseeded.seed()

    def sample(self, logits: Tensor, inputs: list[SamplingInput]) -> list[SampledToken]:
        """Waits for the device once, to copy the result. `logits` is not changed."""
        scores = self._constrained(self._adjusted(logits, inputs), inputs)
        states = [each.state for each in inputs]
        rows = [row for row, h in enumerate(states) if h.params.temperature >= _GREEDY_BELOW]
        if len(rows) == len(inputs):
            tokens = self._race(scores, states)
        else:
            tokens = _argmax(scores)
            if rows:
                at = to_device(rows, self._device)
                tokens.index_copy_(0, at, self._race(scores[at], [states[row] for row in rows]))
        return self._collect(logits, tokens, inputs)

    def _adjusted(self, logits: Tensor, inputs: list[SamplingInput]) -> Tensor:
        """With biases, then the repetition penalty, then the other penalties and the bans."""
        states = [each.state for each in inputs]
        biases = {row: s.params.logit_bias for row, s in enumerate(states) if s.params.logit_bias}
        repeating = {row: s for row, s in enumerate(states) if s.params.repetition_penalty != 1}
        counting = {
            row: state
            for row, state in enumerate(states)
            if state.params.presence_penalty or state.params.frequency_penalty
        }
        bans = {row: each.banned for row, each in enumerate(inputs) if each.banned}
        if not (biases or repeating or counting or bans):
            return logits
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if biases:
            self._add_biases(scores, biases)
        if repeating:
            self._penalise_repeats(scores, repeating)
        if counting:
            self._penalise_counts(scores, counting)
        if bans:
            self._add_biases(scores, bans)
        return scores

    def _add_biases(self, scores: Tensor, biases: dict[int, TokenBias]) -> None:
        """A long one goes to the device once, as a whole row, however many rows have it."""
        short = {row: bias for row, bias in biases.items() if len(bias.tokens) <= _SHORT_BIAS}
        if short:
            at = self._flat_indices(scores, {row: bias.tokens for row, bias in short.items()})
            amounts = np.concatenate([bias.amounts for bias in short.values()])
            scores.view(-1).index_add_(0, at, to_device(amounts, self._device, np.float32))
        for bias in {bias for row, bias in biases.items() if row not in short}:
            whole = np.zeros(scores.shape[1], np.float32)
            whole[bias.tokens] = bias.amounts
            rows = [row for row, each in biases.items() if each is bias]
            added = to_device(whole, self._device, np.float32).expand(len(rows), -1)
            scores.index_add_(0, to_device(rows, self._device), added)

    def _penalise_repeats(self, scores: Tensor, states: dict[int, SamplingState]) -> None:
        """A token of both prompt and answer is written twice, with the same value."""
        seen = {row: np.concatenate([s.in_prompt, s.in_answer]) for row, s in states.items()}
        penalties = np.array([s.params.repetition_penalty for s in states.values()], np.float32)
        penalties = penalties.repeat([*map(len, seen.values())])
        penalty = to_device(penalties, self._device, np.float32)
        old = scores.view(-1)[at := self._flat_indices(scores, seen)]
        new = torch.where(old > 0, old / penalty, old * penalty)
        scores.view(-1).index_copy_(0, at, new.nan_to_num_())

    def _penalise_counts(self, scores: Tensor, states: dict[int, SamplingState]) -> None:
        at = self._flat_indices(scores, {row: np.array(s.in_answer) for row, s in states.items()})
        amounts = [
            -state.params.presence_penalty - state.params.frequency_penalty * np.array(state.counts)
            for state in states.values()
        ]
        added = to_device(np.concatenate(amounts), self._device, np.float32)
        scores.view(-1).index_add_(0, at, added)

    def _flat_indices(self, table: Tensor, columns: dict[int, NDArray[np.int64]]) -> Tensor:
        """Where some columns of each of some rows are in `table.view(-1)`."""
        indices = [row * table.shape[1] + each for row, each in columns.items()]
        return to_device(np.concatenate(indices), self._device)

    def _constrained(self, scores: Tensor, inputs: list[SamplingInput]) -> Tensor:
        masks = {row: each.allowed for row, each in enumerate(inputs) if each.allowed is not None}
        if not masks:
            return scores
        joined = np.frombuffer(bytearray().join(masks.values()), np.uint8)
        bits = to_device(joined, self._device, np.uint8).view(len(masks), -1, 1)
        places = to_device(1 << np.arange(8), self._device, np.uint8)
        is_barred = (bits & places).flatten(1)[:, : scores.shape[1]] == 0
        at = to_device([*masks], self._device)
        return scores.index_copy(0, at, scores[at].masked_fill_(is_barred, -torch.inf))

    def _race(self, scores: Tensor, states: list[SamplingState]) -> Tensor:
        """An exponential race: a draw from the weights that rounding in them seldom changes."""
        all_params = [state.params for state in states]
        temperatures = self._column([params.temperature for params in all_params])
        scores = scores.float()
        weights = ((scores - scores.amax(1, keepdim=True)) / temperatures).softmax(1)
        if any(params.min_p for params in all_params):
            least = self._column([params.min_p for params in all_params])
            weights.masked_fill_(weights < least * weights.amax(1, keepdim=True), 0)
        size = weights.shape[1]
        if rows := [row for row, p in enumerate(all_params) if p.top_p < 1 or 0 < p.top_k < size]:
            at = to_device(rows, self._device)
            weights.index_copy_(0, at, self._truncate(weights[at], [all_params[r] for r in rows]))
        chances = torch.empty_like(weights)
        if any(params.seed is None for params in all_params):
            chances.uniform_(generator=self._unseeded)
        for row, state in enumerate(states):
            if state.params.seed is not None:
                chances[row].uniform_(generator=self._seeded.manual_seed(state.next_seed()))
        chances.clamp_(min=1e-30)  # a draw of exactly zero would rule its token out
        return _argmax(weights.div_(chances.log_().neg_()))

    def _truncate(self, weights: Tensor, all_params: list[SamplingParams]) -> Tensor:
        """Zero the weights that `top_k` and then `top_p` rule out. Among equals, low ids stay."""
        size = weights.shape[1]
        counts = [params.top_k if 0 < params.top_k < size else size for params in all_params]
        top_k = to_device(counts, self._device)[:, None]
        top_p = self._column([params.top_p for params in all_params])
        totals, width = weights.sum(1, keepdim=True), max(counts)
        if width == size and weights.is_cpu:  # where reading a value back costs nothing
            # Weights under this floor add up to less than the part cut off, so need no sorting.
            likely = (weights >= (1 - top_p) * totals / size).sum(1, keepdim=True)
            width = max(1, int(torch.where(top_k < size, top_k, likely).max()))
        best = weights.topk(width).values
        best.masked_fill_(torch.arange(width, device=self._device) >= top_k, 0)
        sums = best.cumsum(1)
        enough = torch.where(top_p < 1, top_p * torch.where(top_k < size, sums[:, -1:], totals), 2)
        kept = ((sums[:, :-1] < enough).sum(1, keepdim=True) + 1).minimum(top_k)
        last = best.gather(1, kept - 1)
        is_tied = weights == last
        spare_ties = is_tied & (is_tied.cumsum(1) > kept - (best > last).sum(1, keepdim=True))
        return weights.masked_fill_((weights < last) | spare_ties, 0)

    def _column(self, values: list[float]) -> Tensor:
        return to_device(values, self._device, np.float32)[:, None]

    def _collect(
        self, logits: Tensor, tokens: Tensor, inputs: list[SamplingInput]
    ) -> list[SampledToken]:
        tops = {
            row: top for row, each in enumerate(inputs) if (top := each.top_logprobs) is not None
        }
        if not tops:
            return [SampledToken(token, None) for token in tokens.tolist()]
        at = to_device([*tops], self._device)
        table = logprobs.score(logits[at], tokens[at], max(tops.values()))
        copied = torch.cat([tokens.float(), table.flatten()]).cpu()
        sampled = [SampledToken(int(token), None) for token in copied[: len(inputs)].tolist()]
        for row, values in zip(tops, copied[len(inputs) :].view(table.shape).numpy(), strict=True):
            sampled[row] = SampledToken(sampled[row].token, logprobs.read(values, tops[row]))
        return sampled


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's is vectorised, and torch's is not
        return torch.from_numpy(scores.float().numpy().argmax(1))
    return scores.argmax(1)

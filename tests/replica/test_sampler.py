import random
from collections import Counter

import pytest
import torch

from tests.support.gpu import DEVICE
from warmroute_replica.model.sampler import (
    Sampler,
    SamplingInput,
    SamplingParams,
    SamplingState,
    TokenBias,
)

PROBABILITIES = [0.05, 0.4, 0.1, 0.3, 0.15]


LOGITS = torch.tensor(PROBABILITIES).log() + 3


SAMPLER = Sampler(DEVICE)


def state(tokens=(0,), prompt_tokens=1, choice=0, logit_bias=None, **settings):
    params = SamplingParams(**settings, logit_bias=TokenBias.of(logit_bias) if logit_bias else None)
    made = SamplingState(params, [*tokens[:prompt_tokens]]).fork(choice)
    for token in tokens[prompt_tokens:]:
        made.add(token)
    return made


def sample(draws, logits=LOGITS):
    return [pick.token for pick in SAMPLER.sample(logits.to(DEVICE).expand(len(draws), -1), draws)]


def draws(count, banned=(), **settings):
    banned = TokenBias.banning(banned) if banned else None
    return sample([SamplingInput(state(seed=seed, **settings), banned) for seed in range(count)])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": -1}, PROBABILITIES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.3, 0.15]),
        ({"logit_bias": {1: -100, 0: 1}}, [0.05 * torch.e, 0, 0.1, 0.3, 0.15]),
        (
            {"tokens": [1, 3, 1], "repetition_penalty": 2},
            [0.05, 0.4**0.5 * torch.e**-1.5, 0.1, 0.3**0.5 * torch.e**-1.5, 0.15],
        ),
        ({"banned": [1, 3]}, [0.05, 0, 0.1, 0, 0.15]),
        (
            {"tokens": [4, 1, 1, 3], "presence_penalty": 0.5, "frequency_penalty": 0.25},
            [0.05, 0.4 * torch.e**-1, 0.1, 0.3 * torch.e**-0.75, 0.15],
        ),
    ],
)
@pytest.mark.slow
def test_draws_follow_the_distribution_asked_for(settings, weights):
    counts = Counter(draws(4000, **settings))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 4000 for token in range(5)] == pytest.approx(expected, abs=0.025)


def test_seed_fixes_the_draw_for_each_choice_and_position():
    def answer(start=0, **settings):
        return sample([SamplingInput(state([0] * (1 + at), **settings)) for at in range(start, 30)])

    assert answer(seed=1)[10:] == answer(start=10, seed=1)
    assert len(set(answer(seed=1))) > 1
    assert answer(seed=1, choice=1) not in (answer(seed=1), answer(seed=2))
    assert answer() != answer()


def test_row_is_sampled_as_it_would_be_alone():
    rng = random.Random(0)
    choices = {
        "temperature": [0, 0.7, 1.5],
        "top_p": [1, 0.9, 0.3],
        "top_k": [0, 1, 40],
        "min_p": [0, 0.05],
        "repetition_penalty": [1, 1.5],
        "frequency_penalty": [0, 1],
        "logit_bias": [{}, {5: 4.0}],
    }
    batch, bans = [], [None, TokenBias.banning(range(150)), TokenBias.banning(range(100, 300))]
    for seed in range(200):
        settings = {name: rng.choice(values) for name, values in choices.items()}
        made = state(rng.choices(range(300), k=200), 100, seed=seed, **settings)
        batch.append(SamplingInput(made, rng.choice(bans), rng.choice([None, 0, 3])))
    # Rounded, so that many are tied.
    logits = torch.randn(200, 300, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    logits, before = logits.to(DEVICE), logits.clone()
    together = SAMPLER.sample(logits, batch)
    assert torch.equal(logits.cpu(), before)
    for row, draw, pick in zip(logits, batch, together, strict=True):
        [alone] = SAMPLER.sample(row[None], [draw])
        assert pick.token == alone.token
        assert (pick.logprobs is None) == (draw.top_logprobs is None)
        if pick.logprobs:
            expected = row.log_softmax(0)
            assert pick.logprobs.chosen.logprob == pytest.approx(float(expected[pick.token]))
            best = expected.topk(draw.top_logprobs).values.tolist()
            assert [each.logprob for each in pick.logprobs.top] == pytest.approx(best)


def test_ties_do_not_widen_top_k():
    tied = torch.tensor([0.0, 1, 1, 1, 1])
    assert set(sample([SamplingInput(state(top_k=2)) for _ in range(100)], tied)) == {1, 2}


def test_device_is_never_read_before_the_one_copy_back(monkeypatch):
    """A meta tensor has no values, so any earlier read raises."""
    settings = {"top_p": 0.9, "min_p": 0.1, "repetition_penalty": 2, "logit_bias": {1: 1.0}}
    batch = [
        SamplingInput(state(seed=1, **settings), TokenBias.banning([2]), 2),
        SamplingInput(state(temperature=0)),
        SamplingInput(state()),
    ]
    copies, generator = [], torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda _: generator())
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: copies.append(t) or torch.zeros(t.shape))
    picks = Sampler(torch.device("meta")).sample(torch.empty(3, 50, device="meta"), batch)
    assert (len(picks), len(copies)) == (3, 1)

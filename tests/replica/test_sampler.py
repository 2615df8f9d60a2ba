from collections import Counter

import pytest
import torch

from warmroute_replica.model.sampler import Draw, History, Sampler, SamplingParams

PROBABILITIES = [0.05, 0.4, 0.1, 0.3, 0.15]


LOGITS = torch.tensor(PROBABILITIES).log() + 3


SAMPLER = Sampler(torch.device("cpu"))


def history(tokens=(0,), prompt_tokens=1, choice=0, **settings):
    made = History(SamplingParams(**settings), choice, [*tokens[:prompt_tokens]])
    for token in tokens[prompt_tokens:]:
        made.add(token)
    return made


def sample(draws, logits=LOGITS):
    return [pick.token for pick in SAMPLER.sample(logits.expand(len(draws), -1), draws)]


def draws(count, banned=(), **settings):
    return sample([Draw(history(seed=seed, **settings), banned) for seed in range(count)])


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
        ({"banned": [1, 3]}, [0.05, 0, 0.1, 0, 0.15]),
        (
            {"tokens": [4, 1, 1, 3], "presence_penalty": 0.5, "frequency_penalty": 0.25},
            [0.05, 0.4 * torch.e**-1, 0.1, 0.3 * torch.e**-0.75, 0.15],
        ),
    ],
)
def test_draws_follow_the_distribution_asked_for(settings, weights):
    counts = Counter(draws(4000, **settings))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 4000 for token in range(5)] == pytest.approx(expected, abs=0.025)


def test_seed_fixes_the_draw_for_each_choice_and_position():
    def answer(start=0, **settings):
        return sample([Draw(history([0] * (1 + at), **settings)) for at in range(start, 30)])

    assert answer(seed=1)[10:] == answer(start=10, seed=1)
    assert len(set(answer(seed=1))) > 1
    assert answer(seed=1, choice=1) not in (answer(seed=1), answer(seed=2))
    assert answer() != answer()

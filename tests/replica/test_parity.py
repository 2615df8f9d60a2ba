"""In float32, greedy output is transformers' own, token for token, however it is computed."""

import pytest
import torch

from tests.support import tiny
from tests.support.engines import greedy, run, start_engine
from warmroute_replica.model.adapter import read_adapter

REAL_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
COUNT = 20
LONG_PROMPT = tiny.tokens(1300, seed=5)
OPENING = (
    "The lighthouse keeper wrote down the weather each morning, and then the ships that passed."
)
TEXTS = [
    OPENING + " On the first day of winter he counted eleven of them, and one had no flag. It",
    OPENING + " His daughter, who preferred numbers, asked him why the tides were late. He",
    "def median(values):\n    ordered = sorted(values)\n",
    "Rain",
]


class Case:
    def __init__(self, model, prompts):
        self.model, self.prompts = model, prompts
        self.expected = self.stock_answers()

    def stock_answers(self, adapter=None):
        stock = tiny.stock_model(self.model, adapter)
        return [tiny.stock_greedy(stock, prompt, COUNT) for prompt in self.prompts]

    def tasks(self, adapter=None):
        return [greedy(prompt, COUNT, adapter) for prompt in self.prompts]


QUICK = ("llama", "gemma2")
"""One has fused layers, and the other a window and a soft cap."""
MODELS = [
    *(pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in tiny.FAMILIES),
    *(pytest.param(m, marks=[pytest.mark.real_model, pytest.mark.slow]) for m in REAL_MODELS),
]


@pytest.fixture(scope="module", params=MODELS)
def case(request, tiny_model):
    if request.param in tiny.FAMILIES:
        shared = tiny.tokens(19, seed=0)
        prompts = [shared + tiny.tokens(21, 1), shared + tiny.tokens(13, 2), tiny.tokens(9, 3), [7]]
        made = Case(tiny_model(request.param), prompts)
    else:
        tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(request.param)
        made = Case(request.param, [tokenizer.encode(text) for text in TEXTS])
    assert len(set(made.expected[0])) > 4, "a model that repeats itself would hide mistakes"
    return made


def test_cold_and_then_from_the_cache(case):
    engine = start_engine(case.model, block_size=4)
    assert engine.fast_paths["attention_kernel"]
    for task, expected in zip(case.tasks(), case.expected, strict=True):
        engine.cache.clear()
        cold, warm = run(engine, [task]), run(engine, [task])
        assert cold.cached == [0]
        assert warm.cached == [(len(task.prompt) - 1) // 4 * 4]
        assert cold.answers == warm.answers == [expected]


def test_chunked_and_batched(case):
    outcome = run(start_engine(case.model, max_num_batched_tokens=7), case.tasks())
    assert max(outcome.batch_sizes) == len(case.prompts)
    assert len(outcome.batch_sizes) > COUNT + 2, "the long prompts should take several steps"
    assert outcome.answers == case.expected


@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(case, caching):
    blocks = (len(case.prompts[0]) + COUNT) // 4 + 6
    engine = start_engine(case.model, block_size=4, kv_blocks=blocks, enable_prefix_caching=caching)
    outcome = run(engine, case.tasks())
    assert outcome.preemptions
    assert outcome.answers == case.expected


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_adapters_mixed_in_one_batch_equal_peft(case, tmp_path):
    strength = 0.03 if case.model in REAL_MODELS else 0.2
    patterns = {"rank_pattern": {"v_proj": 2, "c_fc": 2}, "alpha_pattern": {"o_proj": 3, "c_fc": 3}}
    folders = [
        tiny.save_adapter(tmp_path / "plain", case.model, 1, strength),
        tiny.save_adapter(tmp_path / "odd", case.model, 2, strength, use_rslora=True, **patterns),
    ]
    expected = [case.stock_answers(folders[0]), case.expected, case.stock_answers(folders[1])]
    assert expected[0] != expected[1] != expected[2] != expected[0]

    engine = start_engine(case.model, block_size=4, max_num_batched_tokens=50)
    plain, odd = (read_adapter(folder, folder, engine.model) for folder in folders)
    interleaved = [
        task
        for tasks in zip(case.tasks(plain), case.tasks(), case.tasks(odd), strict=True)
        for task in tasks
    ]
    outcome = run(engine, interleaved)
    assert max(outcome.batch_sizes) == len(interleaved)
    assert [outcome.answers[start::3] for start in range(3)] == expected


@pytest.fixture(scope="module")
def long_answer(llama):
    return tiny.stock_greedy(tiny.stock_model(llama), LONG_PROMPT, COUNT)


@pytest.mark.parametrize("hash_algo", ["xxhash", pytest.param("sha256", marks=pytest.mark.slow)])
@pytest.mark.parametrize("block_size", [1, 3, 16, 128])
def test_second_of_two_long_identical_prompts_gives_the_same_output(
    llama, long_answer, block_size, hash_algo
):
    engine = start_engine(
        llama, block_size=block_size, kv_blocks=1500, prefix_caching_hash_algo=hash_algo
    )
    task = greedy(LONG_PROMPT, COUNT)
    first, second = run(engine, [task]), run(engine, [task])
    assert second.cached == [1299 // block_size * block_size]
    assert first.answers == second.answers == [long_answer]


@pytest.mark.slow
def test_sequences_of_very_different_lengths_decode_together(llama):
    prompts = [tiny.tokens(length, seed=length) for length in (3, 30, 200, 260, 3000, 3100, 3200)]
    engine = start_engine(llama, kv_blocks=1024, max_num_batched_tokens=10_000)
    stock = tiny.stock_model(llama)
    outcome = run(engine, [greedy(prompt, 6) for prompt in prompts])
    assert outcome.answers == [tiny.stock_greedy(stock, prompt, 6) for prompt in prompts]


def test_prompt_logprobs_survive_chunking_and_preemption(llama):
    prompt = tiny.tokens(40, seed=1)
    engine = start_engine(llama, block_size=4, kv_blocks=12, max_num_batched_tokens=5)
    outcome = run(engine, [greedy([5, 6, 7], 30), greedy(prompt, 2, prompt_logprobs=1)])
    assert outcome.preemptions
    with torch.no_grad():
        expected = tiny.stock_model(llama)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    scored = outcome.generations[1].prompt_logprobs
    assert [position.chosen.logprob for position in scored] == pytest.approx(
        expected[range(39), prompt[1:]].tolist(), abs=1e-4
    )
    assert [position.top[0].token for position in scored] == expected[:-1].argmax(-1).tolist()

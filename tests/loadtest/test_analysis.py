import random
from collections import OrderedDict

import pytest

from tests.support import tiny
from tests.support.traces import found_by, hashed, invoke, write


@pytest.mark.parametrize(("system", "question", "percent"), [(800, 200, 79), (3000, 30, 98)])
@pytest.mark.parametrize("kind", ["tokens", "text", "blocks"])
def test_hundred_questions_behind_one_system_prompt(
    tmp_path, llama, kind, system, question, percent
):
    def row(number):
        if kind == "tokens":
            return {"prompt": tiny.tokens(system, -1) + tiny.tokens(question, 2 + number)}
        if kind == "text":
            return {"prompt": f" {tiny.words(system, -1)} {tiny.words(question, 2 + number)}"}
        blocks = range(-(-(system + question) // 16))
        ids = [at if at < system // 16 else 1000 * (number + 1) + at for at in blocks]
        return hashed(number, [], 16, input_length=system + question, hash_ids=ids)

    path = write(tmp_path / "trace", map(row, range(100)))
    found = found_by("analyze", path, f"--tokenizer={llama}")
    assert (found["prompt_tokens"], found["block_size"]) == (100 * (system + question), 16)
    assert round(100 * found["max_hit_rate"]) == percent
    assert found["max_prefill_speed_up"] == pytest.approx(1 / (1 - found["max_hit_rate"]))
    assert 1 < found["modelled_prefill_speed_up"] < found["max_prefill_speed_up"]
    assert found["by_block_size"][0]["block_size"] == (16 if kind == "blocks" else 1)


def hits_of_plain_cache(prompts, size, block_size):
    """Token by token, with a prompt's last token leaving first."""
    names, cache, hits = {}, OrderedDict(), 0
    for prompt in prompts:
        name = None
        keys = [name := names.setdefault((name, token), len(names)) for token in prompt]
        found = next((at for at, key in enumerate(keys) if key not in cache), len(keys))
        hits += min(found, len(keys) - 1) // block_size * block_size
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        while len(cache) > size:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("seed", range(5))
def test_both_curves_equal_a_plain_caches(tmp_path, seed):
    rng, prompts = random.Random(seed), [[1]]
    for _ in range(100):
        start = rng.choice(prompts)[: rng.randint(0, 900)]
        prompts.append(start + rng.choices([1, 2], k=rng.choice([0, 5, 400])) or [2])
    found = found_by("analyze", write(tmp_path / "trace", [{"prompt": each} for each in prompts]))
    total = found["prompt_tokens"]
    assert len({row["hit_rate"] for row in found["by_cache_size"]}) > 4
    for size, rate in map(dict.values, found["by_cache_size"]):
        assert rate == hits_of_plain_cache(prompts, size, 16) / total
    for block_size, rate in map(dict.values, found["by_block_size"]):
        assert rate == hits_of_plain_cache(prompts, total, block_size) / total


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_changing_text_is_found_with_its_place_and_cost(tmp_path, llama, has_tokenizer):
    manual, options = tiny.words(2000, seed=0), [f"--tokenizer={llama}"] * has_tokenizer

    def analyze(system):
        rows = [
            {
                "messages": [
                    {"role": "system", "content": system.format(f"{number % 10}:{number}", manual)},
                    {"role": "user", "content": tiny.words(20, number + 1)},
                ]
            }
            for number in range(30)
        ]
        return found_by("analyze", write(tmp_path / "trace", rows), *options)

    spoiled = analyze("The time is now {0}. {1}")
    assert "messages[0], near character 1" in invoke("analyze", tmp_path / "trace", *options).stdout
    mended, [spoiler] = analyze("{1} The time is now {0}."), spoiled["spoilers"]
    assert (spoiler["field"], spoiler["prompts"]) == ("messages[0]", 29)
    gain = mended["max_hit_rate"] - spoiled["max_hit_rate"]
    assert spoiler["tokens"] / spoiled["prompt_tokens"] == pytest.approx(gain, abs=0.05)
    assert mended["spoilers"] == []


CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.mark.parametrize(
    ("row", "note"),
    [
        (lambda at: CHAT | {"tools": [{"function": {"name": "f"}}]}, "does not print tools"),
        (lambda at: CHAT | {"cache_salt": str(at)}, "have 4 salts"),
        (lambda at: CHAT | {"timestamp": at}, "within 0.003 s"),
        (lambda at: {"input": "a", "previous_response_id": "b"}, "history is not in the file"),
        (lambda at: hashed(at, [at], cached_tokens=512), "more than the trace explains"),
    ],
)
def test_what_would_make_a_result_misleading_is_noted(tmp_path, llama, row, note):
    def notes(rows):
        found = found_by("analyze", write(tmp_path / "trace", rows), f"--tokenizer={llama}")
        return " ".join(found["notes"])

    assert note in notes(map(row, range(4)))
    assert note not in notes([CHAT] * 4)

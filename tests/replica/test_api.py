"""What a client can ask of a replica, over HTTP."""

import asyncio
import json
import shutil

import openai
import pytest
import torch

from tests.support import tiny
from tests.support.servers import cached, token_ids

PROMPT = tiny.tokens(40, seed=0)
HELLO = [{"role": "user", "content": "the river"}]


@pytest.fixture
async def replica(servers, llama):
    return await servers.replica(llama)


@pytest.fixture
async def sdk(replica):
    async with openai.AsyncOpenAI(base_url=replica.url + "/v1", api_key="none") as client:
        yield client


async def test_chat_is_the_templates_tokens_and_transformers_answer(replica, llama):
    answer = await replica.chat(HELLO, max_tokens=12, return_token_ids=True, ignore_eos=True)
    tokenizer = tiny.byte_level_tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = tiny.stock_greedy(tiny.stock_model(llama), prompt, 12)
    assert (answer["prompt_token_ids"], token_ids(answer)) == (prompt, expected)
    text = tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert answer["choices"][0]["message"]["content"] == text
    assert answer["usage"] == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 12,
        "total_tokens": len(prompt) + 12,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert (
        json.loads((await replica.post("/tokenize", {"messages": HELLO})).data)["tokens"] == prompt
    )


async def test_sdk_stream_equals_the_whole_answer_for_each_choice(sdk):
    asked = {"model": "tiny", "messages": HELLO, "n": 3, "seed": 7, "max_completion_tokens": 15}
    asked |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = await sdk.chat.completions.create(**asked)
    async with sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as s:
        async for _ in s:
            pass
        streamed = s.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, "length")
        assert other.message.role == "assistant"
        assert [each.bytes for each in one.logprobs.content] == [
            each.bytes for each in other.logprobs.content
        ]
        assert {len(each.top_logprobs) for each in one.logprobs.content} == {2}
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == 45


async def test_all_four_shapes_of_prompt(replica):
    texts = ["the river stone", "a cold garden window"]
    ids = [tiny.byte_level_tokenizer().encode(text) for text in texts]
    singles = [token_ids(await replica.complete(text)) for text in texts]
    assert [token_ids(await replica.complete(each)) for each in ids] == singles
    for batch in (texts, ids):
        answer = await replica.complete(batch, n=2)
        choices = [(choice["index"], choice["token_ids"]) for choice in answer["choices"]]
        assert choices == [(index, singles[index // 2]) for index in range(4)]
        assert answer["usage"]["prompt_tokens"] == sum(map(len, ids))


async def test_stream_carries_token_ids_and_usage_only_when_asked(replica):
    asked = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0}
    plain = await replica.stream("/v1/completions", asked)
    assert [event["choices"][0]["token_ids"][0] for event in plain] == token_ids(
        await replica.complete(PROMPT, max_tokens=5)
    )
    assert not any("usage" in event for event in plain)
    asked["stream_options"] = {"include_usage": True}
    *pieces, last = await replica.stream("/v1/completions", asked)
    assert [event["usage"] for event in pieces] == [None] * 5
    assert (last["choices"], cached(last)) == ([], 32)


async def test_stop_string_that_spans_tokens_is_never_streamed(replica):
    letters = tiny.byte_level_tokenizer().convert_tokens_to_ids(list("abcdefgh"))
    asked = {"prompt": PROMPT, "max_tokens": 30, "seed": 1, "temperature": 5}
    asked["logit_bias"] = dict.fromkeys(letters, 100)
    full = (await replica.complete(**asked))["choices"][0]["text"]
    asked["stop"] = stop = full[10:14]
    whole = await replica.complete(**asked)
    events = await replica.stream("/v1/completions", asked)
    streamed = "".join(event["choices"][0]["text"] for event in events)
    assert streamed == whole["choices"][0]["text"] == full[: full.index(stop)]
    assert whole["choices"][0]["finish_reason"] == "stop"
    assert whole["usage"]["completion_tokens"] == full.index(stop) + 4


async def test_prompt_that_ends_in_half_a_character_does_not_leak_into_the_answer(replica):
    tokenizer = tiny.byte_level_tokenizer()
    prompt, letter = tokenizer.encode("secret 🙂")[:-2], tokenizer.encode("x")[0]
    answer = await replica.complete(prompt, logit_bias={letter: 100})
    assert answer["choices"][0]["text"] == "xxxx"


async def test_end_of_sequence_stops_unless_ignored_or_too_early(replica):
    async def ends(**fields):
        answer = await replica.complete(PROMPT, logit_bias={2: 100}, max_tokens=6, **fields)
        return answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]

    assert await ends(ignore_eos=False) == ("stop", 1)
    assert await ends(ignore_eos=False, min_tokens=3) == ("stop", 4)
    assert await ends(ignore_eos=True) == ("length", 6)
    assert await ends(ignore_eos=True, stop_token_ids=[2]) == ("stop", 1)


async def test_repetition_penalty_equals_transformers(replica, llama):
    answer = await replica.complete(PROMPT, max_tokens=40, repetition_penalty=1.5)
    stock = tiny.stock_model(llama)
    assert token_ids(answer) == tiny.stock_greedy(stock, PROMPT, 40, repetition_penalty=1.5)
    assert token_ids(answer) != tiny.stock_greedy(stock, PROMPT, 40)


@pytest.mark.parametrize("field", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
async def test_narrowest_sampling_is_greedy(replica, field):
    sampled = await replica.complete(PROMPT, max_tokens=10, temperature=2, **field)
    assert token_ids(sampled) == token_ids(await replica.complete(PROMPT, max_tokens=10))


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
async def test_negative_penalty_brings_repeats(replica, penalty):
    plain = await replica.complete(PROMPT, max_tokens=60)
    repeating = await replica.complete(PROMPT, max_tokens=60, **{penalty: -2})
    assert len(set(token_ids(repeating))) < len(set(token_ids(plain)))


async def test_models_own_sampling_defaults_apply(servers, replica, llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "model") / "generation_config.json"
    file.write_text(json.dumps({"do_sample": True, "top_k": 1}))
    narrow = await servers.replica(str(file.parent))
    expected = token_ids(await replica.complete(PROMPT))
    assert token_ids(await narrow.complete(PROMPT, temperature=9, seed=1)) == expected
    assert token_ids(await narrow.complete(PROMPT, temperature=9, seed=1, top_k=0)) != expected


async def test_seeded_answer_does_not_depend_on_its_batch(replica):
    asked = {"max_tokens": 30, "temperature": 1}
    alone = await replica.complete(PROMPT, seed=3, **asked)
    crowd = await asyncio.gather(*(replica.complete(PROMPT, seed=s, **asked) for s in range(5)))
    assert [token_ids(answer) == token_ids(alone) for answer in crowd] == [0, 0, 0, 1, 0]


async def test_logprobs_are_the_models_own_and_prompt_logprobs_skip_the_cache(replica, llama):
    await replica.complete(PROMPT)
    answer = await replica.complete(PROMPT, logprobs=2, prompt_logprobs=0, temperature=3, seed=1)
    choice, everything = answer["choices"][0], PROMPT + token_ids(answer)
    with torch.no_grad():
        table = tiny.stock_model(llama)(torch.tensor([everything])).logits[0].log_softmax(-1)
    expected = table[range(43), everything[1:]].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected[39:], abs=1e-4)
    first, *scored = choice["prompt_logprobs"]
    given = [entry[str(token)]["logprob"] for entry, token in zip(scored, PROMPT[1:], strict=True)]
    assert (first, given) == (None, pytest.approx(expected[:39], abs=1e-4))
    assert cached(answer) == 0


async def test_chat_without_a_limit_runs_to_the_end_of_the_context(servers, llama):
    replica = await servers.replica(llama, kv_blocks=3)
    answer = await replica.chat(HELLO, max_tokens=None, ignore_eos=True)
    assert answer["usage"]["total_tokens"] == 48


async def test_neutral_and_harmless_fields_are_accepted(replica):
    extras = {"user": "u", "metadata": {"a": "b"}, "tools": [], "stop": None, "unheard_of": None}
    extras |= {"response_format": {"type": "text"}, "prompt_cache_key": "k", "store": False}
    assert (await replica.chat(HELLO, **extras))["choices"] == (await replica.chat(HELLO))[
        "choices"
    ]

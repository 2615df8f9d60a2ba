"""What a request costs is paid once, off the event loop, and given back. All is held by counts."""

import asyncio
import gc
import json
import threading
import tracemalloc
from unittest import mock

import pytest
import torch

from tests.support import tiny
from tests.support.engines import greedy, start_engine
from tests.support.servers import error_of, eventually, token_ids
from warmroute_core.chain import HashChain
from warmroute_core.pretrained import Pretrained
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.api import context_limit, responder
from warmroute_replica.api.context_limit import ContextLengthError, PromptEncoder
from warmroute_replica.api.openai import OpenAIResponder
from warmroute_replica.engine.grammar import Grammar, GrammarCompiler
from warmroute_replica.model import sampler
from warmroute_replica.model.sampler import TokenBias

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
CONTEXT = 4096


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def chat_of(*texts):
    roles = ["user", "assistant"]
    return {"messages": [{"role": roles[at % 2], "content": each} for at, each in enumerate(texts)]}


async def test_what_a_requests_answers_share_is_built_once(servers, llama):
    replica, prompts = await servers.replica(llama), [tiny.tokens(40, seed) for seed in range(4)]
    fields = {"n": 8, "max_tokens": 3, "min_tokens": 2, "stop_token_ids": [*range(300, 512)]}
    bias = dict.fromkeys(range(300), -100) | {7: 100}
    with (
        spy(TokenBias, "__init__") as biases,
        spy(HashChain, "extend") as hashings,
        spy(sampler.Sampler, "_add_biases") as additions,
    ):
        answer = await replica.complete(prompts, logit_bias=bias, **fields)
    assert [each["token_ids"] for each in answer["choices"]] == [[7] * 3] * 32
    assert biases.call_count == 2  # the bias, and the stop tokens until `min_tokens`
    assert len({each for call in additions.call_args_list for each in call.args[2].values()}) == 2
    assert hashings.call_count == len(prompts)


def test_long_bias_goes_to_the_device_once_for_all_its_rows():
    bias = TokenBias.of(dict.fromkeys(range(tiny.VOCABULARY), 1))
    state = sampler.SamplingState(sampler.SamplingParams(temperature=0, logit_bias=bias), [])
    logits = torch.zeros(32, tiny.VOCABULARY)
    with mock.patch.object(sampler, "to_device", wraps=sampler.to_device) as copies:
        sampler.Sampler(logits.device).sample(logits, [sampler.SamplingInput(state)] * len(logits))
    assert sum(len(call.args[0]) for call in copies.call_args_list) < 2 * tiny.VOCABULARY


def test_waiting_choices_hold_no_copy_of_their_prompt(llama):
    engine, prompt = start_engine(llama), tiny.tokens(4000, seed=0)
    request = greedy(prompt, 1)
    object.__setattr__(request.sampling, "repetition_penalty", 2)
    tracemalloc.start()
    try:
        engine.add(*engine.prepare(request, 128))
        used_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used_bytes < 128 * len(prompt)  # a copy takes 8 bytes a token


async def test_choices_that_part_ways_are_each_cached_under_their_own_tokens(servers, llama):
    replica, prompt = await servers.replica(llama), tiny.tokens(40, seed=0)
    answer = await replica.complete(prompt, n=4, temperature=1, seed=1, max_tokens=30)
    answers = {tuple(each["token_ids"]) for each in answer["choices"]}
    assert len(answers) == 4
    for each in answers:
        again = await replica.complete([*prompt, *each])
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert token_ids(again) == token_ids(
            await replica.complete([*prompt, *each], cache_salt="s")
        )


async def test_grammar_is_compiled_once_and_copied_only_for_running_answers(servers, llama):
    replica, copies_at_first_token = await servers.replica(llama, max_num_seqs=2), []
    take = Grammar.take

    def count_and_take(self, token):
        copies_at_first_token.append(copies.call_count)
        return take(self, token)

    with (
        spy(GrammarCompiler, "compile") as compilings,
        spy(Grammar, "copy") as copies,
        mock.patch.object(Grammar, "take", count_and_take),
    ):
        body = {"prompt": ["a", "b"], "n": 8, "guided_choice": ["river"]}
        answer = await replica.ask(COMPLETIONS, body)
    assert [each["text"] for each in answer["choices"]] == ["river"] * 16
    assert (compilings.call_count, copies_at_first_token[0]) == (1, 2)


async def test_prompts_scores_are_encoded_once_and_a_long_answer_is_sent_in_parts(
    servers, llama, monkeypatch
):
    replica, prompts = await servers.replica(llama), [tiny.tokens(300, seed) for seed in range(2)]
    body = {"prompt": prompts, "n": 4, "echo": True, "logprobs": 3, "prompt_logprobs": 3, "seed": 0}
    whole = await replica.post(COMPLETIONS, body)
    monkeypatch.setattr(responder, "_PART_BYTES", 2**12)
    with spy(OpenAIResponder, "_in_vllm_shape") as shapings:
        await replica.post("/reset_prefix_cache")
        parted = await replica.post(COMPLETIONS, body)
    assert shapings.call_count == 2 * 299
    assert whole.content_length and not parted.content_length
    choices = json.loads(parted.data)["choices"]
    assert choices == json.loads(whole.data)["choices"]
    for index, choice in enumerate(choices):
        prompt, scores = prompts[index // 4], choice["prompt_logprobs"][1:]
        assert all(str(token) in each for token, each in zip(prompt[1:], scores, strict=True))
        assert len(choice["logprobs"]["tokens"]) > len(prompt)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
@pytest.mark.parametrize("unit", ["the river ", "<|end|>"])
async def test_prompt_far_over_the_context_is_not_tokenised_whole(servers, llama, path, unit):
    text = unit * 200_000
    body = {"prompt": text} if path == COMPLETIONS else chat_of(text)
    load = Tokenizer.load

    def with_a_long_token(*arguments):
        tokenizer = load(*arguments)
        tokenizer.longest_token_chars = 1024  # so that its length alone proves nothing
        return tokenizer

    with mock.patch.object(Tokenizer, "load", with_a_long_token):
        replica = await servers.replica(llama)
    with spy(Tokenizer, "encode") as encodings:
        status, message = error_of(await replica.post(path, body | {"max_tokens": 1}))
    assert status == 400 and str(CONTEXT) in message
    assert 0 < sum(len(call.args[1]) for call in encodings.call_args_list) < len(text) / 20


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_chat_of_very_many_messages_is_not_rendered_whole(servers, llama, path):
    replica, body = await servers.replica(llama), chat_of(*["a"] * 20_001) | {"max_tokens": 1}
    with spy(Tokenizer, "render") as renderings:
        status, message = error_of(await replica.post(path, body))
    assert status == 400 and str(CONTEXT) in message
    assert sum(len(call.args[1].messages) for call in renderings.call_args_list) < 4096


async def test_many_messages_that_the_template_leaves_out_are_served(servers, llama):
    replica = await servers.replica(llama, chat_template="{{ messages[-1].content }}")
    many = await replica.chat(**chat_of(*["stone"] * 20_000, "the river"))
    assert many["choices"] == (await replica.chat("the river"))["choices"]


async def test_prompt_over_the_context_can_still_be_counted(servers, llama):
    replica = await servers.replica(llama)
    counted = await replica.ask("/tokenize", {"prompt": "<|end|>" * 2 * CONTEXT})
    assert counted["count"] == 2 * CONTEXT


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
@pytest.mark.parametrize("unit", [" replica gateway", "<|start|>", " because 日本 because"])
def test_long_prompt_that_just_fits_is_let_through(monkeypatch, make, unit):
    monkeypatch.setattr(context_limit, "_USUAL_TOKEN_CHARS", 1)
    tokenizer, text = Tokenizer(Pretrained.of(make())), unit * 40_000
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert PromptEncoder(tokenizer, len(tokens)).encode(text, False, "prompt") == tokens
    with pytest.raises(ContextLengthError):
        PromptEncoder(tokenizer, len(tokens) * 9 // 10).encode(text, False, "prompt")


@pytest.mark.parametrize(
    ("body", "owner", "name"),
    [
        (chat_of("slow " * 20_000), Tokenizer, "render"),
        (chat_of("a") | {"guided_regex": "a+", "max_tokens": 1}, GrammarCompiler, "_compile"),
    ],
    ids=["long prompts", "grammars"],
)
async def test_small_request_is_served_while_large_jobs_fill_their_threads(
    servers, llama, body, owner, name
):
    replica, work = await servers.replica(llama), getattr(owner, name)
    entered, proceed = threading.Event(), threading.Event()

    def wait_and_work(*arguments):
        entered.set()
        proceed.wait(60)
        return work(*arguments)

    with mock.patch.object(owner, name, wait_and_work):
        large = [asyncio.create_task(replica.post(CHAT, body)) for _ in range(40)]
        try:
            await eventually(entered.is_set)
            for _ in range(3):
                await replica.complete("the river")
            assert not any(each.done() for each in large)
        finally:
            proceed.set()
            await asyncio.wait(large)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, "/tokenize"])
@pytest.mark.parametrize("ending", ["whole", "streamed", "refused", "hung up"])
async def test_finished_request_is_freed_without_the_cycle_collector(servers, llama, path, ending):
    replica, size = await servers.replica(llama), 2**21
    text = "x" * size if ending == "refused" else "a"
    body = {"prompt": text} if path == COMPLETIONS else chat_of(text)
    body |= {"max_tokens": 4000 if ending == "hung up" else 2, "stream": ending == "streamed"}
    # Unlike an unknown field, `priority` is kept for as long as its request is.
    data = json.dumps(body | {"priority": "x" * size, "ignore_eos": True}).encode()

    async def send():
        async with servers.http.post(replica.url + path, data=data) as response:
            await response.read()
            return response.status

    async def is_running():
        return await replica.metric("vllm:num_requests_running") == [1]

    gc.disable()
    tracemalloc.start()
    try:
        sending = asyncio.create_task(send())
        if ending == "hung up" and path != "/tokenize":
            await eventually(is_running)
            sending.cancel()
        else:
            assert await sending == (400 if ending == "refused" else 200)
        await eventually(lambda: tracemalloc.get_traced_memory()[0] < size / 2, timeout_s=30)
        assert tracemalloc.get_traced_memory()[1] > size
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_answer_sent_in_parts_passes_through_a_gateway(servers, llama):
    gateway = await servers.gateway([await servers.replica(llama)])
    answer = await gateway.complete(tiny.tokens(300, seed=0), n=4, prompt_logprobs=20)
    assert len(json.dumps(answer)) > responder._PART_BYTES
    assert [len(each["prompt_logprobs"]) for each in answer["choices"]] == [300] * 4
    assert answer["usage"]["completion_tokens"] == 16

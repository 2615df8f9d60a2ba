"""What only a real SGLang has shown, each under the flags that showed it."""

import asyncio
import json

import pytest

from tests.conformance.chats import CHAT, CLOCK, MESSAGES, RESPONSES, TOOLS, WEATHER, body_for, hit
from tests.conformance.launch import BLOCK_TOKENS, CONTEXT_TOKENS, DefaultSglang, RealSglang
from tests.support import tiny
from tests.support.commands import operate
from tests.support.config_file import tenants
from tests.support.servers import eventually, has_metric

pytestmark = pytest.mark.slow


async def total(gateway, name, **labels):
    return sum(await gateway.admin.metric(f"warmroute_{name}", **labels))


def prompt_tokens(answers):
    return sum(answer["usage"]["prompt_tokens"] for answer in answers)


class TestUnderAnotherName:
    @pytest.fixture(scope="class")
    @classmethod
    def sglang(cls, request):
        with RealSglang(request, "--served-model-name=smol") as started:
            yield started

    @pytest.fixture
    async def gateway(self, servers, sglang):
        return await sglang.gateway(servers)

    async def test_tokenizer_is_found(self, gateway):
        for words in (60, 150):
            cold, warm = [await gateway.chat(tiny.words(words, words)) for _ in range(2)]
            assert warm["predicted"] == hit(warm) >= prompt_tokens([cold]) - BLOCK_TOKENS

    async def test_long_prompts_at_once_are_each_sent_once_and_answered(self, gateway):
        prompts = [tiny.tokens(1930, seed) for seed in range(4)]
        answers = await asyncio.gather(*(gateway.complete(each) for each in prompts))
        assert prompt_tokens(answers) == 4 * 1930
        assert await total(gateway, "failed_attempts_total") == 0

    async def test_tenants_messages_are_served_and_kept_apart(self, servers, sglang, config):
        gateway = await sglang.gateway(servers, **config.write(tenants=tenants(a={}, b={})))
        body = body_for(gateway, tiny.words(80, 1))
        answers = [await gateway.with_key(f"{name}-key").ask(MESSAGES, body) for name in "aab"]
        assert [hit(each) > 0 for each in answers] == [False, True, False]
        assert [each["predicted"] > 0 for each in answers] == [False, True, False]

    async def test_idle_cache_is_always_reset(self, gateway):
        for _ in range(10):
            answer = await gateway.chat(tiny.words(40, 2), max_tokens=1)
            assert (answer["predicted"], hit(answer)) == (0, 0)
            assert (await gateway.admin.post("/reset_prefix_cache")).status == 200

    async def test_tools_that_are_not_printed_are_not_called_evicted(self, gateway):
        answers = []
        for seed, tools in enumerate((TOOLS, [WEATHER] * 3, [CLOCK] * 5)):
            answers.append(await gateway.chat(tiny.words(40, 10 + seed), tools=tools))
            unprinted = {"tools": tools, "tool_choice": "none"}
            answers.append(await gateway.chat(tiny.words(200, 20 + seed), **unprinted))
        await has_metric(gateway, "prompt_tokens_total", prompt_tokens(answers))
        assert await total(gateway, "prompt_tokens_total", outcome="evicted") == 0

    async def test_extra_key_has_a_cache_of_its_own(self, gateway):
        text = tiny.words(160, 3)
        keys = [{"extra_key": "a"}, {}, {"extra_key": "b"}, {"extra_key": "a"}, {}]
        answers = [await gateway.chat(text, **each) for each in keys]
        assert [hit(each) > 0 for each in answers] == [False, False, False, True, True]
        assert [each["predicted"] for each in answers] == [*map(hit, answers)]

    async def test_over_long_stream_is_not_counted_as_a_prompt(self, gateway):
        text = tiny.words(CONTEXT_TOKENS + 50, 4)
        chat, plain = body_for(gateway, text), {"model": gateway.model}
        bodies = {CHAT: chat, MESSAGES: chat, RESPONSES: plain | {"input": text}}
        for path, body in (bodies | {"/v1/completions": plain | {"prompt": text}}).items():
            data = (await gateway.post(path, body | {"stream": True})).data
            assert b"maximum" in data, data
        answer = await gateway.chat("Why?")
        await has_metric(gateway, "requests_total", 5)
        await has_metric(gateway, "prompt_tokens_total", prompt_tokens([answer]))

    async def test_doctor_finds_nothing_wrong(self, gateway):
        result = await operate(gateway, "doctor")
        assert result.exit_code == 0, result.output


async def test_each_token_counts_once_with_two_ranks(servers, request):
    with RealSglang(request, "--dp-size=2") as sglang:
        gateway = await sglang.gateway(servers, policy="round-robin")
        assert len(gateway.endpoints) == 2
        answers = [await gateway.chat(tiny.words(100, seed % 3)) for seed in range(12)]
        assert len({answer["replica"] for answer in answers}) == 2
        assert [each["predicted"] for each in answers] == [*map(hit, answers)]

        async def has_counted():
            return await total(gateway, "prefix_cache_queries_total") >= prompt_tokens(answers)

        await eventually(has_counted)
        assert await total(gateway, "prefix_cache_queries_total") == prompt_tokens(answers)
        assert await total(gateway, "prefix_cache_hits_total") == sum(map(hit, answers))


async def test_hit_rate_is_unknown_where_only_responses_tell_their_hits(servers, request):
    with DefaultSglang(request) as sglang:
        gateway = await sglang.gateway(servers)
        for _ in range(2):
            await gateway.chat(tiny.words(100, 0))
            answer = await gateway.ask(RESPONSES, {"input": "Why?", "max_output_tokens": 2})
        assert hit(answer) > 0
        await has_metric(gateway, "requests_total", 4)
        [model] = json.loads((await gateway.admin.get("/stats")).data)["models"]
        assert (model["rolling_hit_rate"], model["cumulative_hit_rate"]) == (None, None)

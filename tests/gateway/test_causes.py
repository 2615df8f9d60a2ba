"""Each cause of a miss, brought about on real replicas, and named by `warmroute why`."""

import asyncio
import json
import random
import re

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.commands import operate
from tests.support.config_file import tenants
from tests.support.servers import cached, has_metric
from warmroute_core.scope import Scope
from warmroute_gateway.monitoring.changes import ChangeDetector
from warmroute_gateway.monitoring.positions import FieldPosition, locate
from warmroute_gateway.routing.prompt import Prompt

pytestmark = pytest.mark.usefixtures("hurried")

MANUAL = tiny.words(600, seed=1)
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}" + tiny.CHAT_TEMPLATE
)


def chat(system, question="why"):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def stamped(number):
    return chat(f"The time is {number}:{number}5. {MANUAL}")


async def fleet(servers, llama, count=2, gateway=None, **settings):
    replicas = [await servers.replica(llama, **settings) for _ in range(count)]
    return replicas, await servers.gateway(replicas, **gateway or {})


async def leading_cause(gateway, answers):
    """Also checks that the outcomes add up. Gives the cause, and all that was printed."""
    told = sum(answer["usage"]["prompt_tokens"] for answer in answers)
    await has_metric(gateway, "prompt_tokens_total", told)
    await has_metric(gateway, "prompt_tokens_total", sum(map(cached, answers)), outcome="cached")
    result = await operate(gateway, "why")
    assert result.exit_code == 0
    return re.search(r"(\w+): \d+% of misses", result.output)[1], result.output


@pytest.mark.parametrize("by_text", [False, True], ids=["by tokens", "by text"])
async def test_timestamp_that_opens_the_system_prompt(servers, llama, request, by_text):
    if by_text:
        request.getfixturevalue("no_tokenizer")
    _, gateway = await fleet(servers, llama)
    answers = [await gateway.chat(stamped(number)) for number in range(8)]
    cause, printed = await leading_cause(gateway, answers)
    assert cause == "prompt_changed"
    assert "part in messages[0], near character 12:" in printed
    assert "Move the part that changes" in printed
    assert "time is" not in printed + (await gateway.admin.get("/stats")).data.decode()


async def test_reordered_tools(servers, llama):
    """Our own replica takes no tools, so this is on a stand-in."""

    async def answer(_):
        return web.json_response({"choices": []})

    stand_in = await servers.stand_in(answer, root=llama, engine="vllm")
    gateway = await servers.gateway([stand_in], chat_template=TOOL_TEMPLATE)
    tools = [
        {"type": "function", "function": {"name": f"tool_{n}", "description": tiny.words(120, n)}}
        for n in range(6)
    ]
    for number in range(8):
        await gateway.chat(chat(MANUAL), tools=random.Random(number).sample(tools, len(tools)))
    printed = (await operate(gateway, "why")).output
    assert re.search(r"(\w+): \d+% of misses", printed)[1] == "prompt_changed"
    assert re.search(r"prompts part in (\w+)", printed)[1] == "tools"


async def test_pool_that_is_too_small(servers, llama):
    _, gateway = await fleet(servers, llama, kv_blocks=64)
    chats = [chat(tiny.words(600, seed)) for seed in range(5)]
    answers = [await gateway.chat(each) for each in chats * 4]
    cause, printed = await leading_cause(gateway, answers)
    assert (cause, "larger KV pool" in printed) == ("evicted", True)
    assert sum(await gateway.admin.metric("warmroute_replica_evicted_tokens_total")) > 5000


async def test_replica_that_keeps_restarting(servers, llama):
    [replica], gateway = await fleet(servers, llama, count=1)
    answers = [await gateway.chat(chat(MANUAL))]
    for restarts in (1, 2):
        await has_metric(
            gateway, "prefix_cache_queries_total", restarts * answers[0]["usage"]["prompt_tokens"]
        )
        await replica.stop()
        await has_metric(gateway, "healthy_replicas", 0)
        replica = await servers.replica(llama, replica.port)
        await has_metric(gateway, "cache_losses_total", restarts, kind="restart")
        answers.append(await gateway.chat(chat(MANUAL)))
    assert (await leading_cause(gateway, answers))[0] == "replica_lost"


async def test_overloaded_replica(servers, llama, monkeypatch):
    """One replica has the manual, and more requests want it at once than one should run."""
    monkeypatch.setattr("warmroute_gateway.routing.pulls.SLACK_KV_SHARE", 0)  # as under load
    _, gateway = await fleet(servers, llama, count=4)
    answers = [await gateway.chat(chat(MANUAL))]
    burst = (
        gateway.chat(chat(MANUAL, f"why {n}"), max_tokens=40, ignore_eos=True) for n in range(16)
    )
    answers += await asyncio.gather(*burst)
    cause, printed = await leading_cause(gateway, answers)
    assert (cause, "Add replicas" in printed) == ("routed_away", True)


async def test_text_that_is_all_new(servers, llama):
    _, gateway = await fleet(servers, llama)
    answers = [await gateway.chat(chat(tiny.words(400, seed))) for seed in range(10)]
    cause, printed = await leading_cause(gateway, answers)
    assert (cause, "new: 100% of misses" in printed) == ("new", True)


@pytest.mark.parametrize("rereads", [False, True])
async def test_growing_chat_misses_only_its_new_text(servers, llama, rereads):
    _, gateway = await fleet(servers, llama)
    messages, answers = chat(MANUAL), []
    for turn in range(8):
        answers.append(await gateway.chat(messages))
        messages += chat(tiny.words(150, 10 + turn * (not rereads)), tiny.words(60, 30 + turn))
    assert "new: 100% of misses" in (await leading_cause(gateway, answers))[1]


async def test_what_could_never_have_hit_is_new(servers, llama):
    _, gateway = await fleet(servers, llama, count=1)
    refused = {"prompt": MANUAL, "temperature": -3}
    assert (await gateway.post("/v1/completions", refused)).status == 400
    answers = [await gateway.complete(MANUAL), await gateway.complete(MANUAL, prompt_logprobs=1)]
    answers += [await gateway.complete(tiny.tokens(128, seed=2)) for _ in range(2)]
    assert "new: 100% of misses" in (await leading_cause(gateway, answers))[1]


async def test_explaining_a_request_does_not_change_its_cause(servers, llama):
    _, gateway = await fleet(servers, llama)
    answers = []
    for number in range(5):
        await gateway.admin.post("/explain", {"messages": stamped(number)})
        answers.append(await gateway.chat(stamped(number)))
    assert (await leading_cause(gateway, answers))[0] == "prompt_changed"


async def test_cache_that_is_off_is_named(servers, llama):
    _, gateway = await fleet(servers, llama, count=1, enable_prefix_caching=False)
    answers = [await gateway.chat(chat(MANUAL)) for _ in range(3)]
    assert "r0 has its prefix cache turned off" in (await leading_cause(gateway, answers))[1]


async def test_one_tenants_text_is_new_to_another(servers, llama, config):
    settings = config.write(tenants=tenants(a={}, b={}))
    _, gateway = await fleet(servers, llama, gateway=settings)
    await gateway.with_key("a-key").chat(stamped(0))
    await gateway.with_key("b-key").chat(stamped(1))
    await gateway.with_key("a-key").chat(stamped(2))
    [model] = json.loads((await gateway.admin.get("/stats")).data)["models"]
    assert [each["tenant"] for each in model["recent"]["partings"]] == ["a"]
    await has_metric(gateway, "prompt_tokens_total", 0, tenant="b", outcome="prompt_changed")


@pytest.mark.parametrize("alphabet", ["abcdefgh ijklmnop ", "前缀缓存命中率路由网关", "01"])
def test_most_of_a_moved_text_is_found_in_any_script(alphabet):
    rng, changes = random.Random(0), ChangeDetector()
    text = "".join(rng.choices(alphabet, k=20_000)).encode()

    def examine(stamp):
        data = text[:5000] + stamp + text[5000:]
        return changes.examine(Prompt(Scope("m"), [], 1, text=data, text_bytes=len(data)), 0, 0)

    assert examine(b"A") is None
    assert examine(b"A") is None
    assert 4000 < examine(b"BB").diverges_at <= 5000
    moved_bytes, diverges_at, is_exact = examine(b"CCC")
    assert (moved_bytes > 0.9 * (len(text) - 5000), diverges_at, is_exact) == (True, 5000, True)


def test_position_is_named_by_its_message_and_counted_in_characters():
    parts = [{"type": "text", "text": "same"}, {"type": "text", "text": " café 12"}]
    body = {"messages": [{"content": "same"}, {"content": None}, {"content": parts}]}
    text = "[Today: 3] <s>same</s><u>same café 12</u>".encode()
    assert locate(body, text, text.index(b"3")) == FieldPosition("template")
    assert locate(body, text, 0, is_exact=False) == FieldPosition("messages[0]")
    assert locate(body, text, text.index(b"u>")) == FieldPosition("messages[2] part 0")
    assert locate(body, text, text.index(b"me")) == FieldPosition("messages[0]", 2)
    assert locate(body, text, text.index(b"12")) == FieldPosition("messages[2] part 1", 6)


@pytest.mark.timeout(60)
def test_text_with_nowhere_to_cut_does_not_hang():
    text = b"a" * 2**22
    prompt = Prompt(Scope("m"), [], 1, text=text, text_bytes=len(text))
    assert ChangeDetector().examine(prompt, 0, 0) is None

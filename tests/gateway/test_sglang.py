"""Stand-ins that follow SGLang 1.0.1's source, in the ways that it differs from the others."""

import json

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import eventually, has_metric
from tests.support.stand_ins import echo

pytestmark = pytest.mark.usefixtures("hurried")

TEXT = tiny.words(200, 0)


def answering(usage_for):
    async def answer(request):
        body = await request.json()
        return web.json_response({"usage": usage_for(request.path, body), "body": body})

    return answer


def usage(prompt_tokens, cached=None):
    return {
        "prompt_tokens": prompt_tokens,
        "prompt_tokens_details": cached and {"cached_tokens": cached},
    }


@pytest.mark.parametrize("ranks", [1, 2, 4])
async def test_each_token_counts_once_though_the_counters_come_late_and_name_no_rank(
    servers, llama, ranks
):
    gauges = "".join(
        f'sglang:{name}{{dp_rank="{rank}"}} {value}\n'
        for rank in range(ranks)
        for name, value in (("num_running_reqs", 0), ("max_total_num_tokens", 9000))
    )
    pages, served = {"/metrics": gauges}, []

    def count(*_):
        served.append(1)
        pages["/metrics"] = gauges + f"sglang:prompt_tokens_total {100 * len(served)}\n"
        pages["/metrics"] += f"sglang:cached_tokens_total {40 * len(served)}\n"
        return usage(100, 40)

    replica = await servers.stand_in(answering(count), llama, "sglang", pages)
    gateway = await servers.gateway([replica], policy="round-robin")
    assert len({(await gateway.complete("a"))["replica"] for _ in range(8)}) == ranks
    await gateway.replicas[0].probe_soon()
    for name, tokens in (("queries", 800), ("hits", 320)):
        assert sum(await gateway.admin.metric(f"warmroute_prefix_cache_{name}_total")) == tokens


@pytest.mark.parametrize(
    ("route", "key"),
    [
        ("/model_info", "tokenizer_path"),
        ("/get_model_info", "tokenizer_path"),
        ("/model_info", "model_path"),
    ],
)
async def test_tokenizer_is_found_under_a_served_name(servers, llama, route, key):
    pages = {route: {"model_path": "/nowhere", key: llama}}
    gateway = await servers.gateway([await servers.stand_in(echo, "./smol", "sglang", pages)])
    explained = json.loads((await gateway.admin.post("/explain", {"prompt": TEXT})).data)
    expected = len(tiny.byte_level_tokenizer()(TEXT)["input_ids"])
    assert (explained["by_text"], explained["prompt_tokens"]) == (False, expected)


@pytest.mark.parametrize(
    ("version", "status"), [("1.0.1", 200), ("1.2.0rc1", 200), ("0.5.23", 503)]
)
async def test_tenants_messages_go_to_a_release_that_salts_them_and_doctor_knows(
    servers, llama, config, version, status
):
    pages = {"/server_info": {"version": version}}
    replica = await servers.stand_in(answering(lambda *_: usage(9)), llama, "sglang", pages)
    gateway = await servers.gateway([replica], **config.write(tenants=tenants(a={})))
    body = {"messages": [{"role": "user", "content": "a"}]}
    assert (await gateway.with_key("a-key").post("/v1/messages", body)).status == status
    [report] = json.loads((await gateway.admin.post("/doctor")).data)["replicas"]
    [salts] = [each for each in report["findings"] if each["check"] == "salts"]
    assert ("/v1/messages" in salts["detail"]) == (status == 503)


@pytest.mark.parametrize(("busy_s", "status"), [(0, 200), (3, 200), (60, 502)])
async def test_reset_waits_for_it_to_be_idle(servers, llama, busy_s, status):
    async def flush(request):
        return web.Response(status=200 if float(request.query.get("timeout", 0)) >= busy_s else 400)

    gateway = await servers.gateway([await servers.stand_in(flush, llama, "sglang")])
    assert (await gateway.admin.post("/reset_prefix_cache")).status == status


TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
TOOLS = [
    {"type": "function", "function": {"name": name, "description": tiny.words(300, name)}}
    for name in "ab"
]


@pytest.mark.parametrize("choice", ["none", {"type": "function", "function": {"name": "b"}}])
@pytest.mark.parametrize("is_mixed", [False, True])
async def test_tools_that_it_leaves_out_are_not_taken_for_evicted(servers, llama, choice, is_mixed):
    replicas = [await servers.stand_in(echo, llama, name) for name in ("sglang", "vllm")]
    gateway = await servers.gateway(replicas[: 1 + is_mixed], chat_template=TEMPLATE)
    for other in gateway.replicas[1:]:
        other.drain(True)
    await gateway.chat(tiny.words(300, 1), tools=TOOLS)
    await gateway.chat(tiny.words(300, 2), tools=TOOLS, tool_choice=choice)
    await eventually(lambda: gateway.admin.metric("warmroute_prompt_tokens_total"))
    assert await gateway.admin.metric("warmroute_prompt_tokens_total", outcome="evicted") == [0]


async def rates(gateway):
    [model] = json.loads((await gateway.admin.get("/stats")).data)["models"]
    hits = await gateway.admin.metric("warmroute_prefix_cache_hits_total")
    return model["rolling_hit_rate"], model["cumulative_hit_rate"], hits


@pytest.mark.parametrize("order", ["cr", "rc", "rrccr", "crcr"])
async def test_hit_rate_is_unknown_if_only_some_routes_give_cached_tokens(servers, llama, order):
    answer = answering(lambda path, _: usage(100, 50 if path == "/v1/responses" else None))
    gateway = await servers.gateway([await servers.stand_in(answer, llama, "sglang")])
    for route in order:
        await (
            gateway.chat(TEXT) if route == "c" else gateway.ask("/v1/responses", {"input": TEXT})
        )
    assert await rates(gateway) == (None, None, [])


async def test_count_of_zero_that_is_left_out_is_a_miss(servers, llama):
    hits = iter([None, 80, None, 40])
    answer = answering(lambda *_: usage(100, next(hits)))
    gateway = await servers.gateway([await servers.stand_in(answer, llama, "sglang")])
    for _ in range(4):
        await gateway.chat(TEXT)
    assert await rates(gateway) == (0.3, 0.3, [120])
    await has_metric(gateway, "prompt_tokens_total", 0, outcome="assumed_cached")


@pytest.mark.parametrize(
    ("owner", "hits", "rate"),
    [
        ("library", [0, 0, 0], None),
        ("somebody", [0, 0, 0], None),
        ("somebody", [0, 90, 0], 0.3),
        ("vllm", [0, 0, 0], 0),
    ],
)
async def test_zero_that_only_fills_a_responses_field_is_not_a_miss(
    servers, llama, owner, hits, rate
):
    details = ({"input_tokens_details": {"cached_tokens": each}} for each in hits)
    answer = answering(lambda *_: {"input_tokens": 100} | next(details))
    gateway = await servers.gateway([await servers.stand_in(answer, llama, owner)])
    for _ in hits:
        await gateway.ask("/v1/responses", {"input": TEXT})
    assert (await rates(gateway))[:2] == (rate, rate)


@pytest.mark.parametrize("salt", [None, "s"])
async def test_extra_key_keeps_a_prompt_apart_in_predictions_and_in_events(servers, llama, salt):
    replica = await servers.stand_in(answering(lambda *_: None), llama, "sglang")
    gateway = await servers.gateway([replica])
    keys = ["a", None, "b", "a", None]
    answers = [await gateway.chat(TEXT, extra_key=key, cache_salt=salt) for key in keys]
    assert [each["predicted"] > 0 for each in answers] == [False, False, False, True, True]
    # Its events name a block's salt and not its extra key, so each key must have a salt.
    salts = [each["body"]["cache_salt"] for each in answers]
    assert (len(set(salts)), salts[1], salts[0]) == (3, salt, salts[3])
    assert [each["body"]["extra_key"] for each in answers] == keys

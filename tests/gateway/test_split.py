"""Prefill apart from decode: on our engine, and by vLLM's and SGLang's protocols."""

import asyncio
import json

import pytest

from tests.support import tiny
from tests.support.disaggregated import PREFILL_HIT, TEXT, Bootstrapped, Nixl
from tests.support.peers import have_no_load, hold_no_blocks, prompt_of
from tests.support.servers import cached, error_of, eventually, has_metric, token_ids
from tests.support.stand_ins import Gate
from warmroute_core.events import Tier
from warmroute_core.scope import Scope
from warmroute_gateway.engines.dialect import Bootstrap
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.routing.endpoint import KvFacts, ReplicaState
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router
from warmroute_loadtest.simulation.cache import KeyChain

PATH, LONG = "/v1/completions", prompt_of(200)
USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture(autouse=True)
def short_is_long(monkeypatch):
    monkeypatch.setattr("warmroute_gateway.routing.split.LONG_TOKENS", 100)


def is_split(tokens, *, streams=4, queued_tokens=0, peer_token_s=1e-5):
    router = Router("", KeyChain(16), "auto")
    decode, prefill = (
        router.add_endpoint(name, ReplicaState(is_prefill=name == "p", kv=KvFacts("a")))
        for name in "dp"
    )
    router.speed.is_known, router.speed.fixed_s, router.holds = True, 0.01, False
    decode.sequences, decode.tier_speed.reported_s = streams, {Tier.PEER: peer_token_s}
    prefill.acquire(Prompt(Scope(""), [], queued_tokens), 1, 0, 0, streamed=True)
    prompt = Prompt(Scope(""), list(range(tokens // 16)), tokens)
    return router.route(RouteRequest(prompt, 0), 0).prefill is not None


def test_cost_decides_whether_to_split():
    assert is_split(4000)
    assert not is_split(120)
    assert not is_split(4000, streams=0)
    assert not is_split(4000, queued_tokens=20_000)
    assert not is_split(4000, peer_token_s=2e-4)


@pytest.fixture
async def ours(servers, llama):
    return await servers.replica(llama), await servers.replica(llama)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_split_request_has_the_same_text_and_its_true_hit(servers, ours, workers):
    decode, prefill = ours
    text = token_ids(await decode.complete(LONG, cache_salt="apart"))
    await prefill.complete(LONG[:40])
    gateway = await servers.gateway([decode], prefill={"p": prefill.url}, workers=workers)
    plan = json.loads((await gateway.admin.post("/explain", {"prompt": LONG})).data)
    assert (plan["replica"], plan["prefill_replica"]) == ("r0", "p")
    answer = await gateway.complete(LONG)
    assert (answer["replica"], answer["predicted"], cached(answer), token_ids(answer)) == (
        "r0",
        32,
        32,
        text,
    )
    assert await decode.metric("vllm:prompt_tokens_cached_by_source_total", source="peer") == [32]
    await has_metric(gateway, "split_requests_total", 1)
    assert (
        json.loads((await gateway.admin.get(f"/explain/{answer['id']}")).data)["prefill_replica"]
        == "p"
    )
    for prompt, hit in ((LONG + prompt_of(20), 192), (prompt_of(50, 1), 0)):
        assert cached(await gateway.complete(prompt)) == hit
    assert await prefill.metric("vllm:generation_tokens_total") == [4 + 1]
    await have_no_load(gateway)
    await hold_no_blocks(*ours)


@pytest.mark.parametrize("stream", [False, True])
async def test_every_api_is_split(servers, ours, stream):
    gateway = await servers.gateway(ours[:1], prefill={"p": ours[1].url})
    for seed, (path, field, limit) in enumerate(
        [
            ("chat/completions", "messages", "max_completion_tokens"),
            ("messages", "messages", "max_tokens"),
            ("responses", "input", "max_output_tokens"),
        ]
    ):
        body = {
            field: [{"role": "user", "content": tiny.words(120, seed)}],
            limit: 3,
            "stream": stream,
        }
        response = await gateway.post(f"/v1/{path}", body | {"model": "tiny"})
        assert response.status == 200, response.data
        await has_metric(gateway, "split_requests_total", seed + 1)
    assert await ours[1].metric("vllm:generation_tokens_total") == [3]


@pytest.mark.parametrize("lost", [0, 1])
async def test_either_role_serves_alone_when_the_other_has_gone(servers, ours, lost):
    gateway = await servers.gateway(ours[:1], prefill={"p": ours[1].url})
    text = token_ids(await ours[0].complete(LONG, cache_salt="apart"))
    await ours[lost].stop()
    answer = await gateway.complete(LONG)
    assert (token_ids(answer), answer["replica"]) == (text, "r0" if lost else "p")
    await have_no_load(gateway)


async def split_fleet(servers, halves, prefills=1, **settings):
    def stand_in(role):
        info = {"disaggregation_mode": role, "disaggregation_bootstrap_port": 8998}
        engine = "vllm" if isinstance(halves, Nixl) else "sglang"
        return servers.stand_in(getattr(halves, role), engine=engine, pages={"/server_info": info})

    prefill = {f"p{n}": (await stand_in("prefill")).url for n in range(prefills)}
    return await servers.gateway([await stand_in("decode")], prefill=prefill, **settings)


@pytest.mark.parametrize("policy", ["auto", "round-robin"])
async def test_vllm_gets_one_token_asked_of_prefill_and_then_the_original_body(
    servers, no_tokenizer, policy
):
    gateway = await split_fleet(servers, nixl := Nixl(), policy=policy)
    asked = {"prompt": LONG, "max_tokens": 9, "min_tokens": 5, "cache_salt": "s", **USAGE}
    events = await gateway.stream(PATH, asked)
    assert (events[0]["choices"][0]["text"], cached(events[-1])) == (TEXT, PREFILL_HIT)
    [first], [second] = nixl.prefills, nixl.decodes
    assert (first["stream"], first["max_tokens"], first["min_tokens"]) == (False, 1, 1)
    assert second.pop("kv_transfer_params")["do_remote_prefill"]
    assert second == asked | {"model": "tiny", "stream": True}
    assert (len(nixl.ids), nixl.pinned) == (1, {})
    assert cached(await gateway.complete(prompt_of(200, 1))) == PREFILL_HIT
    await have_no_load(gateway)


@pytest.mark.parametrize(
    "fields",
    [{"n": 2}, {"echo": True, "logprobs": 0}, {"prompt": [LONG, LONG]}, {"kv_transfer_params": {}}],
)
async def test_vllm_request_with_several_answers_or_its_own_transfer_is_whole(
    servers, no_tokenizer, fields
):
    gateway = await split_fleet(servers, nixl := Nixl())
    await gateway.ask(PATH, {"prompt": LONG} | fields)
    assert (len(nixl.prefills), len(nixl.decodes)) == (0, 1)


@pytest.mark.parametrize("fault", ["prefill", "connector", "transfer"])
async def test_vllm_request_is_served_whole_if_its_prefill_fails(servers, no_tokenizer, fault):
    gateway = await split_fleet(servers, nixl := Nixl())
    nixl.prefill_statuses, nixl.has_connector = [500] * (fault == "prefill"), fault != "connector"
    nixl.decode_statuses = [500] * (fault == "transfer")
    assert cached(await gateway.complete(LONG)) == 0
    assert (len(nixl.prefills), "kv_transfer_params" in nixl.decodes[-1]) == (1, False)
    await has_metric(gateway, "failed_attempts_total", fault != "connector")
    await have_no_load(gateway)


@pytest.mark.parametrize("kind", [Nixl, Bootstrapped])
async def test_client_that_leaves_frees_both_legs(servers, no_tokenizer, kind):
    gateway = await split_fleet(servers, halves := kind())
    halves.may_prefill.clear()
    asking = asyncio.create_task(gateway.complete(LONG))
    await eventually(lambda: halves.under_way == (1 if kind is Nixl else 2))
    assert all(each.in_flight for each in gateway.endpoints)
    asking.cancel()
    await eventually(lambda: not halves.under_way)
    await have_no_load(gateway)


async def test_sglang_gets_one_body_on_both_sides_however_short(servers, no_tokenizer):
    gateway = await split_fleet(servers, halves := Bootstrapped())
    assert (
        cached((await gateway.stream(PATH, {"prompt": [1, 2], "max_tokens": 9, **USAGE}))[-1])
        == PREFILL_HIT
    )
    await eventually(lambda: hasattr(halves, "drained"))
    await gateway.complete(LONG, n=2)
    first, second = halves.decodes
    assert halves.prefills == halves.decodes
    assert (first["bootstrap_host"], first["bootstrap_port"], first["max_tokens"]) == (
        "127.0.0.1",
        8998,
        9,
    )
    assert first["bootstrap_room"] != second["bootstrap_room"]
    await have_no_load(gateway)


def test_sglang_room_fits_the_rank_of_its_prefill():
    rooms = [
        DIALECTS["sglang"].bootstrap_fields(Bootstrap("h", 1, 2, 3))["bootstrap_room"]
        for _ in range(99)
    ]
    assert all(room % 3 == 2 and room < 2**63 for room in rooms)


@pytest.mark.parametrize(
    ("prefills", "side", "status", "outcome"),
    [
        (2, "prefill", 500, 200),
        (1, "prefill", 500, 502),
        (2, "prefill", 400, 400),
        (1, "decode", 400, 400),
    ],
)
async def test_sglang_half_that_fails_ends_the_other(
    servers, no_tokenizer, prefills, side, status, outcome
):
    gateway = await split_fleet(servers, halves := Bootstrapped(), prefills)
    getattr(halves, f"{side}_statuses").append(status)
    response = await gateway.post(PATH, {"model": "tiny", "prompt": LONG})
    assert response.status == outcome
    assert outcome != 502 or "its prefill on p0 failed: status 500" in error_of(response)[1]
    assert all("bootstrap_room" in each for each in halves.decodes)
    await eventually(lambda: not halves.under_way)
    await have_no_load(gateway)


async def test_prompt_whose_prefill_fails_is_load_on_its_decode_replica(servers, no_tokenizer):
    gate, nixl = Gate(), Nixl()
    nixl.decode, nixl.prefill_statuses = gate.answer, [500]
    gateway = await split_fleet(servers, nixl)
    asking = asyncio.create_task(gateway.post(PATH, {"model": "tiny", "prompt": LONG}))
    await eventually(lambda: gate.waiting)
    assert [(each.start, each.end) for each in gateway.endpoints[0].prefills.queue] == [(0, 200)]
    gate.open()
    await asking
    await have_no_load(gateway)

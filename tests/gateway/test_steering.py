"""A tenant cannot steer an engine, nor learn of other tenants or of the fleet's addresses."""

import json

import pytest
from aiohttp import web

from tests.support.config_file import tenants
from tests.support.servers import error_of
from tests.support.stand_ins import BODY, PATH, echo

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


@pytest.fixture
def start(servers, config):
    async def with_tenants(answer=echo, **options):
        replica = await servers.stand_in(answer, **options)
        settings = config.write(tenants=tenants(a={}, b={"models": ["theirs"]}))
        return replica, (await servers.gateway([replica], **settings)).with_key("a-key")

    return with_tenants


async def test_steering_field_is_refused_by_name_and_a_documented_one_is_not(start):
    _, tenant = await start()
    for name, value in {
        "bootstrap_host": "198.51.100.7",
        "bootstrap_room": 0,
        "routed_dp_rank": 0,
        "id_slot": 0,
        "input_ids": [1],
        "extra_key": "x",
        "custom_logit_processor": "x",
        "ec_transfer_params": {"a": 1},
        "vllm_xargs.kv_transfer_params": "x",
        "vllm_xargs.prefix_lm_len": 8,
    }.items():
        outer, _, inner = name.partition(".")
        status, message = error_of(
            await tenant.post(PATH, BODY | {outer: {inner: value} if inner else value})
        )
        assert (status, f"`{name}`" in message) == (403, True)
    harmless = {"priority": -1, "session_id": "s", "request_id": "r", "vllm_xargs": {"mine": 1}}
    harmless |= {"bootstrap_host": None, "lora": [], "tools": [{"parameters": {"rid": 1}}]}
    assert harmless.items() <= json.loads((await tenant.complete("a", **harmless))["body"]).items()


async def test_steering_headers_are_dropped_for_tenants_alone(servers, start):
    steering = ["X-Override-Rid", "x-sgl-supernode-peer", "X-Vllm-Priority", "X-data-parallel-rank"]
    steering += ["x-prefiller-host-port", "x-gateway-destination-endpoint", "x-llm-d-anything"]
    others = ["traceparent", "x-session-id", "anthropic-beta", "x-mine"]
    replica, tenant = await start()
    for client, expected in (
        (tenant, others),
        (await servers.gateway([replica]), steering + others),
    ):
        headers = dict.fromkeys(steering + others, "1") | {"x-api-key": "a-key"}
        seen = json.loads((await client.post(PATH, BODY, headers=headers)).data)["headers"]
        assert [name for name, value in seen if value == "1"] == list(map(str.lower, expected))


LISTING = [
    {"id": "tiny", "root": "/mnt/customers/base", "owned_by": "sglang"},
    {"id": "mine", "root": "/mnt/acme/mine", "parent": "tiny"},
]


@pytest.mark.parametrize(
    ("status", "streams", "words"),
    [
        (400, False, "Got LoRA adapter that has never been loaded: mine. All loaded: theirs."),
        (200, True, "Got LoRA adapter that has never been loaded: mine. All loaded: theirs."),
        (400, False, "LoRA adapter mine was requested, but LoRA is not enabled. theirs"),
    ],
)
async def test_engines_list_of_adapters_does_not_reach_a_tenant(start, status, streams, words):
    async def refuse(_):
        error = json.dumps({"error": {"message": words, "code": 400}})
        kind, text = (
            ("text/event-stream", f"data: {error}\n\n") if streams else ("text/json", error)
        )
        return web.Response(status=status, text=text, content_type=kind)

    _, tenant = await start(refuse, pages={"/v1/models": {"data": LISTING}})
    response = await tenant.post(PATH, BODY | {"model": "mine", "stream": streams})
    assert (response.status, b"theirs" in response.data) == (503, False)


async def test_tenant_sees_no_folder_and_no_address(start):
    async def redirect(request):
        headers = {"Location": f"http://{request.host}/x", "x-gateway-served": "a", "x-kept": "a"}
        return web.Response(status=307, text=f"See http://{request.host}/x", headers=headers)

    replica, tenant = await start(redirect, pages={"/v1/models": {"data": LISTING}})
    for path in ("/v1/models", "/v1/models/mine"):
        assert b"/mnt" not in (await tenant.get(path)).data
    response = await tenant.post(PATH, BODY, allow_redirects=False)
    assert (response.status, response.data) == (307, b"See http://r0/x")
    assert [name for name in response.headers if name[:3] in ("loc", "x-g", "x-k")] == ["x-kept"]
    assert str(replica.port) not in response.headers.get("Location", "")


@pytest.mark.parametrize(
    ("host", "is_trusted"),
    [
        *((each, True) for each in ("localhost:8001", "127.0.0.2", "[::1]:8001", "LOCALHOST.")),
        *((each, False) for each in ("rebound.example:8001", "127.0.0.1.example", "192.0.2.1")),
        *((each, False) for each in ("localhost@rebound.example", "")),
    ],
)
async def test_loopback_needs_the_token_under_a_foreign_host(servers, llama, host, is_trusted):
    replica = await servers.replica(llama, secret="token")
    gateway = await servers.gateway([replica], admin_token="token", secret="token")
    for client, path in ((gateway.admin, "/stats"), (replica, "/v1/kv_events")):
        for token in ({}, {"Authorization": "Bearer token"}):
            async with servers.http.get(
                client.url + path, headers={"Host": host} | token
            ) as answer:
                assert answer.status == (200 if is_trusted or token else 401)


async def test_false_is_refused_as_the_rank_that_an_engine_reads_it_as(start):
    _, tenant = await start()
    for name in ("routed_dp_rank", "data_parallel_rank", "id_slot"):
        status, message = error_of(await tenant.post(PATH, BODY | {name: False}))
        assert (status, f"`{name}`" in message) == (403, True)

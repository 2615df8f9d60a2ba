import asyncio
import json
import logging
import re

import openai
import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.config_file import hashed, tenants
from tests.support.servers import cached, error_of, eventually, has_metric
from tests.support.stand_ins import (
    BODY,
    CHUNKED_HEAD,
    EVENTS,
    PATH,
    Gate,
    chunk,
    echo,
    failing,
    gateway_for,
    raw_answer,
)
from warmroute_core.errors import ApiError
from warmroute_gateway.pipeline.admit import Tenant
from warmroute_gateway.pipeline.pipeline import Pipeline
from warmroute_gateway.pipeline.salts import Salter
from warmroute_gateway.settings.file import LiveSettings
from warmroute_gateway.settings.schema import Settings, TenantSettings
from warmroute_gateway.state.local import State
from warmroute_gateway.state.quota import LeakyBucket, Quota

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")

PROMPT = tiny.tokens(100, seed=0)
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "a"}]}


async def salt_sent(client, **fields):
    return json.loads((await client.complete("a", **fields))["body"])["cache_salt"]


async def test_no_salt_gets_a_tenant_a_token_of_anothers(servers, llama, config):
    settings = config.write(tenants=tenants(a={}, b={}))
    stolen = await salt_sent((await gateway_for(servers, echo, **settings)).with_key("a-key"))
    gateway = await servers.gateway([replica := await servers.replica(llama)], **settings)
    a, b = gateway.with_key("a-key"), gateway.with_key("b-key")
    for salt in (None, "a", "", stolen):
        assert [cached(await a.complete(PROMPT, cache_salt=salt)) for _ in range(2)] == [0, 96]

    for fields in (
        '"max_tokens": 1',
        '"cache_salt": null',
        '"cache_salt": "a"',
        '"cache_salt": ""',
        '"cache_salt": "S"',
        '"cache_salt": "x", "cache_salt": "S"',
        '"cache_salt": "S", "cache_salt": null',
        '"cache\\u005fsalt": "S"',
        '"cache_salt": "x", "\\u0063ache_salt": "S"',
    ):
        await replica.post("/reset_prefix_cache")
        for salt in (None, "a", "", stolen):
            await a.complete(PROMPT, cache_salt=salt)
        assert cached(await replica.complete(PROMPT, cache_salt=stolen)) == 96
        body = f'{{"prompt": {PROMPT}, {fields.replace("S", stolen)}}}'
        assert cached(json.loads((await b.post(PATH, data=body)).data)) == 0, fields
    assert error_of(await b.post(PATH, BODY | {"cache_salt": [stolen]}))[0] == 400


async def test_salt_outlives_a_key_and_a_gateway_and_depends_on_the_secret(servers, config):
    first = await gateway_for(servers, echo, **config.write(tenants=tenants(a={})))
    salt = await salt_sent(first.with_key("a-key"))
    settings = config.write(tenants={"a": {"keys": [hashed("new"), hashed("newer")]}})
    second = await gateway_for(servers, echo, **settings)
    assert {await salt_sent(second.with_key(key)) for key in ("new", "newer")} == {salt}
    assert (await second.with_key("a-key").post(PATH, BODY)).status == 401
    other = await gateway_for(servers, echo, **settings | {"secret": "another"})
    assert await salt_sent(other.with_key("new")) != salt


def test_each_part_of_a_salt_changes_it_and_it_has_nothing_that_vllm_refuses():
    salts = {
        Salter(secret, tenant, client_salt).salt(version)
        for secret in "ab"
        for tenant in ("a", "ab")
        for client_salt in (None, "", "b")
        for version in (None, "", "b")
    }
    assert len(salts) == 2 * 2 * 3 * 3
    assert all(re.fullmatch(r"[\w-]{32}", salt) for salt in salts)


async def test_reload_keeps_a_tenants_counts_and_gives_it_its_new_weight():
    file, keys = LiveSettings(), (hashed("key").removeprefix("sha256:"),)
    known = Pipeline(State(None, file), []).tenants
    file.replace(Settings(tenants={"a": TenantSettings(keys, tokens_per_minute=600)}))
    await known.authenticate(["key"]).spend(600, 0)
    file.replace(Settings(tenants={"a": TenantSettings(keys, tokens_per_minute=600, weight=3)}))
    assert known.authenticate(["key"]).flow.weight == 3
    with pytest.raises(ApiError, match="600 tokens a minute"):
        await known.authenticate(["key"]).spend(1, 0)


async def test_empty_list_of_tenants_lets_nobody_in(servers, config):
    gateway = await gateway_for(servers, echo, **config.write(tenants={}))
    for client in (gateway, gateway.with_key("a-key")):
        assert (await client.post(PATH, BODY)).status == 401


async def test_request_that_names_no_model_is_judged_by_the_only_one(servers, config):
    settings = config.write(tenants=tenants(a={"models": "tiny"}, b={"models": "other"}))
    gateway = await gateway_for(servers, echo, **settings)
    asked = [await gateway.with_key(f"{name}-key").post(PATH, {"prompt": "a"}) for name in "ab"]
    assert [response.status for response in asked] == [200, 403]


async def test_keys_and_allowed_models_through_the_sdk(servers, config):
    models = {"data": [{"id": "tiny"}, {"id": "private", "parent": "tiny"}]}
    replica = await servers.stand_in(echo, pages={"/v1/models": models})
    gateway = await servers.gateway(
        [replica], **config.write(tenants=tenants(a={"models": "tiny"}))
    )
    async with openai.AsyncOpenAI(base_url=gateway.url + "/v1", api_key="a-key") as sdk:
        assert [model.id async for model in sdk.models.list()] == ["tiny"]
        await sdk.chat.completions.create(**CHAT)
        for model in ("private", "missing"):
            with pytest.raises(openai.PermissionDeniedError, match="It may use: tiny"):
                await sdk.chat.completions.create(**CHAT | {"model": model})
        with pytest.raises(openai.PermissionDeniedError, match="lora_path"):
            await sdk.chat.completions.create(**CHAT, extra_body={"lora_path": "private"})
        with pytest.raises(openai.AuthenticationError):
            await sdk.with_options(api_key=hashed("a-key")).chat.completions.create(**CHAT)
    assert (await gateway.post("/v1/messages", BODY, headers={"x-api-key": "a-key"})).status == 200
    assert [(await gateway.get(path)).status for path in ("/v1/models", "/ready")] == [401, 200]


async def test_concurrent_requests_are_limited_for_each_tenant_alone(servers, config):
    gate, settings = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 2}, b={}))
    gateway = await gateway_for(servers, gate.answer, **settings)
    a, b = gateway.with_key("a-key"), gateway.with_key("b-key")
    asking = asyncio.gather(*(client.complete("x") for client in (a, a, b, b, b)))
    await eventually(lambda: gate.waiting == 5)
    refused = await a.post(PATH, BODY)
    assert "limit of 2 concurrent requests" in error_of(refused)[1]
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    gate.open()
    await asking
    await asyncio.gather(a.complete("x"), a.complete("x"))


async def test_tokens_a_minute_come_back_evenly():
    tenant = Tenant(Quota("a", TenantSettings((), tokens_per_minute=600)))
    await tenant.spend(500, 0)
    with pytest.raises(ApiError, match="600 tokens a minute") as raised:
        await tenant.spend(300, 0)
    assert raised.value.headers == {"Retry-After": "20"}
    await tenant.spend(300, 20)
    await tenant.spend(6000, 80)
    with pytest.raises(ApiError):
        await tenant.spend(1, 600)


async def test_idle_tenant_saves_up_no_more_than_a_minutes_worth_and_at_its_limit_gets_nothing():
    tenant = Tenant(Quota("a", TenantSettings((), tokens_per_minute=600)))
    tenant.quota.tokens.adjust(600, 3600)  # a long answer has ended
    with pytest.raises(ApiError):
        await tenant.spend(0, 3600)


@pytest.fixture
def charge_for(servers, llama, config, monkeypatch):
    """Gives a request's status, and what it added to its tenant's bucket before any leaked."""
    amounts = []
    monkeypatch.setattr(
        LeakyBucket, "adjust", lambda bucket, tokens, now_s: amounts.append((bucket, tokens))
    )

    async def charge_for(answer, prompt=PROMPT, **limits):
        amounts.clear()
        settings = config.write(tenants=tenants(a={}), limits=limits)
        gateway = await gateway_for(servers, answer, tokenizer=llama, **settings)
        response = await gateway.with_key("a-key").post(PATH, {"prompt": prompt})
        await has_metric(gateway, "requests_total", 1)
        own = gateway.state.quotas["a"].tokens
        return response.status, sum(tokens for bucket, tokens in amounts if bucket is own)

    return charge_for


async def test_tenant_is_charged_its_usage_or_else_its_prompts_and_a_token_an_event(charge_for):
    usage = b'{"usage": {"prompt_tokens": 90, "completion_tokens": 7}}'
    assert await charge_for(failing(200, body=usage)) == (200, 97)
    assert await charge_for(echo, [PROMPT, PROMPT[:30]]) == (200, 130)
    assert await charge_for(raw_answer(CHUNKED_HEAD, chunk(EVENTS), chunk(b""))) == (200, 120)


async def test_prompt_is_charged_if_it_timed_out_but_not_if_it_failed(charge_for):
    assert await charge_for(Gate().answer, unstreamed_answer_s=0.01) == (504, 100)
    assert await charge_for(failing(500)) == (500, 0)
    assert await charge_for(raw_answer()) == (502, 0)


async def test_prompt_that_no_replica_could_take_is_not_charged(charge_for, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.routing.router.Router.route", lambda *_: None)
    assert await charge_for(echo) == (503, 0)


async def test_answers_count_against_the_limit_and_refused_prompts_do_not(servers, llama, config):
    settings = config.write(tenants=tenants(a={"tokens_per_minute": 110}))
    a = (await servers.gateway([await servers.replica(llama)], **settings)).with_key("a-key")
    for _ in range(3):
        assert (await a.post(PATH, {"prompt": PROMPT, "top_p": 9})).status == 400
    await a.complete([5], max_tokens=300)
    assert error_of(await a.post(PATH, BODY))[0] == 429


@pytest.mark.parametrize("options", [None, {"continuous_usage_stats": True}])
async def test_every_prompt_of_a_list_is_charged(servers, llama, config, options):
    settings = config.write(tenants=tenants(a={"tokens_per_minute": 100}))
    gateway = await servers.gateway([await servers.replica(llama)], **settings)
    body = {"prompt": [[5], PROMPT, PROMPT], "max_tokens": 1, "stream_options": options}
    assert not any(each.get("usage") for each in await gateway.with_key("a-key").stream(PATH, body))
    assert sum(await gateway.admin.metric("warmroute_prompt_tokens_total", tenant="a")) == 201
    assert (await gateway.with_key("a-key").post(PATH, BODY)).status == 429


async def test_quiet_tenant_is_served_ahead_of_a_flood(servers, config):
    gate, order = Gate(), []

    async def answer(request):
        order.append((await request.json())["user"])
        return await gate.answer(request)

    page = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1'
    replica = await servers.stand_in(answer, pages={"/metrics": page})
    gateway = await servers.gateway([replica], **config.write(tenants=tenants(a={}, b={})))

    def ask(name, seed):
        client = gateway.with_key(f"{name}-key")
        return asyncio.create_task(client.complete(tiny.tokens(900, seed), user=name))

    asking = [ask("a", seed) for seed in range(10)]
    await has_metric(gateway, "held_requests", 9)
    asking.append(ask("b", 10))
    await has_metric(gateway, "held_requests", 10)
    gate.open()
    await asyncio.gather(*asking)
    assert order.index("b") == 1


async def test_replicas_list_of_adapters_does_not_reach_a_tenant(servers, config):
    answer = failing(404, body=b"The model 'mine' does not exist. Served here: private.")
    models = {"data": [{"id": "tiny"}, {"id": "mine", "parent": "tiny"}]}
    replica = await servers.stand_in(answer, pages={"/v1/models": models})
    gateway = await servers.gateway(
        [replica], **config.write(tenants=tenants(a={"models": "mine"}))
    )
    response = await gateway.with_key("a-key").post(PATH, BODY | {"model": "mine"})
    assert error_of(response) == (503, "No healthy replica serves 'mine'.")


@pytest.mark.parametrize(
    ("engine", "version", "path", "keeps_salts"),
    [
        ("llamacpp", None, PATH, False),
        ("vllm", "0.8.5", PATH, False),
        ("vllm", "0.11.0", PATH, True),
        ("vllm", "0.11.0", "/v1/messages", False),
        ("vllm", "0.35.0", "/v1/messages", True),
        ("sglang", "0.4.6.post1", PATH, False),
    ],
)
async def test_engine_that_ignores_salts_gets_no_tenant_unless_allowed(
    servers, config, engine, version, path, keeps_salts
):
    pages = dict.fromkeys(["/version", "/server_info"], {"version": version})  # noqa: RUF024
    replica = await servers.stand_in(echo, engine=engine, pages=pages)
    gateway = await servers.gateway([replica], **config.write(tenants=tenants(a={})))
    response = await gateway.with_key("a-key").post(path, BODY)
    assert response.status == (200 if keeps_salts else 503)
    assert keeps_salts or "allow_unsalted_engines" in error_of(response)[1]
    config.write(tenants=tenants(a={}), allow_unsalted_engines=True)
    await eventually(lambda: gateway.file.settings.allow_unsalted_engines)
    assert (await gateway.with_key("a-key").post(path, BODY)).status == 200


async def test_stored_response_is_only_its_own_tenants(servers, config):
    answer = failing(200, body=b'{"id": "resp_1"}')
    gateway = await gateway_for(servers, answer, **config.write(tenants=tenants(a={}, b={})))
    await gateway.with_key("a-key").post("/v1/responses", {"input": "x"})
    body = {"input": "y", "previous_response_id": "resp_1"}
    asked = [await gateway.with_key(f"{name}-key").post("/v1/responses", body) for name in "ab"]
    assert [response.status for response in asked] == [200, 404]
    unknown = body | {"previous_response_id": "resp_made_through_another_gateway"}
    assert (await gateway.with_key("a-key").post("/v1/responses", unknown)).status == 404


async def test_no_key_salt_or_prompt_is_in_a_log_a_metric_or_an_error(servers, config, caplog):
    caplog.set_level(logging.DEBUG)
    salts = []

    async def repeat_the_salt(request):
        body = await request.json()
        salts.append(body["cache_salt"])
        return web.Response(status=body["status"], text=f"refused, with salt {salts[-1]}")

    settings = config.write(tenants=tenants(a={})) | {"upstream_key": "SECRET-upstream"}
    gateway = await gateway_for(servers, repeat_the_salt, enable_log_requests=True, **settings)
    a, body = gateway.with_key("a-key"), {"prompt": "SECRET text", "cache_salt": "SECRET-salt"}
    responses = [
        await a.post(PATH, body | {"status": 400}),
        await a.post(PATH, body | {"status": 500}),
        await a.post(PATH, data=json.dumps(body)[:-3]),
        await gateway.with_key("SECRET-wrong").post(PATH, body),
        await gateway.with_key("SECRET" * 6000).post(PATH, body),
        await gateway.admin.get("/metrics"),
    ]
    assert [response.status for response in responses] == [400, 500, 400, 401, 431, 200]
    shown = caplog.text + "".join(f"{each.data} {each.headers}" for each in responses)
    assert "status=500" in shown
    for hidden in ("SECRET", "a-key", hashed("a-key")[7:], settings["secret"], *salts):
        assert hidden not in shown

"""A name is not a model: replicas may list different names, share one, or serve several models."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import error_of, eventually
from tests.support.stand_ins import CHUNKED_HEAD, PATH, Gate, chunk, failing, raw_answer

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


def cards(*names, root="weights", engine="vllm", **more):
    return [{"id": name, "root": root, "owned_by": engine} | more for name in names]


async def listing(servers, data, answer=None, **options):
    """A server that answers 404, as engines do, for a name that it does not list."""
    pages = {"/v1/models": {"data": data}}

    async def serve(request):
        name = (await request.json()).get("model")
        listed = [each["id"] for each in pages["/v1/models"]["data"]]
        if name not in listed and f"{name}:latest" not in listed:
            return web.json_response({"error": {"message": f"No model {name}"}}, status=404)
        return await answer(request) if answer else web.json_response({"id": "resp_1"})

    server = await servers.stand_in(serve, pages=pages, **options)
    server.pages = pages
    return server


async def spread(gateway, name, count=30):
    answers = [await gateway.chat(tiny.words(40, f"{name} {n}"), model=name) for n in range(count)]
    return Counter(each["replica"] for each in answers)


@pytest.mark.parametrize("policy", ["auto", "round-robin", "least-loaded"])
@pytest.mark.parametrize(
    "second",
    [cards("m", "short"), cards("short", "m"), cards("short", "m", root="other weights")],
    ids=["alias last", "alias first", "other weights"],
)
async def test_request_goes_to_every_replica_with_its_name_and_no_other(servers, second, policy):
    replicas = [await listing(servers, cards("m")), await listing(servers, second)]
    gateway = await servers.gateway(replicas, policy=policy)
    counts = await spread(gateway, "m")
    assert min(counts["r0"], counts["r1"]) >= 8
    assert await spread(gateway, "short") == {"r1": 30}
    assert sum(await gateway.admin.metric("warmroute_failed_attempts_total")) == 0


@pytest.fixture
def shared(servers):
    """Two models that both answer to `default`."""

    async def start(*answers, **settings):
        replicas = [
            await listing(servers, cards(name, "default", root=name), answer)
            for name, answer in zip(("qwen", "llama"), answers or (None, None), strict=True)
        ]
        return replicas, await servers.gateway(replicas, **settings)

    return start


async def test_chat_under_a_shared_name_stays_with_one_model_and_hits(shared):
    _, gateway = await shared()
    system = {"role": "system", "content": tiny.words(100, "system")}
    homes = set()
    for seed in range(12):
        chat = [system, {"role": "user", "content": tiny.words(100, seed)}]
        first = await gateway.chat(chat, model="default")
        chat += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "And?"}]
        second = await gateway.chat(chat, model="default")
        assert second["replica"] == first["replica"]
        assert second["predicted"] > first["predicted"]
        homes.add(first["replica"])
    assert homes == {"r0", "r1"}


async def test_burst_of_one_prompt_under_a_shared_name_uses_both_models(shared):
    gates = Gate(), Gate()
    _, gateway = await shared(*(each.answer for each in gates))
    answers = asyncio.gather(*(gateway.chat("a", model="default") for _ in range(30)))
    await eventually(lambda: sum(each.waiting for each in gates) == 30)
    assert min(each.waiting for each in gates) >= 9
    for gate in gates:
        gate.open()
    await answers


@pytest.mark.parametrize("fault", ["stopped", "500", "closes"])
async def test_shared_name_fails_over_to_the_other_model(shared, fault):
    broken = {"500": failing(500), "closes": raw_answer()}.get(fault)
    replicas, gateway = await shared(broken, None)
    if fault == "stopped":
        await replicas[0].stop()
    assert await spread(gateway, "default", 12) == {"r1": 12}
    assert await gateway.admin.metric("warmroute_replica_requests_in_flight") == [0, 0]


async def test_name_that_a_replica_has_just_dropped_is_served_elsewhere(servers, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.fleet.prober.PROBE_INTERVAL_S", 3600)
    replicas = [await listing(servers, cards("m", "short")) for _ in range(2)]
    gateway = await servers.gateway(replicas, policy="round-robin")
    replicas[0].pages["/v1/models"] = {"data": cards("m")}
    assert await spread(gateway, "short", 6) == {"r1": 6}


@pytest.mark.parametrize(
    ("data", "engine"),
    [
        (cards("a:latest", "b:7b", root=None, engine="library"), "ollama"),
        (cards("a:latest", "b:7b", root=None, engine="somebody"), "unknown"),
        (cards("a:latest", root="/a") + cards("b:7b", root="/b"), "vllm"),
    ],
)
async def test_server_with_two_models_and_no_health_route_has_a_cache_for_each(
    servers, data, engine
):
    server = await listing(servers, data)
    del server.pages["/health"]
    gateway, text = await servers.gateway([server]), tiny.words(200, 0)
    names = ["a:latest", "b:7b", "a:latest", "b:7b"]
    hits = [(await gateway.chat(text, model=name))["predicted"] for name in names]
    assert hits[:2] == [0, 0]
    assert hits[2] == hits[3] > 100
    stats = json.loads((await gateway.admin.get("/stats")).data)
    seen = [(each["model"], each["engine"], each["state"]) for each in stats["replicas"]]
    assert seen == [(name, engine, "serving") for name in names[:2]]
    assert "Choose one of" in error_of(await gateway.post(PATH, {"prompt": "a"}))[1]


@pytest.mark.parametrize(
    ("page", "status"), [({"version": "0.24.0"}, 503), ("<html>", 200), ({}, 200), (None, 200)]
)
async def test_ollama_gets_no_tenants_whoever_owns_its_models(servers, config, page, status):
    server = await listing(servers, cards("a:latest", root=None, engine="somebody"))
    if page is not None:
        server.pages["/api/version"] = page
    gateway = await servers.gateway([server], **config.write(tenants=tenants(a={})))
    body = {"model": "a:latest", "prompt": "a"}
    assert (await gateway.with_key("a-key").post(PATH, body)).status == status


async def test_model_that_is_pulled_or_deleted_leaves_the_others_caches_alone(servers):
    def ollama(*names):
        return cards(*names, root=None, engine="library")

    server = await listing(servers, ollama("a:latest", "b:latest"))
    gateway, text = await servers.gateway([server]), tiny.words(200, 0)
    await gateway.chat(text, model="a")
    server.pages["/v1/models"] = {"data": ollama("c:latest", "a:latest")}
    assert (await gateway.chat(text, model="c"))["predicted"] == 0
    assert (await gateway.chat(text, model="a:latest"))["predicted"] > 100
    assert (await gateway.post(PATH, {"model": "b", "prompt": "a"})).status == 404


@pytest.mark.parametrize("tenant", [False, True])
@pytest.mark.parametrize("absences", [1, 3])
async def test_stored_response_is_followed_after_its_replica_has_left_and_returned(
    servers, config, tenant, absences
):
    urls = [(await listing(servers, cards("tiny"))).url for _ in range(2)]
    keys = {"tenants": tenants(a={})} if tenant else {}
    gateway = await servers.gateway([], **config.write(replicas=urls, **keys))
    client = gateway.with_key("a-key")
    holder = (await client.ask("/v1/responses", {"input": "a"}))["replica"]
    url, follow_up = (
        gateway.fleet.replicas[holder].url,
        {"input": "b", "previous_response_id": "resp_1"},
    )
    for _ in range(absences):
        config.write(replicas=[each for each in urls if each != url], **keys)
        await eventually(lambda: holder not in gateway.fleet.replicas)
        assert (await client.post("/v1/responses", follow_up)).status == 503
        config.write(replicas=urls, **keys)
        await eventually(lambda: holder in gateway.fleet.replicas)
        assert {(await client.ask("/v1/responses", follow_up))["replica"] for _ in "ab"} == {holder}


def token_event(token):
    choice = {"text": f" {token}", "token_ids": [token]}
    return b"data: %b\n\n" % json.dumps({"id": "a", "created": 1, "choices": [choice]}).encode()


def ours(root, digest=None, adapter=None):
    data = cards("tiny", root=root, engine="warmroute", weights_digest=digest)
    return [*data, {"id": "red", "parent": "tiny", "root": "/red", "weights_digest": adapter}]


@pytest.mark.parametrize(
    ("name", "first", "second", "resumes"),
    [
        ("tiny", ours("/v1"), ours("/v2"), False),
        ("tiny", ours("/model", "old"), ours("/model", "new"), False),
        ("red", ours("/model", "same", "old"), ours("/model", "same", "new"), False),
        ("red", ours("/v1"), ours("/v2"), False),
        ("tiny", ours("/here", "same"), ours("/there", "same"), True),
        ("tiny", ours("/model"), ours("/model"), True),
    ],
)
async def test_stream_resumes_only_on_the_same_weights(servers, name, first, second, resumes):
    resumed = []

    async def begin(request):
        """As a replica that dies after one token, and stays dead."""
        is_first = "warmroute_resume" not in await request.json()
        return await raw_answer(*[CHUNKED_HEAD, chunk(token_event(1))] * is_first)(request)

    async def go_on(request):
        resumed.append((await request.json())["warmroute_resume"])
        rest = token_event(2) + b"data: [DONE]\n\n"
        return await raw_answer(CHUNKED_HEAD, chunk(rest), chunk(b""))(request)

    replicas = [await listing(servers, first, begin), await listing(servers, second, go_on)]
    gateway = await servers.gateway(replicas, policy="round-robin", awaits_events=False)
    opening, ending = await gateway.stream(PATH, {"model": name, "prompt": "a"})
    assert opening["choices"][0]["text"] == " 1"
    if resumes:
        assert ending["choices"][0]["text"] == " 2"
        assert [each.get("weights_digest") for each in resumed] == [first[0]["weights_digest"]]
    else:
        assert (resumed, ending["error"]["code"]) == ([], 502)

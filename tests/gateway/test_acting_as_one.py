"""What holds alike for gateways with a store, for a gateway's workers, and for both at once."""

import asyncio
import itertools
import json
import time

import aiohttp
import pytest

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import Client, cached, error_of, eventually, token_ids
from tests.support.stand_ins import BODY, PATH, Gate, echo, failing

pytestmark = [pytest.mark.usefixtures("hurried"), pytest.mark.slow]

PROMPT = tiny.tokens(100, seed=0)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Deployment:
    """Each request has a new connection, to the next gateway and so to any worker."""

    def __init__(self, gateways, http):
        self.gateways, self._http, self._turns = gateways, http, itertools.cycle(gateways)

    def client(self, tenant=None):
        client = Client(self._http, (gateway := next(self._turns)).url, gateway.model)
        return client.with_key(f"{tenant}-key") if tenant else client

    async def statuses(self, count, tenant=None, path=PATH, body=BODY):
        asking = [self.client(tenant).post(path, body) for _ in range(count)]
        return sorted(response.status for response in await asyncio.gather(*asking))

    async def has_metric(self, name, expected, **labels):
        async def check():
            pages = [await g.admin.metric(f"warmroute_{name}", **labels) for g in self.gateways]
            return sum(map(sum, pages)) == expected

        await eventually(check)


@pytest.fixture(params=["store", "workers", "both"])
def deploy(request, servers):
    count, options = 1, {} if request.param == "store" else {"workers": 2}
    if request.param != "workers":
        count, options["state"] = 2, request.getfixturevalue("valkey").url

    async def start(replicas, **settings):
        gateways = [await servers.gateway(replicas, **options | settings) for _ in range(count)]
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        return Deployment(gateways, await servers.enter_async_context(http))

    return start


async def test_one_router_knows_every_request_with_no_events(servers, deploy, llama):
    deployment = await deploy([await servers.stand_in(echo, root=str(llama)) for _ in range(3)])
    for seed in range(6):
        prompt = tiny.words(100, seed)
        first, *later = [await deployment.client().complete(prompt) for _ in range(4)]
        assert first["predicted"] == 0
        assert {each["replica"] for each in later} == {first["replica"]}
        assert min(each["predicted"] for each in later) >= 96


async def test_every_token_is_counted_once_and_has_its_cause(servers, deploy, llama):
    deployment = await deploy([await servers.replica(llama) for _ in range(2)])
    answers = [await deployment.client().complete(PROMPT) for _ in range(6)]
    assert [(each["predicted"], cached(each)) for each in answers] == [(0, 0)] + [(96, 96)] * 5
    await deployment.has_metric("requests_total", 6, status="200")
    await deployment.has_metric("prompt_tokens_total", 5 * 96, outcome="cached")
    await deployment.has_metric("prompt_tokens_total", 100 + 5 * 4, outcome="new")
    await deployment.has_metric("replica_requests_in_flight", 0)
    for gateway in deployment.gateways:
        explained = await gateway.admin.post("/explain", {"prompt": PROMPT})
        assert json.loads(explained.data)["replica"] == answers[0]["replica"]


async def test_limit_on_concurrency_is_exact(servers, deploy, config, no_tokenizer):
    gate, settings = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 5}))
    deployment = await deploy([await servers.stand_in(gate.answer)], **settings)
    asking = asyncio.create_task(deployment.statuses(40, "a"))
    await deployment.has_metric("requests_total", 35, status="429")
    await eventually(lambda: gate.waiting == 5)
    gate.open()
    assert await asking == [200] * 5 + [429] * 35
    for _ in range(20):  # a client that keeps to its limit is never refused
        assert await deployment.statuses(5, "a") == [200] * 5


async def test_client_that_leaves_gives_back_its_place(servers, deploy, config, no_tokenizer):
    gate, settings = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 3}))
    deployment = await deploy([await servers.stand_in(gate.answer)], **settings)
    for round in range(1, 4):
        asking = asyncio.create_task(deployment.statuses(3, "a"))
        await eventually(lambda: gate.waiting == 3)
        asking.cancel()
        await deployment.has_metric("requests_total", 3 * round, status="499")
        await eventually(lambda: gate.waiting == 0)
    await deployment.has_metric("replica_requests_in_flight", 0)


async def test_limit_on_tokens_is_shared(servers, deploy, config, no_tokenizer):
    usage = json.dumps({"usage": {"prompt_tokens": 100, "completion_tokens": 50}}).encode()
    settings = config.write(tenants=tenants(a={"tokens_per_minute": 6000}))
    deployment = await deploy([await servers.stand_in(failing(200, body=usage))], **settings)
    began_at, body = time.monotonic(), {"prompt": PROMPT}
    statuses = [(await deployment.statuses(1, "a", body=body))[0] for _ in range(80)]
    allowed = 6000 + 100 * (time.monotonic() - began_at)
    assert 0.95 * 6000 <= 150 * statuses.count(200) <= 1.05 * allowed

    async def is_told_its_own_wait():
        """While the last answer has left it in debt, it is refused unread, for a second."""
        refusal = await deployment.client("a").post(PATH, {"prompt": PROMPT * 50})
        assert error_of(refusal) == (429, "This tenant is over its limit of 6,000 tokens a minute.")
        return int(refusal.headers["Retry-After"]) > 30

    await eventually(is_told_its_own_wait, timeout_s=15)


async def test_reload_reaches_every_process(servers, deploy, config, no_tokenizer):
    old, new = [await servers.stand_in(failing(status)) for status in (200, 202)]
    deployment = await deploy([], **config.write(replicas=[old.url], tenants=tenants(a={})))
    assert await deployment.statuses(8, "b") == [401] * 8
    config.write(replicas=[new.url], tenants=tenants(b={}))
    await eventually(lambda: all("b" in each.state.quotas for each in deployment.gateways))
    await deployment.has_metric("replica_healthy", len(deployment.gateways))
    assert await deployment.statuses(8, "b") == [202] * 8
    assert await deployment.statuses(8, "a") == [401] * 8


async def test_drain_holds_everywhere_and_counts_every_request(servers, deploy, no_tokenizer):
    gate = Gate()
    replicas = [await servers.stand_in(gate.answer), await servers.stand_in(echo)]
    deployment = await deploy(replicas, policy="round-robin")
    asking, admin = asyncio.create_task(deployment.statuses(8)), deployment.gateways[-1].admin
    await eventually(lambda: gate.waiting == 4)
    drained = await admin.post("/drain", {"replica": "r0"})
    assert json.loads(drained.data)["requests_in_flight"] == 4
    assert {(await deployment.client().complete("a"))["replica"] for _ in range(8)} == {"r1"}
    gate.open()
    assert await asking == [200] * 8

    async def is_empty():
        return not json.loads((await admin.get("/drain?replica=r0")).data)["requests_in_flight"]

    await eventually(is_empty)
    await deployment.gateways[0].admin.post("/undrain", {"replica": "r0"})
    assert {(await deployment.client().complete("a"))["replica"] for _ in range(4)} == {"r0", "r1"}


async def test_failing_replica_is_passed_over_and_ejected(servers, deploy, no_tokenizer):
    replicas = [await servers.stand_in(failing(500)), await servers.stand_in(echo)]
    deployment = await deploy(replicas, policy="round-robin")
    for _ in range(24):
        assert (await deployment.client().complete("a"))["replica"] == "r1"
    assert not deployment.gateways[0].replicas[0].healthy


async def test_adapter_loaded_at_run_time_is_everyones(servers, deploy, llama, adapters):
    deployment = await deploy([await servers.replica(llama) for _ in range(2)])
    first, last = deployment.gateways[0].admin, deployment.gateways[-1].admin
    for admin, (_, folder) in zip((first, last), adapters, strict=False):
        asked = {"lora_name": "x", "lora_path": str(folder), "load_inplace": True}
        assert (await admin.post(LOAD, asked)).status == 200
        await deployment.has_metric("adapter_replicas", 2 * len(deployment.gateways))
        answers = [await deployment.client().complete(PROMPT, model="x") for _ in range(4)]
        expected = tiny.stock_greedy(tiny.stock_model(llama, folder), PROMPT, 4)
        assert [token_ids(each) for each in answers] == [expected] * 4
        assert [cached(each) for each in answers] == [0, 96, 96, 96]
    assert (await first.post(UNLOAD, {"lora_name": "x"})).status == 200
    await eventually(lambda: not any("x" in each.fleet.entries() for each in deployment.gateways))

    async def is_gone():  # a worker hears of it a moment after its main process
        return await deployment.statuses(4, body=BODY | {"model": "x"}) == [404] * 4

    await eventually(is_gone)


async def test_stored_response_goes_on_from_anywhere(servers, deploy, config, no_tokenizer):
    answers = [failing(200, body=b'{"id": "resp_%d"}' % number) for number in range(3)]
    settings = config.write(tenants=tenants(a={}, b={})) | {"policy": "round-robin"}
    deployment = await deploy([await servers.stand_in(each) for each in answers], **settings)
    made = await deployment.client("a").ask("/v1/responses", {"input": "x"})
    body = {"input": "y", "previous_response_id": made["id"]}
    later = [await deployment.client("a").ask("/v1/responses", body) for _ in range(6)]
    assert {each["replica"] for each in later} == {made["replica"]}
    assert await deployment.statuses(4, "b", "/v1/responses", body) == [404] * 4


async def test_extreme_values_cross_between_processes(servers, deploy, no_tokenizer):
    deployment = await deploy([await servers.stand_in(echo)])
    for fields in (
        f'"max_tokens": {10**30}, "n": {10**30}, "priority": {-(10**30)}',
        f'"prompt_cache_key": "{"é" * 100_000}", "cache_salt": "{"é" * 100_000}"',
        '"prompt_cache_key": "\\ud800", "cache_salt": "\\ud800"',
        '"max_tokens": true, "n": true, "priority": true, "stream": 1',
        f'"previous_response_id": [{10**30}]',
    ):
        for path in (PATH, "/v1/responses") * 2:
            response = await deployment.client().post(path, data=f'{{"prompt": "a", {fields}}}')
            assert response.status in (200, 400), fields[:40]
    await deployment.has_metric("requests_total", 20)
    await deployment.has_metric("worker_restarts_total", 0)


async def test_requests_a_minute_usage_and_stored_responses_are_one_across_processes(
    servers, deploy, config, llama, tmp_path
):
    allowed, log = tenants(a={}, b={"requests_per_minute": 5}), tmp_path / "usage.jsonl"
    settings = config.write(tenants=allowed) | {"usage_log": str(log)}
    deployment = await deploy([await servers.replica(llama) for _ in range(2)], **settings)
    assert (
        await deployment.statuses(12, "b", body=BODY | {"max_tokens": 1}) == [200] * 5 + [429] * 7
    )
    body, tokens = {"input": tiny.words(30, 0), "max_output_tokens": 2}, []
    for _ in range(6):
        made = await deployment.client("a").ask("/v1/responses", body)
        body["previous_response_id"], path = made["id"], f"/v1/responses/{made['id']}"
        tokens.append(made["usage"]["input_tokens"])
        assert [(await deployment.client(name).get(path)).status for name in "aab"] == [
            200,
            200,
            404,
        ]
    assert tokens == sorted(set(tokens))
    assert (await deployment.client("a").delete(path)).status == 200
    assert await deployment.statuses(4, "a", "/v1/responses", body) == [404] * 4
    await eventually(lambda: log.read_text().count("\n") >= 22)  # `stop` does not wind down
    for gateway in deployment.gateways:
        await gateway.stop()
    assert len(log.read_text().splitlines()) == 12 + 6 + 4

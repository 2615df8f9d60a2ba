"""Gateways with `--state`, on a real Valkey: what it holds, and life without it or the router."""

import asyncio
import json

import pytest
import trustme
from click.testing import CliRunner

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import eventually, has_metric
from tests.support.stand_ins import BODY, PATH, Gate, echo, failing
from tests.support.valkey import Valkey
from warmroute_cli.main import main
from warmroute_core.errors import StartupError
from warmroute_gateway.config import store_url
from warmroute_gateway.state.peers import PATH as ROUTER_PATH

pytestmark = [pytest.mark.usefixtures("hurried", "no_tokenizer"), pytest.mark.slow]


@pytest.fixture
def start(servers, valkey):
    async def start(replicas, count=2, **settings):
        settings = {"state": valkey.url} | settings
        return [await servers.gateway(replicas, **settings) for _ in range(count)]

    return start


async def have_roles(gateways, *roles):
    await eventually(lambda: sorted(g.state.roles()["tiny"] for g in gateways) == sorted(roles))


def legs_in_flight(gateways):
    return [sum(len(each.in_flight) for each in gateway.endpoints) for gateway in gateways]


async def test_first_gateway_routes_and_another_takes_over_when_it_stops(servers, start):
    first, *others = await start([await servers.stand_in(echo)], count=3)
    assert await first.admin.metric("warmroute_routing_role", role="router") == [1]
    assert await others[0].admin.metric("warmroute_routing_role", role="follower") == [1]
    await first.stop()
    assert [(await each.post(PATH, BODY)).status for each in others] == [200, 200]
    await have_roles(others, "router", "follower")


async def test_each_model_has_a_router_that_serves_it(servers, start):
    tiny_replica = await servers.stand_in(echo)
    other = await servers.stand_in(echo, pages={"/v1/models": {"data": [{"id": "other"}]}})
    await start([tiny_replica], count=1)
    [second] = await start([tiny_replica, other], count=1)
    assert second.state.roles() == {"tiny": "follower", "other": "router"}


async def test_follower_avoids_a_replica_that_only_the_router_knows(servers, start):
    known, unknown = await servers.stand_in(echo), await servers.stand_in(failing(500))
    [router] = await start([known, unknown], count=1, policy="round-robin")
    [follower] = await start([known], count=1)
    assert [(await follower.post(PATH, BODY)).status for _ in range(4)] == [200] * 4
    await eventually(lambda: legs_in_flight([router, follower]) == [0, 0])


async def test_requests_of_all_gateways_wait_in_one_queue_and_outlive_it(servers, start, config):
    gate = Gate()
    router, follower = await start(
        [await servers.stand_in(gate.answer)], **config.write(tenants=tenants(a={}))
    )
    body = {"prompt": tiny.tokens(100, seed=0), "stream": True}
    asking = asyncio.gather(*(follower.with_key("a-key").post(PATH, body) for _ in range(4)))
    await has_metric(router, "held_requests", 3)
    assert await follower.admin.metric("warmroute_held_requests") == [0]
    await router.stop()
    await has_metric(follower, "held_requests", 3)
    gate.open()
    assert [each.status for each in await asking] == [200] * 4


async def test_follower_that_goes_leaves_no_load_and_no_place(servers, start, valkey, config):
    gate, settings = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 2}))
    router, follower = await start([await servers.stand_in(gate.answer)], **settings)
    asking = [follower.with_key("a-key").post(PATH, BODY) for _ in range(2)]
    asking = asyncio.gather(*asking, return_exceptions=True)
    await eventually(lambda: gate.waiting == 2)
    assert (legs_in_flight([router, follower]), valkey.places_taken()) == ([2, 2], 2)
    await follower.stop()
    await asking
    await eventually(lambda: (legs_in_flight([router]), valkey.places_taken()) == ([0], 0))


@pytest.mark.parametrize(("fault", "recovery"), [("kill", "start"), ("freeze", "thaw")])
async def test_without_the_store_each_acts_alone_and_then_rejoins(
    servers, start, valkey, config, fault, recovery
):
    gate, settings = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 2}))
    replicas = [await servers.stand_in(gate.answer) for _ in range(2)]
    gateways = await start(replicas, **settings)
    clients = [each.with_key("a-key") for each in gateways]
    getattr(valkey, fault)()
    asking = asyncio.gather(*(each.post(PATH, BODY) for each in clients * 2))
    await eventually(lambda: gate.waiting == 4)  # each allows the whole limit
    await have_roles(gateways, "alone", "alone")
    assert (await clients[0].post(PATH, BODY)).status == 429
    assert await gateways[0].admin.metric("warmroute_state_up") == [0]
    [warning, *_] = json.loads((await gateways[0].admin.get("/stats")).data)["warnings"]
    assert "The store cannot be used" in warning
    assert (await gateways[1].admin.post("/drain", {"replica": "r0"})).status == 200

    getattr(valkey, recovery)()
    await have_roles(gateways, "router", "follower")
    await eventually(lambda: valkey.places_taken() == 4)
    await has_metric(gateways[0], "replica_state", 1, state="drained")
    gate.open()
    assert [each.status for each in await asking] == [200] * 4
    await eventually(lambda: (legs_in_flight(gateways), valkey.places_taken()) == ([0, 0], 0))


async def test_gateway_starts_with_the_store_down(servers, start, valkey):
    valkey.kill()
    [gateway] = await start([await servers.stand_in(echo)], count=1)
    assert (await gateway.post(PATH, BODY)).status == 200
    valkey.start()
    await have_roles([gateway], "router")


async def test_later_gateway_has_the_drains_and_adapters_before_it_serves(
    servers, start, llama, adapters
):
    replicas = [await servers.replica(llama) for _ in range(2)]
    [first] = await start(replicas, count=1)
    asked = {"lora_name": "x", "lora_path": str(adapters[0][1])}
    assert (await first.admin.post("/v1/load_lora_adapter", asked)).status == 200
    await first.admin.post("/drain", {"replica": "r0"})
    await first.stop()
    [later] = await start(replicas, count=1, policy="round-robin")
    assert "x" in later.fleet.adapters.declared
    assert {(await later.complete([1], model="x"))["replica"] for _ in range(4)} == {"r1"}


async def test_drain_ends_everywhere_when_the_replica_restarts(servers, start):
    replicas = [await servers.stand_in(echo) for _ in range(2)]
    gateways = await start(replicas)
    await gateways[0].admin.post("/drain", {"replica": "r0"})
    await replicas[0].stop()
    await has_metric(gateways[1], "replica_state", 1, state="unreachable")
    await servers.stand_in(echo, port=replicas[0].port)
    for gateway in gateways + await start(replicas, count=1):
        await has_metric(gateway, "replica_healthy", 2)


async def test_store_is_sent_no_text_key_salt_secret_or_response_id(servers, start, valkey, config):
    salts = []

    async def answer(request):
        salts.append((await request.json())["cache_salt"])
        return await failing(200, body=b'{"id": "resp_private", "output": []}')(request)

    limits = {"max_concurrent_requests": 9, "tokens_per_minute": 9999}
    settings = config.write(tenants=tenants(a=limits))
    with valkey.client() as client, client.monitor() as monitor:
        for gateway in await start([await servers.stand_in(answer)], **settings):
            body = {"input": "private words", "cache_salt": "private salt"}
            await gateway.with_key("a-key").ask("/v1/responses", body)
        await eventually(lambda: "warmroute:1:responses" in valkey.contents())
        client.echo("the end")
        sent = "\n".join(iter(lambda: monitor.next_command()["command"], "ECHO the end"))
    assert "warmroute:1:tokens:a" in sent and "warmroute:1:stored:shelf" in sent
    [digest] = tenants(a={})["a"]["keys"]
    for private in ("private", "a-key", digest[7:], settings["secret"], *salts):
        assert private not in sent
    assert all(key.startswith("warmroute:1:") for key in valkey.contents())


async def test_state_of_format_1_is_read(servers, start, valkey, config):
    replicas = [await servers.stand_in(echo) for _ in range(2)]
    adapter = '[5, {"path": "/x", "model": null, "copies": 2, "revision": "r"}]'
    digest = "7a8babb8a11671dfe03c4a5e8f77c6db"  # of resp_1
    with valkey.client() as client:
        registers = {f"drain:{replicas[0].url}": "[5, true]", "adapter:x": adapter}
        client.hset("warmroute:1:registers", mapping=registers)
        client.hset("warmroute:1:responses", digest, '["tiny", "r1", "a"]')
    [gateway] = await start(replicas, count=1, **config.write(tenants=tenants(a={})))
    assert [each.healthy for each in gateway.replicas] == [False, True]
    assert gateway.fleet.adapters.declared["x"].path == "/x"
    body = {"input": "y", "previous_response_id": "resp_1"}
    assert (await gateway.with_key("a-key").ask("/v1/responses", body))["replica"] == "r1"


async def test_gateways_with_different_secrets_route_apart(servers, start, caplog):
    replicas = [await servers.stand_in(echo)]
    gateways = [(await start(replicas, count=1, secret=each))[0] for each in ("one", "other")]
    await have_roles(gateways, "router", "router")
    assert "has another --secret" in caplog.text
    assert (await gateways[0].admin.get(ROUTER_PATH)).status == 401


async def test_password_and_tls(servers, tool, tmp_path):
    authority, replicas = trustme.CA(), [await servers.stand_in(echo)]
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own.pem"
    )
    options = "--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no"
    with Valkey(tool("valkey-server"), *options, "--requirepass", "p/w", is_tls=True) as valkey:
        url = f"rediss://:p%2Fw@127.0.0.1:{valkey.port}"
        gateway = await servers.gateway(replicas, state=f"{url}?ssl_ca_certs={trusted}")
        assert gateway.state.roles() == {"tiny": "router"}
        doubter = await servers.gateway(replicas, state=url)
        assert doubter.state.is_store_up is False
        with pytest.raises(StartupError, match="refuses the user or password") as refusal:
            await servers.gateway(
                replicas, state=f"{url}?ssl_ca_certs={trusted}".replace("w@", "x@")
            )
        assert "p%2F" not in str(refusal.value)


async def test_database_that_does_not_exist_stops_the_start(start, valkey):
    with pytest.raises(StartupError, match="DB index is out of range"):
        await start([], state=f"{valkey.url}/99")


async def test_message_that_cannot_be_read_fails_its_own_request_alone(servers, start, monkeypatch):
    gate = Gate()
    router, follower = await start([await servers.stand_in(gate.answer)])
    asking = asyncio.create_task(follower.post(PATH, BODY))
    await eventually(lambda: gate.waiting)
    monkeypatch.setattr("warmroute_gateway.pipeline.apis.max_tokens_in", lambda _: True)
    assert (await follower.post(PATH, BODY)).status == 500
    assert legs_in_flight([router, follower]) == [1, 1]
    gate.open()
    assert (await asking).status == 200


def test_url_may_be_written_in_valkeys_way():
    assert store_url(" Valkeys://u:p@host:1/2\n") == "rediss://u:p@host:1/2"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--state=host:6379"], "not like redis://"),
        (["--state=redis://:hidden/word@host"], "%2F"),
        (["--state=rediss://host?ssl_ca_certs=/no/ca.pem"], "'/no/ca.pem', and there is no such"),
        (["--state=redis://host", "--host=0.0.0.0"], "needs a --secret"),
    ],
)
def test_bad_option_is_refused_with_its_cause(arguments, cause):
    result = CliRunner().invoke(main, ["gateway", "127.0.0.1:1", *arguments])
    assert (result.exit_code, cause in result.output, "hidden" in result.output) == (2, True, False)

"""A fleet of our own replicas as one cache: pulls, and what a rollout keeps."""

import asyncio
import json

import pytest

from tests.support.peers import have_no_load, hold_no_blocks, naming, prompt_of
from tests.support.servers import cached, eventually, has_metric, token_ids
from tests.support.stand_ins import BODY, PATH, echo
from warmroute_core.events import BlockStored, Tier
from warmroute_core.scope import Scope
from warmroute_gateway.routing.endpoint import KvFacts, ReplicaState
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.request import RouteRequest
from warmroute_gateway.routing.router import Router
from warmroute_loadtest.simulation.cache import KeyChain

pytestmark = pytest.mark.usefixtures("hurried")
CHATS = [prompt_of(200, seed) for seed in range(6)]


def route_past_a_busy_holder(peer_token_s, other_format="a", policy="auto"):
    router, keys = Router("", KeyChain(16), policy), list(range(1, 201))
    holder, other = (
        router.add_endpoint(name, ReplicaState(kv=KvFacts(each, pulls=True)))
        for name, each in (("holder", "a"), ("other", other_format))
    )
    router.speed.is_known = holder.index.is_subscribed = other.index.is_subscribed = True
    holder.apply(BlockStored(keys, None, keys, 1), 0)
    holder.acquire(Prompt(Scope(""), [], 3000), 1, 0, 0, streamed=True)
    other.tier_speed.reported_s = {Tier.PEER: peer_token_s}
    router.holds = False
    return router.route(RouteRequest(Prompt(Scope(""), keys, 3201), 0), 0).leg


def test_pull_is_weighed_against_waiting_for_the_holder():
    quick = route_past_a_busy_holder(1e-6)
    assert (quick.endpoint.name, quick.pull.name, quick.cached_tokens) == ("other", "holder", 3200)
    for leg in (route_past_a_busy_holder(9e-5), route_past_a_busy_holder(1e-6, other_format="b")):
        assert (leg.endpoint.name, leg.pull) == ("holder", None)
    plain = route_past_a_busy_holder(1e-6, policy="least-loaded")
    assert (plain.endpoint.name, plain.pull) == ("other", None)


async def test_client_cannot_name_a_peer(servers):
    gateway = await servers.gateway([await servers.stand_in(echo)])
    seen = json.loads((await naming(gateway, "http://elsewhere").post(PATH, BODY)).data)
    assert not [name for name, _ in seen["headers"] if "peer" in name]


@pytest.fixture
async def fleet(servers, llama):
    replicas = [await servers.replica(llama, secret="s") for _ in range(3)]
    texts = [token_ids(await replicas[0].complete(each)) for each in CHATS]
    return replicas, await servers.gateway(replicas, secret="s"), texts


async def check_chats_are_kept(gateway, texts):
    await eventually(
        lambda: sum(len(e.index.announced.in_pool) for e in gateway.endpoints[1:]) == 72
    )
    answers = [await gateway.complete(each) for each in CHATS]
    assert [(cached(each), token_ids(each)) for each in answers] == [(192, each) for each in texts]
    assert sorted(each["replica"] for each in answers) == ["r1"] * 3 + ["r2"] * 3


async def test_drained_replica_hands_its_cache_on(fleet):
    replicas, gateway, texts = fleet
    assert json.loads((await gateway.admin.post("/drain", {"replica": "r0"})).data)["is_handing_on"]
    await eventually(lambda: not gateway.replicas[0].is_handing_on)
    state = json.loads((await gateway.admin.get("/drain?replica=r0")).data)
    assert state["handed_on_tokens"] == 6 * 192
    await has_metric(gateway, "cache_moved_tokens_total", 6 * 192, kind="hand_on")
    await hold_no_blocks(*replicas)
    await replicas[0].stop()
    await check_chats_are_kept(gateway, texts)


@pytest.mark.parametrize("is_removed_first", [False, True])
async def test_stopping_replica_stays_until_it_has_handed_on(fleet, monkeypatch, is_removed_first):
    replicas, gateway, texts = fleet
    monkeypatch.setattr("warmroute_replica.api.lending.NEWS_PATIENCE_S", 60)
    stopping = asyncio.create_task(replicas[0].listener.wind_down(0, 60))
    if is_removed_first:  # as Kubernetes does
        gateway.replicas[0].health.is_stopping = True
        gateway.replicas[0].mark_unreachable("it is terminating")
    await stopping
    await replicas[0].stop()
    await check_chats_are_kept(gateway, texts)


@pytest.mark.parametrize("can_be_read", [True, False])
async def test_request_pulls_what_has_not_been_handed_on(fleet, monkeypatch, can_be_read):
    _, gateway, texts = fleet
    monkeypatch.setattr("warmroute_gateway.fleet.handovers.MAX_RECEIVERS", 0)
    if not can_be_read:
        monkeypatch.setattr("warmroute_replica.transfer.peer.PeerBackend.load", lambda *_: 0)
    await gateway.admin.post("/drain", {"replica": "r0"})
    await eventually(lambda: not gateway.replicas[0].is_handing_on)
    answer = await gateway.complete(CHATS[0])
    assert (answer["predicted"], cached(answer), token_ids(answer)) == (
        192,
        192 * can_be_read,
        texts[0],
    )
    await has_metric(
        gateway, "prompt_tokens_total", 192, outcome="cached" if can_be_read else "pull_failed"
    )
    assert (
        json.loads((await gateway.admin.get(f"/explain/{answer['id']}")).data)["pull_from"] == "r0"
    )
    await have_no_load(gateway)


async def test_new_replica_has_the_hottest_prefixes_before_it_serves(servers, llama):
    old, gone = await servers.replica(llama), await servers.replica(llama)
    await gone.stop()
    gateway, system = await servers.gateway([old, gone]), prompt_of(160, "system")
    for prompt in (*(system + prompt_of(40, seed) for seed in range(3)), CHATS[0]):
        await gateway.complete(prompt)
    new = await servers.replica(llama, port=gone.port)
    await eventually(lambda: gateway.replicas[1].healthy)
    assert cached(await new.complete(system + prompt_of(40, "another"))) == 160
    assert cached(await new.complete(CHATS[0])) == 0
    await has_metric(gateway, "cache_moved_tokens_total", 160, kind="warm")


@pytest.mark.parametrize("host_cache_gib", [0, 0.01])
async def test_host_tier_is_advised_where_prefixes_are_evicted(
    servers, llama, compute_speed, host_cache_gib
):
    gateway = await servers.gateway(
        [await servers.replica(llama, kv_blocks=32, host_cache_gib=host_cache_gib)]
    )
    for prompt in CHATS[:4] * 2:
        await gateway.complete(prompt)
    await has_metric(gateway, "prompt_tokens_total", 1600)
    advice = json.loads((await gateway.admin.get("/stats")).data)["models"][0]["recent"][
        "host_tier_advice"
    ]
    [report] = json.loads((await gateway.admin.post("/doctor")).data)["replicas"]
    [finding] = [each for each in report["findings"] if each["check"] == "host_tier"]
    assert (finding["status"], finding["remedy"]) == ("ok" if host_cache_gib else "skipped", advice)
    [evicted] = await gateway.admin.metric("warmroute_prompt_tokens_total", outcome="evicted")
    assert (evicted > 400) != bool(host_cache_gib)
    assert advice is None if host_cache_gib else f"save {evicted / 1600:.0%} of the" in advice


async def test_share_of_a_frozen_receiver_goes_to_another(fleet, monkeypatch):
    _, gateway, _ = fleet
    frozen, was_ordered = gateway.replicas[2], asyncio.Event()

    async def hang(path, *_, **__):
        if path == "/v1/kv_import":
            was_ordered.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(frozen.control, "ask", hang)
    await gateway.admin.post("/drain", {"replica": "r0"})
    await was_ordered.wait()
    frozen.mark_unreachable("it does not answer")
    await eventually(lambda: not gateway.replicas[0].is_handing_on)
    assert gateway.replicas[0].handed_on_tokens == 6 * 192

"""Hits in host memory and on disk, and replicas that order their own queues."""

import json

import msgspec
import pytest

from tests.support import tiny
from tests.support.bench import Bench
from tests.support.servers import cached, eventually, has_metric
from warmroute_core.events import BlockRemoved, BlockStored, Tier
from warmroute_gateway.engines.kv_events import EngineEventDecoder
from warmroute_gateway.fleet.scrape import ScrapeReader
from warmroute_gateway.routing.request import Flow

CHAT = tiny.tokens(3201, seed=0)


def bench_with(*tiers):
    """A replica for each tier, with the chat there, and an empty one."""
    bench = Bench(replicas=len(tiers) + 1).teach()
    for endpoint in bench.endpoints:
        endpoint.index.is_subscribed = True
    for endpoint, tier in zip(bench.endpoints, tiers, strict=False):
        endpoint.apply(BlockStored(list(range(200)), None, CHAT[:3200], 16, medium=tier), 0)
    return bench


def ranked(bench, ids=CHAT):
    return bench.preview(ids).estimates


def test_hit_costs_more_the_lower_its_tier_and_less_than_computing():
    bench = bench_with(Tier.DISK, Tier.HOST, Tier.DEVICE)
    estimates = ranked(bench)
    assert [each.endpoint.name for each in estimates] == ["r2", "r1", "r0", "r3"]
    assert [len(CHAT) - each.new_tokens for each in estimates] == [3200, 3200, 3200, 0]
    assert [each.terms_s["copy"] for each in estimates] == pytest.approx(
        [0, 0.32, 1.6, 0], rel=0.05
    )


def test_copy_beats_a_longer_wait_for_the_pool_that_has_it():
    bench = bench_with(Tier.DEVICE, Tier.HOST)
    bench.send(tiny.tokens(1000, seed=1), pinned_to=bench.endpoints[0])
    assert bench.send(CHAT).endpoint is bench.endpoints[1]


def test_copy_time_is_learned_from_first_tokens_unless_the_replica_reports_it():
    bench = bench_with(Tier.DISK)
    endpoint = bench.endpoints[0]
    for _ in range(40):
        leg = bench.send(CHAT, pinned_to=endpoint)
        endpoint.first_token(leg, bench.now_s + 0.011 + 3200 * 0.0002)
        bench.finish(leg, was_prefilled=False)
    assert endpoint.tier_speed.token_s(Tier.DISK) == pytest.approx(0.0002, rel=0.05)
    assert bench.router.speed.token_s == pytest.approx(0.001, rel=0.05)
    endpoint.tier_speed.reported_s = {Tier.DISK: 0.0001}
    assert ranked(bench)[0].terms_s["copy"] == pytest.approx(0.32)
    endpoint.index.reads_tier = {Tier.DISK: False}
    assert bench.predicted(CHAT) == 0


def test_evicting_is_cheap_where_a_tier_catches_the_blocks():
    bench = Bench(replicas=2, capacity=4000).teach()
    for _ in range(5):
        bench.now_s += 100
        for seed, endpoint in enumerate(bench.endpoints):
            bench.ask(tiny.tokens(3900, seed), pinned_to=endpoint)
    bench.endpoints[1].index.reads_tier = {Tier.HOST: True}
    first, second = ranked(bench, tiny.tokens(2000, seed=9))
    assert first.endpoint is bench.endpoints[1]
    assert first.total_s < second.total_s / 2


def test_tier_whose_removals_are_never_announced_is_not_remembered_for_ever(monkeypatch):
    monkeypatch.setattr("warmroute_gateway.routing.index._LEAST_LOWER_TOKENS", 0)
    bench = Bench(replicas=1, capacity=1000)
    [endpoint] = bench.endpoints
    for number in range(100):
        handles, ids = list(range(100 * number, 100 * (number + 1))), tiny.tokens(1600, number)
        endpoint.apply(BlockStored(handles, None, ids, 16, medium=Tier.DISK), 0)
    assert endpoint.index.tokens_by_tier()[Tier.DISK] <= 16_000
    assert bench.predicted([*ids, 5]) == 1600


@pytest.mark.parametrize(
    ("medium", "tier", "has_tokens"),
    [
        ("CPU", Tier.HOST, False),
        ("STORAGE", Tier.DISK, False),
        ("CPU_PINNED", Tier.HOST, True),
        ("EXTERNAL", Tier.DISK, True),
    ],
)
def test_stock_engines_blocks_are_followed_down_to_a_tier_and_out_of_it(medium, tier, has_tokens):
    bench, decoder, ids = Bench(replicas=1), EngineEventDecoder(), CHAT[:49]
    [endpoint] = bench.endpoints
    store = {"type": "BlockStored", "block_hashes": [1, 2, 3], "parent_block_hash": None}
    store |= {"token_ids": ids[:48], "block_size": 16}
    offload = (
        store | {"medium": medium} | ({} if has_tokens else {"token_ids": [], "block_size": 0})
    )

    def after(*events):
        for event in decoder.decode(msgspec.msgpack.encode([0, events])):
            endpoint.apply(event, 0)
        tokens = bench.predicted(ids)
        return tokens, endpoint.index.copied_tokens(bench.prompt(ids), tokens, 0)

    def removal(medium, *hashes):
        return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}

    endpoint.index.is_subscribed = True
    assert after(store, offload, offload) == (48, {})
    assert after(removal("GPU", 3, 2)) == (48, {tier: 32})
    assert after(removal(medium, 3)) == (32, {tier: 16})
    assert after({"type": "AllBlocksCleared"}) == (0, {})


def test_sglangs_hits_are_read_by_tier():
    sources = {"device": 10, "host": 20, "storage_file": 30}
    page = "sglang:prompt_tokens_total 100\n" + "".join(
        f'sglang:cached_tokens_total{{cache_source="{name}"}} {n}\n' for name, n in sources.items()
    )
    counts = ScrapeReader().read(page)[0].counts
    assert (counts.hits, counts.tier_hits) == (60, dict(zip(Tier, (10, 20, 30), strict=False)))


@pytest.mark.usefixtures("hurried", "compute_speed")
@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_chats_stay_with_the_replica_whose_tier_has_them(servers, llama, tmp_path, tier):
    def settings(name):
        return {"host_cache_gib": 0.01} if tier == "host" else {"disk_cache": str(tmp_path / name)}

    replicas = [await servers.replica(llama, kv_blocks=30, **settings(name)) for name in "ab"]
    gateway, prompts = await servers.gateway(replicas), [tiny.tokens(401, n) for n in range(8)]
    firsts = [await gateway.complete(prompt) for prompt in prompts]
    late = await servers.gateway(replicas)
    await eventually(lambda: all(each.index.announced.lower for each in late.endpoints))
    explained = json.loads((await late.admin.post("/explain", {"prompt": prompts[0]})).data)
    assert explained["replicas"][0]["copied_tokens"] == {tier: 400}
    repeats = [await late.complete(prompt) for prompt in prompts]
    assert [each["replica"] for each in repeats] == [each["replica"] for each in firsts]
    assert {(each["predicted"], cached(each)) for each in repeats} == {(400, 400)}
    await has_metric(gateway, "prefix_cache_tier_hits_total", 3200)
    hits = await gateway.admin.metric("warmroute_prefix_cache_tier_hits_total", tier=tier)
    assert sum(hits) > 2400
    assert sum(await late.admin.metric("warmroute_replica_cached_tokens", tier=tier)) > 2400
    assert [each.prefills.policy for each in late.endpoints] == ["cheapest"] * 2


def test_replica_that_orders_its_own_queue_is_held_for_only_for_room_or_tenants():
    bench = Bench(replicas=1, capacity=10_000).teach()
    bench.endpoints[0].prefills.policy = "cheapest"
    assert all(bench.send(tiny.tokens(3000, seed)) for seed in range(2))
    assert bench.hold(tiny.tokens(5000, seed=2))
    bench.router.queue.remove(next(iter(bench.router.queue.entries)))
    assert bench.hold(tiny.tokens(100, seed=3), flow=Flow())


@pytest.mark.parametrize(("policy", "stays"), [("fcfs", False), ("cheapest", True)])
def test_follow_up_stays_behind_a_long_prompt_that_it_will_overtake(policy, stays):
    bench = bench_with(Tier.DEVICE)
    home = bench.endpoints[0]
    home.prefills.policy = policy
    long = bench.send(tiny.tokens(30_000, seed=1), pinned_to=home)
    follow_up = bench.send(CHAT)
    assert (follow_up.endpoint is home) == stays
    follow_up.endpoint.first_token(follow_up, bench.now_s)
    assert home.prefills.queue == [long.prefill]


def test_block_that_leaves_a_lower_tier_is_still_in_the_pool():
    bench = bench_with(Tier.DEVICE)
    bench.endpoints[0].apply(BlockRemoved([0], Tier.HOST), 0)
    assert bench.predicted(CHAT) == 3200

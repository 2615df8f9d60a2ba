"""Tenants in the hold queue, and the slow start of a new replica."""

from collections import Counter

import pytest

from tests.support.bench import Bench
from tests.support.tiny import tokens
from warmroute_gateway.routing.request import Flow


def serve_in_turn(bench, running, count):
    """One replica, one prefill at a time. Gives the entries in the order that they were sent."""
    sent = []
    while len(sent) < count:
        bench.now_s += running.prompt.length / 1000
        running.endpoint.first_token(running, bench.now_s)
        running.endpoint.release(running, bench.now_s, served=True)
        [entry] = bench.router.route_held(bench.now_s)
        sent.append(entry)
        running = entry.plan.leg
    return sent, running


@pytest.mark.parametrize("knows_speeds", [False, True])
def test_quiet_tenant_goes_ahead_of_a_flood_of_cheaper_requests(knows_speeds):
    bench, flooder, quiet = Bench(replicas=1), Flow(), Flow()
    if knows_speeds:
        bench.teach()
    running = bench.send(tokens(500, "first"), flow=flooder)
    for seed in range(100):
        assert bench.hold(tokens(500, seed), flow=flooder)
    for seed in range(2):
        _, running = serve_in_turn(bench, running, 2)
        entry = bench.hold(tokens(600, f"quiet {seed}"), flow=quiet)
        sent, running = serve_in_turn(bench, running, 1)
        assert sent == [entry]


def test_busy_fleet_is_shared_by_weight_in_tokens():
    bench, sizes = Bench(replicas=1).teach(), {Flow(1): 500, Flow(3): 500, Flow(1): 1000}
    running = bench.send(tokens(500, "first"))
    for place, (share, size) in enumerate(sizes.items()):
        for seed in range(60):
            bench.hold(tokens(size, f"{place} {seed}"), flow=share)
    served = Counter(entry.request.flow for entry in serve_in_turn(bench, running, 45)[0])
    assert [served[share] for share in sizes] == pytest.approx([10, 30, 5], abs=1)


def test_full_queue_turns_away_the_flood_and_not_the_newcomer():
    bench, flooder = Bench(replicas=1).teach(), Flow()
    bench.send(tokens(500, "first"))
    flood = [bench.hold(tokens(500, seed), flow=flooder, size_bytes=1) for seed in range(5)]
    bench.hold(tokens(500, "quiet"), flow=Flow(), size_bytes=1)
    assert bench.router.queue.first_to_shed() is flood[-1]


def join(bench):
    newcomer = bench.router.add_endpoint("new")
    newcomer.pool_tokens = bench.endpoints[0].pool_tokens
    newcomer.take_gauges(None)
    bench.router.slow_start.begin(newcomer)
    return newcomer


def test_empty_replica_is_not_flooded_with_every_new_chat():
    bench = Bench(replicas=3, capacity=1_000_000)
    for seed in range(90):
        bench.send(tokens(200, seed))
    newcomer = join(bench)
    chosen = [bench.send(tokens(200, f"new {seed}")).endpoint for seed in range(24)]
    assert 3 <= chosen.count(newcomer) <= 8


def test_cold_replica_gets_new_chats_under_a_warm_prompt_and_no_old_chat_moves():
    bench, system = Bench(replicas=2).teach(), tokens(3000, "system")
    chats = [system + tokens(100, seed) for seed in range(10)]
    homes = [bench.ask(chat).endpoint for chat in chats]
    newcomer = join(bench)
    assert [bench.ask(chat + tokens(50, "more")).endpoint for chat in chats] == homes
    chosen = [bench.ask(system + tokens(100, f"new {seed}")).endpoint for seed in range(30)]
    assert chosen.count(newcomer) >= 5

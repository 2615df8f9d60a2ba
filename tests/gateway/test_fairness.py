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
        running.endpoint.release(running, bench.now_s, was_prefilled=True)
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


def test_full_queue_turns_away_whoever_holds_the_most_for_their_weight():
    bench, heavy = Bench(replicas=1).teach(), Flow(weight=4)
    bench.send(tokens(500, "first"))
    light = bench.hold(tokens(500, "light"), flow=Flow(), size_bytes=100)
    bench.hold(tokens(500, "heavy"), flow=heavy, size_bytes=300)
    assert bench.router.queue.first_to_shed() is light


def test_tenant_that_was_idle_takes_turns_and_has_saved_up_nothing():
    bench, early, late = Bench(replicas=1).set_speed(), Flow(), Flow()
    running = bench.send(tokens(500, "first"))
    for seed in range(10):
        bench.hold(tokens(500, seed), flow=early)
    _, running = serve_in_turn(bench, running, 5)
    for seed in range(10, 14):
        bench.hold(tokens(500, seed), flow=late)
    sent, _ = serve_in_turn(bench, running, 4)
    assert Counter(entry.request.flow for entry in sent) == {early: 2, late: 2}


def test_what_a_tenant_was_sent_is_forgotten_once_nobody_waits():
    bench, early, late = Bench(replicas=1).set_speed(), Flow(), Flow()
    running = bench.send(tokens(500, "first"))
    bench.hold(tokens(5000, "large"), flow=early)
    _, running = serve_in_turn(bench, running, 1)
    for seed, flow in enumerate([late] * 4 + [early] * 4):
        bench.hold(tokens(500, seed), flow=flow)
    sent, _ = serve_in_turn(bench, running, 4)
    assert Counter(entry.request.flow for entry in sent) == {early: 2, late: 2}


def test_until_speeds_are_known_a_tenant_takes_a_free_replica_over_waiting_for_a_warm_one():
    bench, flow, chat = Bench(replicas=2), Flow(), tokens(3000, 0)
    assert [bench.send(chat, flow=flow).endpoint for _ in range(2)] == bench.endpoints
    assert bench.hold(chat, flow=flow)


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


def joined(to_old=0, to_new=0):
    """A replica and a newcomer, which have served so many requests since it came."""
    bench = Bench(replicas=1)
    bench.ask([5])
    old, new = bench.endpoints[0], join(bench)
    for endpoint in [old] * to_old + [new] * to_new:
        bench.ask([5], pinned_to=endpoint)
    return bench, new


def offered(bench, **fields):
    """The replicas that a new chat may go to."""
    return {each.name for each in bench.preview(tokens(100, "new"), **fields).candidates}


@pytest.mark.parametrize(("requests", "is_owed"), [(3, False), (4, True), (63, True), (64, False)])
def test_newcomer_is_owed_half_a_share_until_each_replica_could_have_had_32(requests, is_owed):
    assert offered(joined(to_old=requests)[0]) == ({"new"} if is_owed else {"r0", "new"})


def test_newcomer_is_owed_new_chats_under_a_salt_too_but_nothing_during_a_prefill():
    bench, new = joined(to_old=10)
    assert offered(bench, salt="s") == {"new"}
    leg = bench.send(tokens(100, 0), pinned_to=new)
    assert offered(bench) == {"r0", "new"}
    bench.finish(leg)
    assert offered(bench) == {"new"}


@pytest.mark.parametrize(("taken", "names"), [(21, {"r0", "new"}), (22, {"r0"})])
def test_halfway_a_busy_newcomer_may_have_a_share_and_a_quarter_and_an_idle_one_more(taken, names):
    bench, new = joined(to_old=32 - taken, to_new=taken - 1)
    leg = bench.send([5], pinned_to=new)  # an even share is now 16, and one more is always allowed
    assert offered(bench) == names
    bench.finish(leg)
    assert offered(bench) == {"r0", "new"}


def test_replica_that_joins_before_any_traffic_has_no_slow_start():
    bench = Bench(replicas=1)
    join(bench)
    for _ in range(10):
        bench.ask([5], pinned_to=bench.endpoints[0])
    assert offered(bench) == {"r0", "new"}

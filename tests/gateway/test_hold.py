"""Learned speeds, and the queue of held requests."""

import asyncio
import random

import pytest

from tests.support.bench import Bench, spread
from tests.support.tiny import tokens
from warmroute_core.errors import ApiError
from warmroute_core.events import BlockStored
from warmroute_gateway.routing.endpoint import Gauges
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.routing.queue import QueueEntry
from warmroute_gateway.routing.request import Flow, RouteRequest
from warmroute_gateway.routing.speed import PrefillSpeed, depth_sum
from warmroute_gateway.settings.schema import Limits
from warmroute_gateway.state.async_router import AsyncRouter


@pytest.mark.parametrize("scale", [1e-2, 1, 1e3])
def test_prefill_time_is_learned_at_any_scale_despite_noise_and_stalls(scale):
    def true_s(start, end):
        return scale * (30e-6 * (end - start) + 1e-9 * depth_sum(start, end))

    rng, speed = random.Random(0), PrefillSpeed()
    for number in range(1000):
        start = rng.randrange(60_000)
        end = start + int(10 ** rng.uniform(1, 4.5))
        seconds = (0.02 * scale + true_s(start, end)) * rng.uniform(0.8, 1.2)
        speed.learn(end - start, depth_sum(start, end), seconds * (1000 if number == 900 else 1))
    for span in ((0, 8000), (50_000, 52_000)):
        assert speed.prefill_s(*span) == pytest.approx(true_s(*span), rel=0.15)
    assert speed.fixed_s == pytest.approx(0.02 * scale, rel=0.3)


def test_until_speeds_are_known_only_a_lack_of_room_holds_anything():
    bench = Bench(replicas=1, capacity=5000)
    legs = [bench.send(tokens(1000, seed)) for seed in range(4)]
    entry = bench.hold(tokens(1000, 4))
    bench.finish(legs[0])
    assert bench.router.route_held(bench.now_s) == [entry]


def test_idle_replica_takes_even_a_prompt_that_cannot_fit():
    assert Bench(replicas=1, capacity=100).teach().send(tokens(5000, seed=0))


def test_cheapest_goes_first_and_at_once_on_a_first_token():
    bench = Bench(replicas=1).teach()
    running = bench.send(tokens(5000, seed=0))
    long, short = bench.hold(tokens(9000, seed=1)), bench.hold(tokens(4000, seed=2))
    assert bench.router.route_held(bench.now_s) == []
    running.endpoint.first_token(running, bench.now_s + 5)
    assert bench.router.route_held(bench.now_s + 5) == [short]
    assert list(bench.router.queue.entries) == [long]


@pytest.mark.parametrize(("waited_s", "first"), [(32, "short"), (35, "long")])
def test_second_of_prefill_is_forgiven_after_33_seconds_of_waiting(waited_s, first):
    bench = Bench(replicas=1).set_speed()
    running = bench.send(tokens(5000, 0))
    held = {"long": bench.hold(tokens(2000, 1), waited_s=waited_s)}
    held["short"] = bench.hold(tokens(1000, 2))
    bench.finish(running)
    assert bench.router.route_held(bench.now_s) == [held[first]]


def test_new_request_does_not_take_the_opening_that_another_has_waited_for():
    bench = Bench(replicas=1).set_speed()
    running, waiting = bench.send(tokens(5000, 0)), bench.hold(tokens(1000, 1))
    bench.finish(running)
    bench.hold(tokens(2000, 2))
    assert bench.router.route_held(bench.now_s) == [waiting]


def test_held_request_moves_up_when_its_prefix_gets_cached():
    bench, chat = Bench(replicas=1, capacity=5000).set_speed(), tokens(3500, 1)
    running = bench.decode(tokens(4000, 0))
    longer, _ = bench.hold(chat), bench.hold(tokens(3000, 2))
    running.endpoint.apply(BlockStored([1], None, chat[:800], 800), bench.now_s)
    assert bench.router.route_held(bench.now_s) == []
    bench.finish(running)
    assert bench.router.route_held(bench.now_s) == [longer]


@pytest.mark.parametrize(
    ("waited_s", "flow", "slips"), [(115, None, True), (125, None, False), (115, Flow(), False)]
)
def test_room_is_kept_after_twenty_typical_prefills_or_from_another_tenant(waited_s, flow, slips):
    bench = Bench(replicas=1, capacity=10_000).set_speed()
    bench.decode(tokens(6000, 0))  # so a typical prefill is 6 s
    bench.hold(tokens(5000, 1), waited_s=waited_s)
    smaller = bench.hold(tokens(3000, 2), flow=flow)
    assert bench.router.route_held(bench.now_s) == [smaller] * slips


@pytest.mark.parametrize(("waited_s", "goes_first"), [(53, False), (55, True)])
def test_overdue_request_goes_before_cheaper_ones_however_many(waited_s, goes_first):
    bench = Bench(replicas=1).set_speed()
    bench.router.held_s = 60
    running = bench.send(tokens(1000, 0))
    costly = bench.hold(tokens(50_000, 1), waited_s=waited_s)
    for seed in range(2, 60):
        bench.hold(tokens(100, seed))
    running.endpoint.first_token(running, bench.now_s)
    assert (bench.router.route_held(bench.now_s)[0] is costly) == goes_first


def test_overdue_request_takes_a_cold_replica_rather_than_wait_on():
    bench, prompt = Bench(replicas=2).set_speed(), tokens(20_000, 0)
    warm, cold = bench.endpoints
    bench.ask(prompt, pinned_to=warm)
    bench.send(tokens(10_000, 1), pinned_to=warm)
    entry = bench.hold(prompt, waited_s=55)
    assert bench.router.route_held(bench.now_s) == []
    bench.router.held_s, entry.review_at = 60, 0
    assert bench.router.route_held(bench.now_s) == [entry]
    assert entry.plan.leg.endpoint is cold


def test_stopping_gateway_holds_nothing_even_for_room():
    bench = Bench(replicas=1, capacity=1000)
    bench.send(tokens(900, 0))
    entry = bench.hold(tokens(900, 1))
    bench.router.holds = False
    assert bench.router.route_held(bench.now_s) == [entry]


def test_long_wait_is_no_reason_to_queue_behind_our_own_prefill():
    bench = Bench(replicas=1).set_speed()
    bench.send(tokens(1000, 0), streamed=False)
    assert bench.hold(tokens(1000, 1), waited_s=1000)


@pytest.mark.parametrize(("policy", "first"), [("priority", 0), ("cheapest", 1)])
def test_priority_orders_those_held_for_a_replica_with_that_policy(policy, first):
    bench = Bench(replicas=1, capacity=5000).teach()
    bench.endpoints[0].prefills.policy = policy
    running = bench.send(tokens(4000, seed=0))
    held = [bench.hold(tokens(3500, 1), priority=-1), bench.hold(tokens(3000, 2))]
    bench.finish(running)
    assert bench.router.route_held(bench.now_s) == [held[first]]


def test_request_that_will_be_refused_skips_the_queue_but_one_that_will_be_cut_does_not():
    bench = Bench(replicas=1).teach()
    bench.endpoints[0].replica.max_model_len = 8000
    bench.send(tokens(5000, seed=0))
    assert bench.send(tokens(100, seed=1), max_tokens=32_000)
    assert bench.hold(tokens(100, seed=2), max_tokens=32_000, clamps_max_tokens=True)


def test_unstreamed_prefill_drains_by_predicted_time_and_its_kv_stays():
    bench = Bench(replicas=1).teach()
    running, held = bench.send(tokens(5000, 0), streamed=False), bench.hold(tokens(5000, 1))
    assert bench.router.route_held(bench.now_s) == []
    assert bench.router.route_held(bench.now_s + 5) == [held]
    assert running.endpoint.own_kv_tokens() > 9900


def test_short_prompts_are_not_sent_one_at_a_time():
    bench = Bench(replicas=1).teach(token_s=30e-6, fixed_s=0.03)
    assert all(bench.send(tokens(50, seed)) for seed in range(30))


def test_held_request_goes_elsewhere_when_that_becomes_better_or_its_replica_dies():
    bench = Bench(replicas=2).teach()
    first, second = bench.send(tokens(5000, 0)), bench.send(tokens(9000, 1))
    entry = bench.hold(tokens(100, 2))
    assert (bench.router.route_held(bench.now_s), entry.awaited) == ([], first.endpoint)
    bench.finish(second)
    assert bench.router.route_held(bench.now_s) == [entry]
    assert entry.plan.leg.endpoint is second.endpoint

    doomed = [bench.route(tokens(20_000, seed)) for seed in range(3, 6)][-1]
    for endpoint in bench.endpoints:
        endpoint.replica.healthy = False
    assert doomed in bench.router.route_held(bench.now_s)
    assert doomed.plan is None


def test_warm_burst_still_spreads_once_speeds_are_known():
    bench, system = Bench().teach(token_s=30e-6, fixed_s=0.03), tokens(3000, seed=-1)
    bench.ask(system)
    assert spread(bench.send(system + tokens(30, seed)) for seed in range(12))[0] >= 3


def test_slow_replica_loses_its_share_and_gets_it_back():
    bench = Bench(replicas=2).teach()
    slow = bench.endpoints[0]

    def share(slowdown, seeds):
        chosen = []
        for seed in seeds:
            leg = bench.send(tokens(1000, seed))
            bench.now_s += 0.01 + (slowdown if leg.endpoint is slow else 1)
            leg.endpoint.first_token(leg, bench.now_s)
            chosen.append(bench.finish(leg).endpoint is slow)
        return sum(chosen[-100:]) / 100

    assert share(4, range(200)) < 0.2
    assert share(1, range(200, 900)) > 0.3


def test_other_gateways_load_is_the_gauges_less_our_own_and_their_announced_prefill():
    bench = Bench(replicas=1, capacity=10_000).teach()
    [endpoint] = bench.endpoints
    endpoint.start_reading_gauges()
    bench.finish(bench.send(tokens(1000, 0)))
    endpoint.take_gauges(Gauges(running=1, waiting=0, kv_share=0.1))
    assert (endpoint.foreign_sequences, endpoint.foreign_tokens) == (0, 0)
    endpoint.start_reading_gauges()
    endpoint.take_gauges(Gauges(running=2, waiting=0, kv_share=0.95))
    assert bench.hold(tokens(1000, 1))
    endpoint.take_gauges(None)  # a scrape that fails leaves our own counts
    assert bench.router.route_held(bench.now_s)

    [endpoint] = Bench(replicas=1).teach().endpoints
    endpoint.apply(BlockStored(list(range(125)), None, tokens(2000, 2), 16), 10, is_starting=True)
    endpoint.apply(BlockStored([999], None, tokens(4000, 3), 4000), 10)  # replayed: long done
    assert endpoint.prefills.seconds(10.5) == pytest.approx(1.5, rel=0.05)


def released_within(bench, entry, seconds):
    return any(entry in bench.router.route_held(bench.now_s + step) for step in range(seconds))


def test_request_that_stays_silent_counts_as_load_but_holds_up_nobody_for_long():
    bench = Bench(replicas=1).teach()
    silent = bench.send(tokens(100, 0))
    bench.now_s += 1
    assert released_within(bench, bench.hold(tokens(100, 1)), 5)
    assert silent in bench.endpoints[0].in_flight


@pytest.mark.parametrize("gauges", [Gauges(4, 9, 0.1), Gauges(4, 0, 0.99)])
def test_other_senders_that_never_leave_a_gap_do_not_starve_us(gauges):
    bench = Bench(replicas=1, capacity=10_000).teach()
    bench.ask(tokens(500, 0))
    bench.endpoints[0].start_reading_gauges()
    bench.endpoints[0].take_gauges(gauges)
    assert released_within(bench, bench.hold(tokens(500, 1)), 50)


def test_request_does_not_wait_for_room_for_ever_beside_an_idle_replica():
    bench, chat = Bench(replicas=2, capacity=10_000).teach(), tokens(5500, 0)
    home = bench.ask(chat[:4000]).endpoint
    home.first_token(bench.send(tokens(5000, 1), pinned_to=home), bench.now_s + 5)
    bench.now_s += 5
    entry = bench.hold(chat)
    assert released_within(bench, entry, 200)
    assert entry.plan.leg.endpoint is not home


def test_prompt_that_fits_nowhere_is_sent_at_once_to_be_refused():
    bench = Bench(replicas=1, capacity=1000).teach()
    bench.endpoints[0].replica.max_model_len = 1000
    assert bench.send(tokens(900, 0))
    assert bench.send(tokens(1000, 1))


def test_prompt_that_just_fits_or_whose_length_is_a_guess_waits_its_turn():
    bench = Bench(replicas=1, capacity=1000)
    bench.endpoints[0].replica.max_model_len = 1000
    bench.send(tokens(900, 0))
    assert bench.hold(tokens(999, 1))
    guessed = bench.prompt(tokens(1200, 2))._replace(by_text=True)
    assert bench.router.preview(RouteRequest(guessed, 0), bench.now_s).is_held


def test_room_is_kept_for_no_more_answer_than_was_asked_for():
    bench = Bench(replicas=1, capacity=30_000)
    bench.endpoints[0].release(bench.send([5]), 0, was_prefilled=True, usage=Usage(1, 10_000, None))
    assert all(bench.send(tokens(30, seed), max_tokens=5) for seed in range(40))


def test_each_sequence_has_room_kept_for_one_and_a_half_typical_answers():
    bench = Bench(replicas=1)
    bench.endpoints[0].release(bench.send([5]), 0, was_prefilled=True, usage=Usage(1, 100, None))
    bench.send(tokens(160, 0), sequences=4)
    assert bench.endpoints[0].own_kv_tokens() == 160 + 4 * 150 + 16  # and a partly filled block


def test_one_odd_request_teaches_nothing_that_harms_the_others():
    bench = Bench(replicas=1, capacity=20_000)
    [endpoint] = bench.endpoints
    bench.ask(tokens(8000, 0))
    picture = RouteRequest(bench.prompt(tokens(40, 1))._replace(exact=False), bench.now_s)
    endpoint.release(
        bench.router.route(picture, bench.now_s).leg,
        bench.now_s,
        was_prefilled=True,
        usage=Usage(4000, 500, None),
    )
    bench.finish(bench.send([5], sequences=1024), was_prefilled=False)
    assert bench.send(tokens(8000, 0)).cached_tokens == 7984


def test_idle_home_is_kept_even_if_it_is_slower():
    bench = Bench(replicas=2).teach()
    asked = []
    for seed in range(40):
        asked.append(leg := bench.send(tokens(1000, seed), salt="s"))
        bench.now_s += 3
        leg.endpoint.first_token(leg, bench.now_s)
        bench.finish(leg)
    assert spread(asked) == [40]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_nobody_starves_under_endless_overload_and_every_count_returns_to_zero(seed):
    rng, bench = random.Random(seed), Bench(replicas=3, capacity=4000).teach()
    router, running, free_s = bench.router, {}, dict.fromkeys(bench.endpoints, 0.0)
    shared, tracked = tokens(600, seed=-1), set()

    def start(plan):
        if leg := plan and plan.leg:
            new_tokens = leg.prompt.length - leg.cached_tokens
            first_s = free_s[leg.endpoint] = (
                max(bench.now_s, free_s[leg.endpoint]) + new_tokens / 1000
            )
            running[leg] = [
                first_s if leg.prefill.shows_first_token else None,
                first_s + rng.random(),
            ]

    def submit(ids):
        entry = bench.route(ids, streamed=rng.random() < 0.7, size_bytes=len(ids))
        if not isinstance(entry, QueueEntry):
            start(entry)
        return entry

    def advance():
        bench.now_s += 0.1
        for leg, times in list(running.items()):
            if times[0] and times[0] <= bench.now_s:
                times[0] = leg.endpoint.first_token(leg, bench.now_s)
            if (served := times[1] <= bench.now_s) or rng.random() < 0.005:
                del running[leg]
                leg.endpoint.release(leg, bench.now_s, was_prefilled=served)
        for entry in router.route_held(bench.now_s):
            tracked.discard(entry)
            start(entry.plan)

    for step in range(3000):
        while len(router.queue.entries) < 12:  # cheap requests never stop coming
            submit(shared[: rng.choice([0, 600])] + tokens(rng.randint(1, 300), rng.random()))
        if step < 500 and step % 100 == 0:
            tracked.add(submit(tokens(3900, seed=step)))
        if rng.random() < 0.02 and (leaving := rng.choice([*router.queue.entries])) not in tracked:
            router.queue.remove(leaving)
        bench.endpoints[0].replica.healthy = step % 200 < 170
        advance()
    assert not tracked

    bench.endpoints[0].replica.healthy = True
    for _ in range(1000):
        advance()
    assert ([*router.queue.entries], router.queue.size_bytes, running) == ([], 0, {})
    for endpoint in bench.endpoints:
        counts = endpoint.sequences, endpoint.prompt_tokens, endpoint.own_kv_tokens()
        assert (counts, endpoint.in_flight, endpoint.prefills.queue) == ((0, 0, 0), set(), [])


@pytest.fixture
def full():
    """A planner whose one replica has no room, and a way to ask it."""
    bench = Bench(replicas=1, capacity=1000)
    running, planner = bench.send(tokens(900, 0)), AsyncRouter(bench.router)
    request = RouteRequest(bench.prompt(tokens(900, 1)), 0, size_bytes=100)
    return bench, running, planner, request


@pytest.mark.parametrize("limit", [Limits(held_s=0.01), Limits(held_mib=99 / 2**20)])
async def test_past_a_limit_of_the_queue_the_answer_is_429(full, limit):
    bench, _, planner, request = full
    with pytest.raises(ApiError) as raised:
        await planner.plan(request, limit)
    assert (raised.value.status, list(raised.value.headers)) == (429, ["Retry-After"])
    assert ([*bench.router.queue.entries], bench.router.queue.size_bytes) == ([], 0)


@pytest.mark.parametrize("turns_after_release", [None, 0, 1])
async def test_client_that_leaves_the_queue_leaves_no_load(full, turns_after_release):
    bench, running, planner, request = full
    waiting = asyncio.create_task(planner.plan(request, Limits()))
    await asyncio.sleep(0.01)
    bench.finish(running)
    if turns_after_release is not None:
        bench.router.wake()
        for _ in range(turns_after_release):
            await asyncio.sleep(0)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    assert ([*bench.router.queue.entries], bench.endpoints[0].in_flight) == ([], set())
    assert bench.predicted(tokens(900, 1)) == 0


async def test_held_request_is_looked_at_again_with_no_news(full):
    bench, running, planner, request = full
    bench.set_speed()  # so that reviews are frequent
    waiting = asyncio.create_task(planner.plan(request, Limits(held_s=10)))
    await asyncio.sleep(0.01)
    bench.finish(running)
    assert (await waiting).leg.endpoint is running.endpoint


async def test_fault_in_the_router_reaches_those_who_wait_and_empties_the_queue(full):
    bench, _, planner, request = full
    bench.router.route_held = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await planner.plan(request, Limits(held_s=10))
    assert list(bench.router.queue.entries) == []

"""The choice of replica, with no sockets and a clock of our own."""

import random

import pytest

from tests.support.bench import Bench, spread
from tests.support.tiny import tokens
from warmroute_core.chain import HashChain, pack
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored
from warmroute_core.scope import Scope
from warmroute_gateway.routing.endpoint import Capability, Gauges
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.routing.radix_tree import RadixTree
from warmroute_gateway.routing.request import RouteRequest

SYSTEM = tokens(3000, seed=-1)


@pytest.mark.parametrize("policy", ["auto", "longest-prefix"])
def test_each_chat_follows_its_own_history(policy):
    bench = Bench(policy=policy)
    chats = [tokens(500, seed) for seed in range(6)]
    homes = [bench.ask(chat).endpoint for chat in chats]
    assert len(set(homes)) == 3
    for index in (4, 0, 5, 1, 1, 3):
        before = len(chats[index])
        chats[index] += tokens(50, seed=before)
        leg = bench.ask(chats[index])
        assert (leg.endpoint, leg.cached_tokens) == (homes[index], before // 16 * 16)


@pytest.mark.parametrize("capacity", [6000, 1_000_000])
def test_short_shared_opening_does_not_draw_every_chat_to_one_replica(capacity):
    bench = Bench(capacity=capacity)
    assert spread(bench.ask(SYSTEM[:32] + tokens(1500, seed)) for seed in range(9)) == [3, 3, 3]


def test_long_shared_prefix_keeps_a_trickle_on_one_replica():
    bench = Bench(capacity=4000)
    assert spread(bench.ask(SYSTEM + tokens(30, seed)) for seed in range(300)) == [300]


@pytest.mark.parametrize("salt", [None, "s"])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("shared", [100, 3000])
def test_burst_under_one_system_prompt_splits_evenly(shared, is_warm, salt):
    bench = Bench()
    if is_warm:
        bench.ask(SYSTEM[:shared], salt=salt)
    counts = spread(bench.send(SYSTEM[:shared] + tokens(30, seed), salt=salt) for seed in range(12))
    assert len(counts) == 3
    assert counts[-1] - counts[0] <= 2


def test_longest_prefix_ignores_load():
    bench = Bench(policy="longest-prefix")
    assert spread(bench.send(SYSTEM + tokens(30, seed)) for seed in range(12)) == [12]


def test_round_robin_takes_turns_and_least_loaded_takes_the_idlest():
    bench = Bench(policy="round-robin")
    assert [bench.send(SYSTEM).endpoint for _ in range(6)] == bench.endpoints * 2
    bench = Bench(policy="least-loaded")
    idle = bench.finish([bench.send(SYSTEM) for _ in range(3)][1]).endpoint
    assert [bench.ask(SYSTEM).endpoint for _ in range(3)] == [idle] * 3


def test_cached_prefix_is_left_only_when_the_wait_outweighs_it():
    bench = Bench(replicas=2)
    chat = tokens(500, seed=0)
    home = bench.ask(chat).endpoint
    bench.send(tokens(1000, seed=1), pinned_to=home)
    assert bench.ask(chat + [5] * 20).endpoint is home
    long = bench.send(tokens(9000, seed=2), pinned_to=home)
    elsewhere = bench.send(chat + [6] * 20)
    assert elsewhere.endpoint is not home
    bench.finish(elsewhere, was_prefilled=False)
    home.first_token(long, bench.now_s)
    assert bench.ask(chat + [7] * 20).endpoint is home


def test_each_salt_keeps_to_one_replica_and_salts_spread():
    bench = Bench(capacity=4000)
    for seed in range(20):  # full caches must not dislodge them
        bench.ask(tokens(1000, seed))
    homes = []
    for salt in range(30):
        asked = [bench.ask(tokens(200, seed), salt=f"s{salt}") for seed in range(4)]
        assert spread(asked) == [4]
        homes.append(asked[0])
    assert len(spread(homes)) == 3
    assert spread(homes)[0] >= 5


def test_adapters_get_a_replica_each_and_a_new_one_moves_none():
    bench = Bench(adapters=("a", "b", "c"))

    def homes(seed):
        return [bench.ask(tokens(200, seed), adapter=name).endpoint for name in "abc"]

    first = homes(0)
    assert set(first) == set(bench.endpoints)
    for endpoint in bench.endpoints:
        endpoint.replica.adapters += ("0",)
    assert homes(1) == homes(2) == first


def test_salt_spills_under_load_and_when_it_outgrows_its_home():
    bench = Bench()
    assert len(spread(bench.send(tokens(500, seed), salt="s") for seed in range(9))) == 3
    bench = Bench(capacity=4000)
    chats = [tokens(1200, seed) for seed in range(8)]
    assert spread(bench.ask(chat, salt="s") for chat in chats) == [8]
    for chat in chats * 2:  # they find that they were evicted, and move out
        bench.ask(chat, salt="s")
    assert all(bench.ask(chat + [5] * 20, salt="s").cached_tokens == 1200 for chat in chats)


def test_salt_whose_prompts_share_nothing_stays_home_when_its_pool_is_full():
    bench = Bench(capacity=4800)
    assert spread(bench.ask(tokens(400, seed), salt="s") for seed in range(40)) == [40]


def test_two_salts_do_not_go_on_evicting_each_other_beside_an_empty_replica():
    bench = Bench(replicas=2, capacity=4096)
    by_home = {}
    for salt in "abc":
        by_home.setdefault(bench.ask([5], salt=salt).endpoint, []).append(salt)
    rivals = max(by_home.values(), key=len)[:2]
    for turn in range(3):
        asked = [bench.ask(tokens(3500, salt) + tokens(30, turn), salt=salt) for salt in rivals]
    assert [leg.cached_tokens for leg in asked] == [3488, 3488]


def test_request_goes_only_where_it_can_be_served():
    bench = Bench()
    first, second, third = bench.endpoints
    first.replica.max_model_len, second.replica.max_model_len, third.replica.max_model_len = (
        100,
        1000,
        100,
    )
    third.replica.adapters = ("a",)
    assert {bench.send(tokens(500, seed)).endpoint for seed in range(4)} == {second}
    assert bench.send(tokens(5000, seed=0)).endpoint is second
    assert bench.send([5], adapter="a").endpoint is third
    third.replica.healthy = False
    assert bench.send([5], adapter="a") is None


def test_candidates_have_room_for_the_answer_and_the_capability_and_have_not_failed_it():
    bench = Bench(replicas=2)
    small, large = bench.endpoints
    small.replica.max_model_len, large.replica.max_model_len = 100, 1000
    small.replica.capabilities = frozenset([Capability.SALTS])

    def candidates(**fields):
        return set(bench.preview(SYSTEM[:60], **fields).candidates)

    assert candidates(max_tokens=40) == {small, large}
    assert candidates(max_tokens=41) == {large}
    assert candidates(needs=Capability.SALTS) == {small}
    assert candidates(excluded=frozenset([small])) == {large}


def test_failed_leg_is_taken_back_and_what_came_before_is_kept():
    bench = Bench(replicas=1)
    bench.ask(SYSTEM[:160])
    leg = bench.send(SYSTEM)
    assert bench.predicted(SYSTEM) == 2992
    bench.finish(leg, was_prefilled=False)
    assert bench.predicted(SYSTEM) == 160


def test_with_events_a_leg_counts_at_once_and_expires_unconfirmed():
    bench, ids = Bench(replicas=1), SYSTEM[:50]
    [endpoint] = bench.endpoints
    endpoint.index.is_subscribed = True
    bench.ask(ids)
    assert bench.predicted(ids) == 48
    bench.now_s += 5
    assert bench.predicted(ids) == 0
    endpoint.apply(BlockStored([1, 2, 3], None, ids[:48], 16), bench.now_s)
    bench.ask(ids)
    endpoint.apply(BlockRemoved([3]), bench.now_s)
    assert bench.predicted(ids) == 32
    endpoint.apply(AllBlocksCleared(), bench.now_s)
    assert bench.predicted(ids) == 0


def test_events_that_never_confirm_anything_stop_being_relied_on():
    bench = Bench(replicas=1)
    bench.endpoints[0].index.is_subscribed = True
    for seed in range(6):
        bench.ask(tokens(50, seed))
    bench.now_s += 5
    assert bench.predicted(tokens(50, seed=0)) == 48


def test_without_events_an_answer_counts_as_cached_if_the_next_turn_has_room_for_just_that():
    bench = Bench(replicas=1)
    [endpoint], leg = bench.endpoints, bench.send(SYSTEM[:100])
    endpoint.release(leg, 1, was_prefilled=True, usage=Usage(100, 61, None))
    turns = [bench.prompt(SYSTEM[:300])._replace(cuts=(end, 295)) for end in (160, 161, 130)]
    assert endpoint.index.cached_tokens(turns[0], 2) == 96, (
        "nothing shows yet that answers are kept"
    )
    endpoint.index.correct(predicted=96, reported=160, used_at=0)
    assert [endpoint.index.cached_tokens(turn, 2) for turn in turns] == [160, 160, 96]


def test_hit_that_is_one_block_short_is_no_fault():
    bench = Bench(replicas=1)
    for _ in range(10):
        bench.finish(bench.send(SYSTEM[:100]), cached=80)
    assert bench.endpoints[0].index.usable_share == 1


def test_repeated_shortfalls_shrink_the_model_of_the_cache_and_hits_restore_it():
    bench = Bench(replicas=1, capacity=16_000)
    index, chats = bench.endpoints[0].index, [tokens(500, seed) for seed in range(30)]
    for chat in chats:
        bench.ask(chat)
    bench.finish(bench.send(chats[10]), cached=0)
    assert (index.usable_share, bench.predicted(chats[0])) == (1, 496)
    bench.finish(bench.send(chats[11]), cached=0)
    assert [bench.predicted(chats[number]) for number in (0, 9, 12)] == [0, 0, 496]
    for chat in chats[12:]:
        bench.finish(bench.send(chat), cached=0)
    assert 0.05 < index.usable_share < 0.5
    for _ in range(150):
        bench.finish(bench.send(chats[0]), cached=496)
    assert index.usable_share == 1


def test_misses_on_blocks_that_were_only_just_used_do_not_shrink_it():
    bench = Bench(replicas=1)
    for _ in range(20):
        bench.finish(bench.send(SYSTEM), cached=0)
    assert bench.endpoints[0].index.usable_share == 1


def test_only_a_chats_own_blocks_lose_their_worth_when_it_moves():
    history, keys = RadixTree(), list(range(100))
    history.release(run := history.acquire(keys), 0, was_prefilled=True)
    history.note_move([*keys[:4], -1])
    assert not run.has_moved
    history.note_move([*keys, -1])
    assert run.has_moved


def test_prompt_that_is_routed_by_text_is_not_counted_again_from_its_events():
    bench = Bench(replicas=1)
    [endpoint], prompt = bench.endpoints, bench.prompt(SYSTEM[:160])._replace(exact=False)
    bench.router.route(RouteRequest(prompt, 0), 0)
    endpoint.apply(BlockStored(list(range(10)), None, tokens(160, seed=0), 16), 0)
    assert len(endpoint.index.tree) == 10


def test_gateways_with_no_events_agree_on_a_session_or_else_on_the_first_new_block():
    def choices(seed):
        bench = Bench(replicas=4)
        random.Random(seed).shuffle(bench.router.endpoints)
        for endpoint in bench.endpoints:
            endpoint.take_gauges(Gauges(running=1, waiting=0, kv_share=0))
        hinted = [bench.ask(tokens(200, f"{seed} {n}"), session=str(n)) for n in range(12)]
        plain = [bench.ask(tokens(100, n) + tokens(100, seed)) for n in range(12)]
        return [leg.endpoint.name for leg in hinted + plain]

    assert choices(1) == choices(2)
    assert len(set(choices(1))) == 4


def test_memory_stays_bounded_under_endless_unique_prompts():
    bench = Bench(replicas=2, capacity=8000)
    for seed in range(500):
        bench.ask(tokens(2000, seed))
    assert all(len(endpoint.index.tree) <= 500 for endpoint in bench.endpoints)


def test_history_is_an_lru_cache_of_blocks():
    rng, chain = random.Random(0), HashChain(1)
    history, lru, in_flight = RadixTree(), [], []
    for now_s in range(5000):
        if in_flight and rng.random() < 0.25 * len(in_flight):
            keys, last_node = in_flight.pop(rng.randrange(len(in_flight)))
            history.release(last_node, now_s, was_prefilled=True)
            lru = [key for key in lru if key not in keys] + keys[::-1]
        else:
            ids = rng.choices([0, 0, 0, 1], k=rng.randint(0, 12))
            keys = chain.extend(chain.start(Scope("m")), pack(ids))[0]
            assert history.match(keys) == len(set(keys) & set(lru))
            in_flight.append((keys, history.acquire(keys)))
            lru += [key for key in keys if key not in lru]
        active = {key for keys, _ in in_flight for key in keys}
        evicted = [key for key in lru if key not in active][: max(0, len(lru) - 30)]
        lru = [key for key in lru if key not in evicted]
        history.trim(30)
        assert (set(history.nodes), history.active_blocks) == (set(lru), len(active))

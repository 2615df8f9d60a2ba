"""The choice of replica, with no sockets and a clock of our own."""

import random
from collections import Counter

import pytest

from tests.support.tiny import tokens
from warmroute_core.chain import HashChain, pack
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored
from warmroute_core.scope import Scope
from warmroute_gateway.routing.history import History
from warmroute_gateway.routing.prompt import Prompt
from warmroute_gateway.routing.router import Router
from warmroute_gateway.routing.target import Target

SYSTEM = tokens(3000, seed=-1)


class Bench:
    def __init__(self, replicas=3, policy="auto", capacity=100_000, adapters=()):
        self.chain, self.now_s = HashChain(16), 0.0
        self.router = Router(self.chain, policy)
        self.targets = [Target(f"r{index}", "m", self.chain) for index in range(replicas)]
        for target in self.targets:
            target.capacity_tokens, target.adapters = capacity, adapters
        self.router.targets += self.targets

    def prompt(self, ids, adapter=None, salt=None):
        scope = Scope("m", adapter, salt)
        return Prompt(scope, self.chain.extend(self.chain.start(scope), pack(ids))[0], len(ids))

    def send(self, ids, **scope):
        self.now_s += 0.01
        return self.router.dispatch(self.prompt(ids, **scope), self.now_s)

    def finish(self, dispatch, served=True):
        self.now_s += 1
        dispatch.target.end(dispatch, self.now_s, served=served)
        return dispatch

    def ask(self, ids, **scope):
        return self.finish(self.send(ids, **scope))

    def predicted(self, ids):
        return self.targets[0].cached_tokens(self.prompt(ids), self.now_s)


def spread(dispatches):
    return sorted(Counter(dispatch.target for dispatch in dispatches).values())


@pytest.mark.parametrize("policy", ["auto", "longest-prefix"])
def test_each_chat_follows_its_own_history(policy):
    bench = Bench(policy=policy)
    chats = [tokens(500, seed) for seed in range(6)]
    homes = [bench.ask(chat).target for chat in chats]
    assert len(set(homes)) == 3
    for index in (4, 0, 5, 1, 1, 3):
        before = len(chats[index])
        chats[index] += tokens(50, seed=before)
        dispatch = bench.ask(chats[index])
        assert (dispatch.target, dispatch.cached_tokens) == (homes[index], before // 16 * 16)


def test_short_shared_opening_does_not_draw_every_chat_to_one_replica():
    bench = Bench(capacity=6000)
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
    assert [bench.send(SYSTEM).target for _ in range(6)] == bench.targets * 2
    bench = Bench(policy="least-loaded")
    idle = bench.finish([bench.send(SYSTEM) for _ in range(3)][1]).target
    assert [bench.ask(SYSTEM).target for _ in range(3)] == [idle] * 3


def test_cached_prefix_is_left_only_when_the_wait_outweighs_it():
    bench = Bench(replicas=2)
    chat = tokens(500, seed=0)
    home = bench.ask(chat).target
    home.begin(bench.prompt(tokens(1000, seed=1)), bench.now_s)
    assert bench.ask(chat + [5] * 20).target is home
    long = home.begin(bench.prompt(tokens(9000, seed=2)), bench.now_s)
    elsewhere = bench.send(chat + [6] * 20)
    assert elsewhere.target is not home
    bench.finish(elsewhere, served=False)
    home.first_token(long)
    assert bench.ask(chat + [7] * 20).target is home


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
        return [bench.ask(tokens(200, seed), adapter=name).target for name in "abc"]

    first = homes(0)
    assert set(first) == set(bench.targets)
    for target in bench.targets:
        target.adapters += ("0",)
    assert homes(1) == homes(2) == first


def test_salt_spills_under_load_and_when_it_outgrows_its_home():
    bench = Bench()
    assert len(spread(bench.send(tokens(500, seed), salt="s") for seed in range(9))) == 3
    bench = Bench(capacity=4000)
    chats = [tokens(1200, seed) for seed in range(8)]
    for chat in chats:
        bench.ask(chat, salt="s")
    assert all(bench.ask(chat + [5] * 20, salt="s").cached_tokens == 1200 for chat in chats)


def test_request_goes_only_where_it_can_be_served():
    bench = Bench()
    first, second, third = bench.targets
    first.max_model_len, second.max_model_len, third.max_model_len = 100, 1000, 100
    third.adapters = ("a",)
    assert {bench.send(tokens(500, seed)).target for seed in range(4)} == {second}
    assert bench.send(tokens(5000, seed=0)).target is second
    assert bench.send([5], adapter="a").target is third
    third.healthy = False
    assert bench.send([5], adapter="a") is None


def test_failed_dispatch_is_taken_back_and_what_came_before_is_kept():
    bench = Bench(replicas=1)
    bench.ask(SYSTEM[:160])
    dispatch = bench.send(SYSTEM)
    assert bench.predicted(SYSTEM) == 2992
    bench.finish(dispatch, served=False)
    assert bench.predicted(SYSTEM) == 160


def test_with_events_a_dispatch_counts_at_once_and_expires_unconfirmed():
    bench, ids = Bench(replicas=1), SYSTEM[:50]
    [target] = bench.targets
    target.follows_events = True
    bench.ask(ids)
    assert bench.predicted(ids) == 48
    bench.now_s += 5
    assert bench.predicted(ids) == 0
    target.apply(BlockStored([1, 2, 3], None, ids[:48], 16))
    bench.ask(ids)
    target.apply(BlockRemoved([3]))
    assert bench.predicted(ids) == 32
    target.apply(AllBlocksCleared())
    assert bench.predicted(ids) == 0


def test_history_is_an_lru_cache_of_blocks():
    rng, chain = random.Random(0), HashChain(1)
    history, lru, in_flight = History(), [], []
    for now_s in range(5000):
        if in_flight and rng.random() < 0.25 * len(in_flight):
            keys, tip = in_flight.pop(rng.randrange(len(in_flight)))
            history.release(tip, now_s, served=True)
            lru = [key for key in lru if key not in keys] + keys[::-1]
        else:
            ids = rng.choices([0, 0, 0, 1], k=rng.randint(0, 12))
            keys = chain.extend(chain.start(Scope("m")), pack(ids))[0]
            assert history.match(keys) == len(set(keys) & set(lru))
            in_flight.append((keys, history.acquire(keys, Scope("m"))))
            lru += [key for key in keys if key not in lru]
        active = {key for keys, _ in in_flight for key in keys}
        evicted = [key for key in lru if key not in active][: max(0, len(lru) - 30)]
        lru = [key for key in lru if key not in evicted]
        history.trim(30)
        assert (set(history.runs), history.active_blocks) == (set(lru), len(active))

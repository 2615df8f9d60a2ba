"""Routing over more replicas than are priced, and the directory that finds a prefix's holders."""

import random
from collections import Counter

import pytest

from tests.support.bench import Bench, spread
from tests.support.tiny import tokens
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored, Tier
from warmroute_core.scope import Scope
from warmroute_gateway.routing.affinity import rendezvous_weight
from warmroute_gateway.routing.directory import Directory
from warmroute_gateway.routing.index import PrefixIndex
from warmroute_gateway.routing.shortlist import SMALL_FLEET

SYSTEM = tokens(400, "system")


def announce(endpoint, ids, first_handle=0, **fields):
    handles = list(range(first_handle, first_handle + len(ids) // 16))
    endpoint.apply(BlockStored(handles, None, ids[: 16 * len(handles)], 16, **fields), 0.0)


def test_every_chat_finds_its_cache_and_few_indexes_are_asked(monkeypatch):
    bench, asked = Bench(300).teach(), []
    chats = [SYSTEM + tokens(1000, seed) for seed in range(300)]
    for endpoint, chat in zip(bench.endpoints, chats, strict=True):
        announce(endpoint, chat)
    real = PrefixIndex.cached_tokens
    monkeypatch.setattr(PrefixIndex, "cached_tokens", lambda *a: asked.append(1) or real(*a))
    legs = [bench.ask(chat + tokens(50, "next")) for chat in chats]
    assert [leg.endpoint for leg in legs] == bench.endpoints
    assert {leg.cached_tokens for leg in legs} == {1392}
    assert len(asked) < 20 * len(chats)


def test_what_was_cached_while_the_fleet_was_small_is_found():
    bench = Bench(SMALL_FLEET)
    first = bench.ask(SYSTEM)
    announce(lower := bench.endpoints[-1], other := tokens(800, 1), medium=Tier.HOST)
    for number in range(100):
        bench.router.add_endpoint(f"new{number}")
    for seed in range(40):  # so that neither is among the idlest
        bench.ask(tokens(50, seed), pinned_to=[first.endpoint, lower][seed % 2])
    assert bench.ask(SYSTEM + tokens(20, 2)).endpoint is first.endpoint
    assert bench.ask(other + tokens(20, 2)).endpoint is lower


def test_busy_holder_of_all_of_a_prompt_gives_way_to_a_holder_of_most():
    bench, chat = Bench(100).teach(), tokens(4000, 0)
    whole, most = bench.endpoints[60], bench.endpoints[70]
    announce(whole, chat)
    announce(most, chat[:3000])
    bench.send(tokens(50_000, 1), pinned_to=whole)
    assert bench.send(chat + tokens(20, 2)).endpoint is most


@pytest.mark.parametrize("policy", ["auto", "least-loaded", "round-robin"])
def test_new_chats_spread_over_the_whole_fleet(policy):
    bench = Bench(100, policy).teach()
    assert spread(bench.decode(tokens(500, seed)) for seed in range(300)) == [3] * 100


def test_held_request_takes_the_first_replica_that_comes_free():
    bench = Bench(100).teach()
    legs = [bench.send(tokens(5000, seed)) for seed in range(100)]
    entry = bench.hold(tokens(5000, "late"))
    bench.router.route_held(bench.now_s)
    legs[77].endpoint.first_token(legs[77], bench.now_s)
    assert bench.router.route_held(bench.now_s) == [entry]
    assert entry.plan.leg.endpoint is legs[77].endpoint


@pytest.mark.parametrize("scope", [Scope("m", None, "s"), Scope("m", "a", None)])
def test_salt_or_adapter_has_the_home_that_the_whole_fleet_gives_it(scope):
    bench = Bench(100, adapters=("a",))
    home = max(bench.endpoints, key=lambda each: rendezvous_weight(each.name, scope.encode()))
    legs = [bench.ask(tokens(100, n), adapter=scope.adapter, salt=scope.salt) for n in range(20)]
    assert {leg.endpoint for leg in legs} == {home}


def test_request_goes_only_where_it_can_and_always_finds_the_one_that_will_do():
    bench = Bench(100)
    for endpoint in bench.endpoints:
        endpoint.replica.max_model_len = 1000
    roomy, adapted, last = bench.endpoints[50:53]
    roomy.replica.max_model_len, adapted.replica.adapters = 4000, ("a",)
    assert bench.ask(tokens(2000, 0)).endpoint is roomy
    assert bench.ask(tokens(100, 1), adapter="a").endpoint is adapted
    others = frozenset(bench.endpoints) - {last}
    assert bench.decode(tokens(100, 2), excluded=others).endpoint is last
    for endpoint in others:  # since the rankings were made
        endpoint.replica.healthy = False
    assert bench.decode(tokens(100, 3)).endpoint is last
    bench.router.remove(last)
    assert bench.send(tokens(100, 3)) is None


def test_explain_shows_every_replica():
    assert len(Bench(100).preview(SYSTEM).estimates) == 100


@pytest.mark.parametrize("seed", range(5))
def test_directory_lists_exactly_the_sampled_keys_that_are_held(seed):
    rng, bench, directory = random.Random(seed), Bench(12, capacity=2000), Directory(16)
    for number, endpoint in enumerate(bench.endpoints):
        endpoint.index.list_in(directory, number)
    for _ in range(400):
        endpoint, chat, tier = rng.choice(bench.endpoints), rng.randrange(12), rng.choice([*Tier])
        ids = SYSTEM[: 16 * 24] + tokens(16 * 24, chat)
        if (roll := rng.random()) < 0.4:
            bench.finish(bench.send(ids[: rng.randrange(1, 768)], pinned_to=endpoint), roll < 0.3)
        elif roll < 0.75:
            announce(endpoint, ids[: rng.randrange(16, 768)], 48 * chat, medium=tier)
        elif roll < 0.98:
            handles = range(48 * chat + 47, 48 * chat + rng.randrange(48) - 1, -1)
            endpoint.apply(BlockRemoved(list(handles), tier), bench.now_s)
        else:
            endpoint.apply(AllBlocksCleared(), bench.now_s)
    held = Counter(
        (key, number)
        for number, each in enumerate(bench.endpoints)
        for key in (*each.index.tree.nodes, *each.index.announced.keys())
        if key % 2 == 0
    )
    listed = directory._holders.items()
    assert Counter((key, n) for key, each in listed for n in Counter(each).elements()) == held
    assert held
    for endpoint in bench.endpoints:
        endpoint.index.unlist()
    assert len(directory) == 0

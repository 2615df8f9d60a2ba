"""What the gateway believes that a replica has cached, and what has been asked for lately."""

import pytest

from tests.support.bench import Bench
from tests.support.tiny import tokens
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored
from warmroute_gateway.routing.endpoint import Gauges
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.routing.radix_tree import RadixTree

IDS = tokens(50, seed=0)
CHAT = tokens(1280, seed=1)


def one_replica(has_events=False, **settings):
    bench = Bench(replicas=1, **settings)
    bench.endpoints[0].index.is_subscribed = has_events
    return bench, bench.endpoints[0]


def stored(ids=IDS, handles=(1, 2, 3), **scope):
    return BlockStored(list(handles), None, ids[:48], 16, **scope)


def test_replica_with_its_cache_off_is_predicted_no_hit():
    bench, endpoint = one_replica()
    endpoint.index.caches_prefixes = False
    bench.ask(IDS)
    assert bench.predicted(IDS) == 0


def test_announced_blocks_count_only_for_their_own_adapter_and_salt():
    bench, endpoint = one_replica(has_events=True)
    endpoint.apply(stored(lora_name="a", cache_salt="s"), 0)
    hits = [bench.predicted(IDS, adapter=a, salt=s) for a in ("a", None) for s in ("s", None)]
    assert hits == [48, 0, 0, 0]


def test_gateway_that_joined_late_trusts_its_own_requests_until_the_cache_is_emptied():
    bench, endpoint = one_replica(has_events=True)
    endpoint.index.saw_every_event = False
    for expected in (48, 0):
        bench.ask(IDS)
        bench.now_s += 5
        assert bench.predicted(IDS) == expected
        endpoint.apply(AllBlocksCleared(), bench.now_s)


def test_salted_request_needs_no_event_from_an_engine_whose_events_name_no_salt():
    bench, endpoint = one_replica(has_events=True)
    endpoint.index.events_name_scopes = False
    for salt in ("s", None):
        bench.ask(IDS, salt=salt)
    bench.now_s += 5
    assert [bench.predicted(IDS, salt=salt) for salt in ("s", None)] == [48, 0]


def test_events_are_relied_on_again_once_they_confirm_a_request():
    bench, endpoint = one_replica(has_events=True)
    for seed in range(1, 6):
        bench.ask(tokens(50, seed))
    assert not endpoint.index.trusts_events
    endpoint.apply(stored(), bench.now_s)
    bench.ask(IDS)
    assert endpoint.index.trusts_events


def test_events_that_announce_four_times_the_pool_are_no_longer_relied_on():
    _, endpoint = one_replica(has_events=True, capacity=48)
    for number in range(5):
        assert endpoint.index.trusts_events
        endpoint.apply(stored(tokens(48, number), range(3 * number, 3 * number + 3)), 0)
    assert not endpoint.index.trusts_events


@pytest.mark.parametrize(("event", "spare"), [(BlockRemoved([3]), 128), (AllBlocksCleared(), 160)])
def test_blocks_that_the_replica_drops_become_spare_room(event, spare):
    _, endpoint = one_replica(has_events=True, capacity=160)
    endpoint.apply(stored(), 0)
    endpoint.apply(event, 0)
    assert endpoint.index.spare_tokens() == spare


def test_removal_does_not_take_blocks_from_a_request_in_flight():
    bench, endpoint = one_replica(has_events=True)
    endpoint.apply(stored(), 0)
    bench.send(IDS)
    endpoint.apply(BlockRemoved([3]), 0)
    assert bench.predicted(IDS) == 48


def test_block_that_the_engine_holds_under_two_hashes_stays_until_both_go():
    bench, endpoint = one_replica(has_events=True)
    for handles in ((1, 2, 3), (4, 5, 6)):
        endpoint.apply(stored(handles=handles), 0)
    for handle, expected in ((3, 48), (6, 32)):
        endpoint.apply(BlockRemoved([handle]), 0)
        assert bench.predicted(IDS) == expected


def test_second_copy_of_a_block_does_not_outlive_a_reset():
    bench, endpoint = one_replica(has_events=True)
    for event in (stored(), stored(), AllBlocksCleared(), stored(), BlockRemoved([3])):
        endpoint.apply(event, 0)
    assert bench.predicted(IDS) == 32


def test_without_events_other_senders_kv_is_taken_to_push_ours_out():
    bench, endpoint = one_replica(capacity=1600)
    bench.ask(CHAT)
    endpoint.start_reading_gauges()
    endpoint.take_gauges(Gauges(running=1, waiting=0, kv_share=0.5))
    bench.ask(IDS)
    assert bench.predicted(CHAT) == 1600 - 800 - 48


@pytest.mark.parametrize(
    ("has_events", "hits", "older_hit"),
    [(False, [0, 0], 0), (False, [0, 1264, 0], 48), (True, [0, 0], 48)],
)
def test_only_two_shortfalls_in_a_row_with_no_events_drop_older_blocks(has_events, hits, older_hit):
    bench, endpoint = one_replica(has_events)
    bench.ask(IDS)
    for reported in hits:
        endpoint.index.correct(predicted=1264, reported=reported, used_at=bench.now_s + 1)
    assert bench.predicted(IDS) == older_hit


def test_answer_is_not_counted_as_cached_once_the_end_of_its_prompt_is_evicted():
    bench, endpoint = one_replica(capacity=160)
    endpoint.release(bench.send(CHAT[:100]), 1, was_prefilled=True, usage=Usage(100, 61, None))
    endpoint.index.correct(predicted=96, reported=160, used_at=0)  # it caches answers
    bench.ask(tokens(80, "other"))
    assert endpoint.index.cached_tokens(bench.prompt(CHAT)._replace(cuts=(161,)), 2) == 80


def tree_of(*prompts):
    tree = RadixTree()
    for keys in prompts:
        tree.release(tree.acquire(keys), 0, was_prefilled=True)
    return tree


def test_opening_that_chats_share_keeps_its_worth_when_one_of_them_moves():
    tree = tree_of([1, 2, 3], [1, 2, 4])
    tree.note_move([1, 2, 3, 5])
    assert [key for key, node in tree.nodes.items() if node.has_moved] == [3]


def test_prompt_is_a_new_chat_only_if_it_parts_where_several_others_do():
    assert tree_of([1, 2, 3], [1, 2, 4]).ends_at_fork([1, 2, 9])
    assert not tree_of([1, 2], [1, 2, 3]).ends_at_fork([1, 2, 9])  # a turn that was edited


def history_of(bench, ids):
    bench.router.preview(request := bench.request(ids), bench.now_s)
    return request.history


def test_prefix_is_remembered_for_between_four_and_eight_times_the_fleets_capacity():
    bench, _ = one_replica(capacity=1280)
    chats = [tokens(1280, seed) for seed in range(20)]
    for count, chat in enumerate(chats, start=1):
        bench.ask(chat)
        seen = [history_of(bench, each).seen_tokens for each in reversed(chats[:count])]
        assert set(seen[:4]) == {1280}
        assert not any(seen[9:])


def test_retry_is_not_taken_for_a_second_use_of_its_prompt():
    bench, _ = one_replica()
    request = bench.request(CHAT)
    for _ in range(2):
        bench.finish(bench.router.route(request, bench.now_s).leg, was_prefilled=False)
    assert (request.history.seen_tokens, bench.router.traffic.reuse_share) == (0, 0)


def test_prompt_that_was_refused_has_been_seen_but_not_computed():
    bench, _ = one_replica()
    bench.ask(CHAT[:256])
    bench.router.route(refused := bench.request(CHAT), bench.now_s)
    refused.history.note_unserved()
    history = history_of(bench, CHAT)
    assert (history.seen_tokens, history.computed_tokens) == (1280, 256)


def test_prefix_is_lost_while_its_replica_is_down_and_after_a_reset():
    bench, endpoint = one_replica()
    bench.ask(CHAT)
    placement = history_of(bench, CHAT).previous
    for is_healthy in (False, True):
        endpoint.replica.healthy = is_healthy
        assert placement.is_lost != is_healthy
    endpoint.apply(AllBlocksCleared(), bench.now_s)
    assert placement.is_lost

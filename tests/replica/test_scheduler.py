import pytest

from tests.support.scheduling import add, make, prefill, step
from warmroute_core.events import BlockRemoved, BlockStored
from warmroute_core.scope import Scope
from warmroute_replica.cache.retention import Lease
from warmroute_replica.engine.sequence import Sequence


def test_prompt_of_whole_blocks_recomputes_its_last_block_in_a_block_of_its_own():
    scheduler = make()
    first = add(scheduler, range(8))
    step(scheduler)
    second = add(scheduler, range(8))
    chunk = step(scheduler).chunks[1]
    assert (chunk.start, chunk.end) == (4, 8)
    assert second.table.blocks[0] == first.table.blocks[0]
    assert second.table.blocks[1] != first.table.blocks[1]


def test_abort_before_the_forward_pass_caches_nothing():
    scheduler = make()
    sequence = add(scheduler, range(13))
    [chunk] = scheduler.schedule().chunks
    scheduler.remove(sequence)
    assert not scheduler.complete_chunk(chunk)
    assert prefill(scheduler, range(13)) == 0


def test_abort_between_chunks_caches_only_what_was_computed():
    scheduler = make(tokens=6)
    sequence = add(scheduler, range(13))
    step(scheduler)
    scheduler.remove(sequence)
    assert prefill(scheduler, range(13)) == 4


def test_preemption_between_chunks_caches_only_what_was_computed():
    scheduler = make(blocks=6, tokens=6)
    decoding, long = add(scheduler, [50, 51, 52]), add(scheduler, range(20))
    assert [step(scheduler).preemptions for _ in range(3)] == [0, 0, 1]
    scheduler.remove(long)
    scheduler.remove(decoding)
    assert prefill(scheduler, range(20)) == 8


def test_abort_during_the_last_step_releases_once():
    scheduler = make()
    staying, leaving = add(scheduler, range(9)), add(scheduler, range(9))
    step(scheduler)
    plan = scheduler.schedule()
    scheduler.remove(leaving)
    assert [scheduler.complete_chunk(chunk) for chunk in plan.chunks] == [True, False]
    scheduler.remove(leaving)
    assert sum(scheduler.cache.pool.references) == len(staying.table.blocks)
    scheduler.remove(staying)
    assert not any(scheduler.cache.pool.references)


def test_hit_is_counted_at_first_admission_only():
    scheduler = make(blocks=6)
    older, newer = add(scheduler, range(50, 57)), add(scheduler, range(11))
    plans = [step(scheduler) for _ in range(8)]
    assert scheduler.waiting == [newer]
    scheduler.remove(older)
    plans.append(step(scheduler))
    assert plans[-1].chunks[0].start > 0, "it should come back to its own blocks"
    assert [sequence for plan in plans for sequence in plan.first_scheduled] == [older, newer]
    assert newer.cached_tokens == 0


def test_evicting_one_of_two_copies_announces_nothing():
    scheduler = make(blocks=2)
    prefill(scheduler, range(4))
    prefill(scheduler, range(4))
    assert scheduler.cache.prefixes.take_events() == [BlockStored([0], None, [0, 1, 2, 3], 4)]
    holder = add(scheduler, [7])
    step(scheduler)
    assert scheduler.cache.prefixes.take_events() == []
    add(scheduler, [8])
    step(scheduler)
    assert holder in scheduler.running
    assert scheduler.cache.prefixes.take_events() == [BlockRemoved([0])]


def test_base_request_is_served_while_every_adapter_slot_is_in_use():
    scheduler = make(adapters=1)
    first, blocked = add(scheduler, [1], "a"), add(scheduler, [2], "b")
    later, base = add(scheduler, [3], "a"), add(scheduler, [4])
    assert step(scheduler).first_scheduled == [first, base]
    scheduler.remove(first)
    assert step(scheduler).first_scheduled == [blocked]
    assert scheduler.waiting == [later]


def test_eviction_takes_empty_blocks_and_then_the_oldest_tail():
    scheduler = make(blocks=6)
    prefill(scheduler, range(13))
    prefill(scheduler, range(20, 25))
    prefill(scheduler, range(30, 39))
    table = add(scheduler, range(13)).table
    assert len(scheduler.cache.look_up(table, list(range(13))).entries) == 2


def test_siblings_compute_their_shared_prefix_once():
    scheduler = make(blocks=32, tokens=30)
    siblings = [add(scheduler, [*range(40), 50 + index]) for index in range(4)]
    for _ in range(3):
        step(scheduler)
    assert [sibling.cached_tokens for sibling in siblings] == [0, 40, 40, 40]


def test_running_sequences_get_a_token_in_every_step_of_a_long_prefill():
    scheduler = make(blocks=1200, tokens=512)
    streams = [add(scheduler, [number] * 5) for number in range(4)]
    step(scheduler)
    long, steps = add(scheduler, range(4000)), 0
    while long.computed < 4000:
        step(scheduler)
        steps += 1
    assert steps == 8
    assert [len(stream.tokens) for stream in streams] == [6 + steps] * 4


def test_sequence_that_skips_the_cache_still_fills_it():
    scheduler = make()
    assert [prefill(scheduler, range(9), reads_cache=False) for _ in range(2)] == [0, 0]
    assert prefill(scheduler, range(9)) == 8


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", "abcd"), ("cheapest", "cbda"), ("lpm", "bcad"), ("priority", "dabc")],
)
def test_each_policy_has_its_order(policy, order):
    scheduler = make(blocks=200, tokens=4, policy=policy)
    prefill(scheduler, range(40))
    names = {
        add(scheduler, range(100, 160)): "a",
        add(scheduler, range(60)): "b",
        add(scheduler, [*range(8), 70, 71]): "c",
        add(scheduler, range(200, 230), priority=-1): "d",
    }
    served = ""
    while len(served) < 4:
        for sequence, *_ in step(scheduler).chunks:
            if len(sequence.tokens) > sequence.prompt_tokens:
                scheduler.remove(sequence)
                served += names[sequence]
    assert served == order


def test_short_prompt_overtakes_a_long_one_that_has_begun():
    scheduler = make(blocks=200, tokens=16)
    long = add(scheduler, range(400))
    step(scheduler)
    assert prefill(scheduler, range(500, 510)) == 0
    assert long.computed < 32


def test_long_prompt_is_not_starved_by_short_ones():
    scheduler = make(blocks=2000, tokens=16)
    long = add(scheduler, range(160))
    for number in range(1, 400):
        add(scheduler, [1000 + number] * 16)
        for sequence, *_ in step(scheduler).chunks:
            if len(sequence.tokens) > sequence.prompt_tokens:
                scheduler.remove(sequence)
    assert len(long.tokens) == 161


def test_prefix_that_another_holds_needs_no_free_blocks():
    scheduler = make(blocks=5)
    add(scheduler, range(13))
    step(scheduler)
    second = add(scheduler, [*range(12), 70])
    assert step(scheduler).first_scheduled == [second]


def test_hit_shares_the_copy_that_is_in_use_and_leaves_the_free_one():
    scheduler = make()
    prefill(scheduler, range(8))
    running = add(scheduler, range(8))  # computes the last block again
    step(scheduler)
    third = add(scheduler, [*range(8), 70])
    step(scheduler)
    assert third.table.blocks[:2] == running.table.blocks[:2]


def test_sequence_whose_adapter_was_replaced_caches_nothing():
    scheduler = make()
    add(scheduler, range(9), "a")
    scheduler.retire(lambda scope: scope.adapter == "a")
    assert step(scheduler).chunks
    assert scheduler.cache.prefixes.take_events() == []


def test_blocks_of_a_replaced_adapter_are_reused_before_older_ones():
    scheduler = make(blocks=5)
    prefill(scheduler, range(9))
    prefill(scheduler, range(9), adapter="a")
    scheduler.retire(lambda scope: scope.adapter == "a")
    prefill(scheduler, range(20, 31))
    assert prefill(scheduler, range(9)) == 8


def test_lowest_priority_is_preempted_though_it_came_first():
    scheduler = make(blocks=2, policy="priority")
    low = add(scheduler, [1, 2], priority=1)
    step(scheduler)
    high = add(scheduler, [3, 4, 5, 6])
    assert [step(scheduler).preemptions for _ in range(2)] == [0, 1]
    assert (scheduler.running, scheduler.waiting) == ([high], [low])


def test_step_that_preempts_admits_nobody():
    scheduler = make(blocks=4, policy="priority")
    add(scheduler, range(4))
    add(scheduler, range(10, 21))
    step(scheduler)
    add(scheduler, [50], priority=-1)
    output = step(scheduler)
    assert (output.preemptions, output.first_scheduled) == (1, [])
    assert scheduler.cache.pool.free


def test_waiting_prompt_moves_up_once_its_prefix_is_cached():
    scheduler = make(blocks=64, tokens=20)
    add(scheduler, range(20))
    add(scheduler, range(100, 121))
    follower = add(scheduler, range(22))
    step(scheduler)
    assert step(scheduler).first_scheduled[0] is follower


def test_resumed_answer_counts_only_its_prompt_as_a_hit():
    scheduler = make()
    prefill(scheduler, range(17))
    resumed = Sequence(list(range(6)), Scope("m"))
    resumed.tokens += range(6, 17)
    scheduler.add(resumed)
    assert step(scheduler).chunks[0].start == 16
    assert resumed.cached_tokens == 4


def keep(scheduler, start, priority, tokens=8, ttl_s=60):
    prompt = list(range(start, start + tokens + 1))
    prefill(scheduler, prompt, leases=(Lease(tokens, priority, ttl_s),))
    table = Sequence(prompt, Scope("m")).table
    return lambda: len(scheduler.cache.look_up(table, prompt).entries)


def test_eviction_takes_the_lowest_priority_and_then_the_least_recently_used():
    scheduler = make(blocks=12)
    kept = [keep(scheduler, 100 * (at + 1), each) for at, each in enumerate((90, 20, 20, 0))]
    left = []
    for blocks in (6, 8, 10, 12):  # the last shows that a priority keeps no request out
        prefill(scheduler, [blocks] * (4 * blocks - 1))
        left.append([blocks_of() for blocks_of in kept])
    assert left == [[2, 2, 2, 0], [2, 0, 2, 0], [2, 0, 0, 0], [0, 0, 0, 0]]


def test_priority_expires_and_a_use_renews_it():
    scheduler = make(blocks=12)
    renewed, expired = keep(scheduler, 100, 50), keep(scheduler, 200, 50)
    scheduler.cache.set_time(50)
    keep(scheduler, 100, 50)
    scheduler.cache.set_time(70)
    prefill(scheduler, range(39))
    assert (renewed(), expired()) == (2, 0)


def test_shorter_lease_does_not_cut_a_longer_one_short():
    scheduler = make(blocks=12)
    keep(scheduler, 100, 50, ttl_s=60)
    keep(scheduler, 100, 50, ttl_s=5)
    scheduler.cache.set_time(30)
    assert len(scheduler.cache.retention) == 2


def test_expired_prefix_goes_by_when_it_was_last_used():
    scheduler = make(blocks=5)
    older, newer = keep(scheduler, 100, 50), keep(scheduler, 200, 0)
    scheduler.cache.set_time(70)
    prefill(scheduler, range(11))
    assert (older(), newer()) == (0, 2)


def test_priorities_cover_half_the_pool_and_the_oldest_of_the_lowest_gives_way():
    scheduler = make(blocks=16)
    kept = [keep(scheduler, 100 * at, each, 20) for at, each in enumerate((11, 10), 1)]
    kept += [keep(scheduler, 300, 10), keep(scheduler, 400, 9)]
    prefill(scheduler, range(31))
    assert [blocks_of() for blocks_of in kept] == [5, 1, 2, 0]


def test_marked_chats_that_have_ended_give_way_to_those_that_go_on():
    scheduler = make(blocks=12)
    going, *ended = [keep(scheduler, 100 * at, 50) for at in (1, 2, 3)]
    keep(scheduler, 100, 50)
    new = keep(scheduler, 400, 50, tokens=16)
    prefill(scheduler, range(23))
    assert [blocks_of() for blocks_of in (going, *ended, new)] == [2, 0, 0, 4]


def test_releasing_a_free_block_is_an_error():
    with pytest.raises(RuntimeError, match="released twice"):
        make().cache.pool.release(0)


def test_long_hits_are_admitted_over_several_steps(monkeypatch):
    monkeypatch.setattr("warmroute_replica.engine.scheduler._HIT_BLOCKS_PER_STEP", 6)
    scheduler = make()
    prefill(scheduler, range(13))
    for _ in range(5):
        add(scheduler, range(13))
    assert [len(step(scheduler).first_scheduled) for _ in range(3)] == [2, 2, 1]

import asyncio
import json
import math
import random
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.servers import eventually
from warmroute_core import bodies
from warmroute_core.errors import ApiError
from warmroute_core.overload import heap, loop_lag, manager
from warmroute_core.overload.job_queue import JobQueue
from warmroute_core.overload.manager import Allowance, OverloadManager
from warmroute_core.overload.memory_budget import Claim, MemoryBudget
from warmroute_core.overload.pacer import TURN_BYTES, Pacer
from warmroute_core.overload.workers import Workers

MIB = 2**20


def drained(queue):
    return [queue.pop()[1] for _ in iter(queue.__bool__, False)]


def test_flows_share_by_size_and_each_does_its_small_jobs_first():
    queue = JobQueue()
    for size in (900, 300, 600):
        queue.push("large", size, size)
    for _ in range(5):
        queue.push("small", 200, 200)
    assert drained(queue) == [200, 300, 200, 200, 200, 600, 200, 900]


def test_small_jobs_do_not_pass_a_large_one_for_ever():
    queue, done = JobQueue(), []
    queue.push(None, 100, "large")
    while "large" not in done:
        queue.push(None, 10, "small")
        done.append(queue.pop()[1])
    assert 100 < len(done) < 160


async def test_each_turn_of_the_loop_takes_a_bounded_amount_of_work():
    pacer, turn, turns = Pacer(), 0, []
    for _ in range(40):
        pacer.defer(None, TURN_BYTES // 4, lambda: turns.append(turn))
    while len(turns) < 40:
        await asyncio.sleep(0)
        turn += 1
    assert max(map(turns.count, turns)) == 4


async def test_cancelled_job_keeps_its_thread_until_it_ends_and_loses_none():
    workers, may_end = Workers(1, "test"), threading.Event()

    async def run(work):
        await workers.acquire(None, 1)
        return await workers.run(work)

    tasks = [asyncio.create_task(run(work)) for work in (may_end.wait, int, may_end.is_set)]
    await asyncio.sleep(0.01)
    tasks[0].cancel()
    tasks[1].cancel()
    await asyncio.sleep(0.01)
    may_end.set()
    assert await tasks[2] is True
    assert await run(int) == 0


@pytest.mark.parametrize("seed", range(5))
async def test_budget_is_never_exceeded_and_every_claim_is_served_in_the_end(seed):
    rng, budget, seen = random.Random(seed), MemoryBudget(600 * MIB), []

    async def use(flow, size):
        if not budget.try_resize(claim := Claim(flow), size):
            await budget.wait_to_resize(claim, size)
        seen.append(budget.used_bytes)
        for _ in range(rng.randrange(1, 9)):
            await asyncio.sleep(0)
        budget.resize(claim, 0)

    sizes = [rng.choice([MIB, 4 * MIB, 60 * MIB]) for _ in range(500)]
    await asyncio.gather(*(use(rng.choice("abc"), size) for size in sizes))
    assert 500 * MIB < max(seen) <= 600 * MIB
    assert (budget.used_bytes, budget.waiters) == (0, [])


@pytest.mark.parametrize("flow", [None, "a"])
@pytest.mark.parametrize("steps_mib", [(15, 79), (1 / 16, 1 / 2, 4, 64)], ids=["gzip", "chunks"])
async def test_claims_that_grow_do_not_wait_for_each_other_for_ever(flow, steps_mib):
    budget, seen = MemoryBudget(256 * MIB), []
    budget.resize(Claim(flow), MIB)  # a long stream

    async def grow():
        claim = Claim(flow)
        for size in (int(each * MIB) for each in steps_mib):
            if not budget.try_resize(claim, size):
                await budget.wait_to_resize(claim, size)
            seen.append(budget.used_bytes)
            await asyncio.sleep(0)
        for size in (20 * MIB, 0):
            budget.resize(claim, size)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(grow()) for _ in range(200)]
    for _ in range(5000):
        await asyncio.sleep(0)
    assert (sum(each.done() for each in tasks), budget.used_bytes) == (200, MIB)
    assert max(seen) <= (256 + 135) * MIB


def test_neither_one_tenant_nor_large_bodies_can_fill_the_budget():
    def fill(budget, flow, size):
        return sum(budget.try_resize(Claim(flow), size) for _ in range(2000))

    budget = MemoryBudget(1000 * MIB)
    assert [fill(budget, flow, MIB) for flow in "ab"] == [750, 250]
    budget = MemoryBudget(1000 * MIB)
    assert [fill(budget, flow, 50 * MIB) for flow in "abc"] == [7, 3, 0]
    assert fill(budget, "c", MIB) == 500


def test_body_larger_than_the_whole_budget_is_served_alone():
    budget = MemoryBudget(MIB)
    assert [budget.try_resize(Claim("a"), 60 * MIB) for _ in range(2)] == [True, False]


async def test_body_that_finds_no_room_in_time_is_refused_and_counted(monkeypatch):
    monkeypatch.setattr(manager, "MAX_WAIT_S", 0.01)
    (overload := OverloadManager()).bodies.set_total(2 * MIB)
    await (first := Allowance(overload)).reserve(MIB)
    with pytest.raises(ApiError, match="no room for this body in its 2 MiB") as refusal:
        await Allowance(overload).reserve(MIB)
    assert (refusal.value.status, overload.actions["no_memory"]) == (429, 1)
    first.close()
    assert overload.bodies.used_bytes == 0


def test_no_tenant_gets_all_the_requests_that_there_are_files_for():
    overload, admitted = OverloadManager(), []
    overload.max_requests = lambda: 160
    for flow in "a" * 200 + "b" * 200:
        (allowance := Allowance(overload)).join(flow)
        try:
            allowance.admit()
            admitted.append(flow)
        except ApiError:
            allowance.close()
    assert (admitted.count("a"), admitted.count("b")) == (151, 9)
    assert overload.actions["no_connection"] == 240


async def test_subprocess_gives_a_result_or_a_refusal(allowance):
    raw = json.dumps({"a": [1, "é"]}).encode()
    assert await allowance.in_subprocess(bodies.parse_object, raw) == {"a": [1, "é"]}
    with pytest.raises(ApiError, match="not a valid JSON object") as refusal:
        await allowance.in_subprocess(bodies.parse_object, raw[:-1])
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("body", "is_heavy"),
    [
        ({"a": [10**3999] * 200}, True),
        ({"a": [math.nan] + [0.1] * 20_000}, True),
        (dict.fromkeys(map(str, range(100_000)), 0), True),
        ({"a": list(range(200_000))}, False),
        ({"a": random.Random(0).randbytes(2 * MIB).hex()}, False),
        ({"a": "word " * 50_000, "b": math.nan}, False),
        ({}, False),
    ],
    ids=["digits", "lenient", "keys", "tokens", "image", "lenient text", "empty"],
)
async def test_only_a_body_that_is_slow_to_parse_leaves_the_loop(
    allowance, monkeypatch, body, is_heavy
):
    calls, raw = [], json.dumps(body)
    monkeypatch.setattr(manager, "call_in_subprocess", lambda f, data: calls.append(f) or f(data))
    is_same = json.dumps(await allowance.parse(raw.encode())) == raw
    assert (is_same, len(calls)) == (True, is_heavy)


async def test_time_in_which_the_loop_was_late_does_not_count_against_others(monkeypatch):
    skipped_s, lag = 0, loop_lag.LoopLag()
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped_s)
    monkeypatch.setattr(loop_lag, "time", clock)
    measuring = asyncio.create_task(lag.measure())
    await asyncio.sleep(0)
    before_s, skipped_s = lag.attentive_s(), 1000
    assert lag.attentive_s() - before_s < 1
    await eventually(lambda: lag.longest_s > 999)
    assert lag.attentive_s() - before_s < 100 < 999 < lag.total_s()
    measuring.cancel()


async def test_timeout_waits_out_a_stall_and_still_ends():
    lag = loop_lag.LoopLag()
    measuring = asyncio.create_task(lag.measure())
    await asyncio.sleep(0)
    async with lag.timeout(0.3):
        time.sleep(0.4)  # noqa: ASYNC251
        for _ in range(5):
            await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        async with lag.timeout(0.01):
            await asyncio.Event().wait()
    measuring.cancel()


async def test_memory_is_given_back_once_after_a_burst_and_not_during_it(monkeypatch):
    budget, claim, trims = MemoryBudget(2**30), Claim(), []
    monkeypatch.setattr(heap, "CHECK_INTERVAL_S", 0.001)
    monkeypatch.setattr(heap, "malloc_trim", lambda _: trims.append(budget.used_bytes))
    trimming = asyncio.create_task(heap.keep_trimming(budget))
    for size in (2**20, 0, 2**27, 2**26, 2**20):
        budget.resize(claim, size)
        await asyncio.sleep(0.02)
    await eventually(lambda: trims)
    await asyncio.sleep(0.02)
    trimming.cancel()
    assert trims == [2**20]

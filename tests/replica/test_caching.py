"""The prefix cache and the adapters, as a client of one replica sees them."""

import asyncio
import shutil

import pytest

from tests.support import tiny
from tests.support.servers import cached, token_ids
from warmroute_core.events import EVENTS_PATH, AllBlocksCleared, BlockStored, EventDecoder

PROMPT = tiny.tokens(40, seed=0)


@pytest.fixture
async def replica(servers, llama, adapters):
    return await servers.replica(llama, lora=adapters[:2], max_loras=1)


async def test_adapters_and_salts_share_no_blocks(replica):
    scopes = [
        {},
        {"model": "red"},
        {"model": "green"},
        {"cache_salt": "red"},  # a salt that equals an adapter's name
        {"cache_salt": "other"},
        {"model": "red", "cache_salt": "red"},
    ]
    assert [cached(await replica.complete(PROMPT, **scope)) for scope in scopes] == [0] * 6
    assert [cached(await replica.complete(PROMPT, **scope)) for scope in scopes] == [32] * 6


async def test_one_prompt_with_one_adapter_and_then_another_equals_a_cold_run(
    replica, llama, adapters
):
    for name, folder in adapters[:2]:
        expected = tiny.stock_greedy(tiny.stock_model(llama, folder), PROMPT, 4)
        assert token_ids(await replica.complete(PROMPT, model=name)) == expected


async def test_more_adapters_than_slots_are_all_served_beside_the_base_model(replica):
    names = ["red", "green", "tiny", "red", "green", "tiny"]
    together = await asyncio.gather(*(replica.complete(PROMPT, model=name) for name in names))
    alone = [await replica.complete(PROMPT, model=name) for name in names]
    assert list(map(token_ids, together)) == list(map(token_ids, alone))


@pytest.mark.parametrize("in_place", [False, True])
async def test_new_weights_under_an_old_name_and_path_miss_the_old_cache(
    replica, llama, adapters, tmp_path, in_place
):
    async def load(weights):
        shutil.copytree(weights, tmp_path, dirs_exist_ok=True)
        if not in_place:
            await replica.post("/v1/unload_lora_adapter", {"lora_name": "x"})
        asked = {"lora_name": "x", "lora_path": str(tmp_path), "load_inplace": in_place}
        assert (await replica.post("/v1/load_lora_adapter", asked)).status == 200
        return await replica.complete(PROMPT, model="x")

    old, same, new = [await load(adapters[index][1]) for index in (0, 0, 2)]
    assert [cached(old), cached(same), cached(new)] == [0, 32, 0]
    expected = tiny.stock_greedy(tiny.stock_model(llama, adapters[2][1]), PROMPT, 4)
    assert token_ids(old) != token_ids(new) == expected


async def test_answer_under_way_outlives_its_adapter_and_a_reset(replica):
    asked = {"model": "red", "prompt": PROMPT, "max_tokens": 300, "ignore_eos": True}
    expected = token_ids(await replica.complete(**asked))
    answering = asyncio.create_task(replica.complete(**asked))
    while await replica.metric("vllm:num_requests_running") != [1]:
        assert not answering.done()
    await replica.post("/v1/unload_lora_adapter", {"lora_name": "red"})
    await replica.post("/reset_prefix_cache")
    assert token_ids(await answering) == expected
    assert (await replica.post("/v1/completions", asked)).status == 404


async def test_reset_empties_the_cache_and_no_counter(replica):
    answers = [await replica.complete(PROMPT, n=2) for _ in range(2)]
    assert (await replica.post("/reset_prefix_cache")).data == b'{"success":true}'
    answers.append(await replica.complete(PROMPT))
    assert list(map(cached, answers)) == [0, 32, 0]
    for name in ("prefix_cache_queries", "prompt_tokens"):
        assert await replica.metric(f"vllm:{name}_total") == [120]
    for name in ("prefix_cache_hits", "prompt_tokens_cached"):
        assert await replica.metric(f"vllm:{name}_total") == [32]
    assert await replica.metric("vllm:generation_tokens_total") == [20]


async def test_generated_tokens_are_cached_too(replica):
    first = await replica.complete(PROMPT, max_tokens=30)
    assert cached(await replica.complete(PROMPT + token_ids(first))) == 64


async def test_sixteen_requests_together_compute_their_cold_prefix_once(replica):
    prefix = tiny.tokens(2000, seed=1)
    prompts = [[*prefix, 300 + number, 5] for number in range(16)]
    answers = await asyncio.gather(*map(replica.complete, prompts))
    assert sorted(map(cached, answers)) == [0] + [2000] * 15


async def test_with_blocks_of_one_token_hits_are_exact(servers, llama):
    replica, lengths = await servers.replica(llama, block_size=1), [1, 7, 23, 39]
    await replica.complete(PROMPT)
    hits = [cached(await replica.complete([*PROMPT[:each], 400, 401])) for each in lengths]
    assert hits == lengths


async def test_priority_is_read_under_its_policy_alone(replica, servers, llama):
    ordering = await servers.replica(llama, scheduling_policy="priority")
    asked = {"prompt": PROMPT, "priority": "high"}
    statuses = [(await each.post("/v1/completions", asked)).status for each in (replica, ordering)]
    assert statuses == [200, 400]


async def test_prefix_caching_can_be_turned_off(servers, llama):
    replica = await servers.replica(llama, enable_prefix_caching=False)
    assert [cached(await replica.complete(PROMPT)) for _ in range(2)] == [0, 0]
    assert await replica.metric("vllm:cache_config_info", enable_prefix_caching="False") == [1]


async def test_event_stream_gives_a_snapshot_and_then_changes_and_heartbeats(replica, monkeypatch):
    monkeypatch.setattr("warmroute_core.event_feed.HEARTBEAT_S", 0.05)
    await replica.complete(PROMPT, model="red", cache_salt="s")
    async with replica.http.get(replica.url + EVENTS_PATH) as stream:

        async def next_events():
            return EventDecoder().feed(await stream.content.readline())

        assert await next_events() == [BlockStored([0, 1], None, PROMPT[:32], 16, "red", "s")]
        assert await stream.content.readline() == b"\n"
        await replica.post("/reset_prefix_cache")
        while not (events := await next_events()):
            pass  # more heartbeats
        assert events == [AllBlocksCleared()]

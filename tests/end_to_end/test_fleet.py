"""A gateway in front of real replicas of a tiny model."""

import asyncio
import json
import shutil
from collections import Counter

import pytest

from tests.support import tiny
from tests.support.servers import cached, eventually, has_metric

PROMPT = tiny.tokens(100, seed=0)


async def start(servers, model, count=2, gateway=None, **settings):
    replicas = [await servers.replica(model, **settings) for _ in range(count)]
    return await servers.gateway(replicas, **gateway or {}), replicas


def mirrored_blocks(gateway):
    return [len(endpoint.index.announced.in_pool) for endpoint in gateway.endpoints]


@pytest.mark.parametrize("block_sizes", [(16, 16), (4, 4), (64, 64), (16, 48)])
async def test_chats_follow_their_history_and_predictions_are_exact(servers, llama, block_sizes):
    replicas = [await servers.replica(llama, block_size=size) for size in block_sizes]
    gateway = await servers.gateway(replicas)
    chats = [[{"role": "user", "content": tiny.words(150, seed)}] for seed in range(4)]
    latest = [await gateway.chat(chat) for chat in chats]
    assert {answer["replica"] for answer in latest} == {"r0", "r1"}
    for turn in range(3):
        for index, chat in enumerate(chats):
            before = latest[index]
            chat += [before["choices"][0]["message"], {"role": "user", "content": f"why {turn}"}]
            answer = latest[index] = await gateway.chat(chat)
            size = block_sizes[int(answer["replica"][1])]
            assert answer["replica"] == before["replica"]
            assert cached(answer) >= before["usage"]["prompt_tokens"] // size * size
            assert answer["predicted"] == cached(answer)


async def test_adapters_and_salts_each_keep_to_a_replica_and_spread(servers, llama, adapters):
    gateway, _ = await start(servers, llama, count=3, lora=adapters)
    scopes = [{"model": name} for name, _ in adapters]
    scopes += [{"cache_salt": f"tenant-{number}"} for number in range(12)]
    homes = []
    for scope in scopes:
        answers = [await gateway.complete(tiny.tokens(100, seed), **scope) for seed in range(4)]
        assert {(answer["predicted"], cached(answer)) for answer in answers} == {(0, 0)}
        [home] = {answer["replica"] for answer in answers}
        again = await gateway.complete(PROMPT, **scope)
        assert (again["replica"], again["predicted"], cached(again)) == (home, 96, 96)
        homes.append(home)
    assert set(homes[:3]) == set(homes[3:]) == {"r0", "r1", "r2"}


@pytest.mark.parametrize("is_warm", [False, True])
async def test_burst_under_one_system_prompt_splits_evenly(servers, llama, is_warm):
    gateway, _ = await start(servers, llama, count=3)
    system = {"role": "system", "content": tiny.words(800, seed=0)}
    chats = [[system, {"role": "user", "content": tiny.words(20, seed)}] for seed in range(25)]
    if is_warm:
        await gateway.chat(chats[0])
    burst = (gateway.chat(chat, max_tokens=100, ignore_eos=True) for chat in chats[1:])
    counts = Counter(answer["replica"] for answer in await asyncio.gather(*burst))
    assert min(counts[name] for name in ("r0", "r1", "r2")) >= 6


async def test_several_models_at_once(servers, tiny_model):
    replicas = [
        await servers.replica(tiny_model(family), served_model_name=family)
        for family in ("llama", "gpt2")
    ]
    gateway = await servers.gateway(replicas)
    listed = json.loads((await gateway.get("/v1/models")).data)["data"]
    assert [each["id"] for each in listed] == ["llama", "gpt2"]
    assert json.loads((await gateway.get("/v1/models/gpt2")).data) == listed[1]
    answers = [await gateway.complete(PROMPT, model=name) for name in ("llama", "gpt2") * 2]
    routed = [(answer["replica"], answer["predicted"]) for answer in answers]
    assert routed == [("r0", 0), ("r1", 0), ("r0", 96), ("r1", 96)]
    unnamed = await gateway.post("/v1/completions", {"prompt": "a"})
    assert unnamed.status == 400
    assert b"llama, gpt2" in unnamed.data


@pytest.mark.usefixtures("hurried")
async def test_adapter_loaded_at_run_time_is_routed_at_once(servers, llama, adapters):
    gateway, replicas = await start(servers, llama)

    async def load(folder):
        asked = {"lora_name": "x", "lora_path": folder, "load_inplace": True}
        await replicas[1].post("/v1/load_lora_adapter", asked)

    await load(adapters[0][1])
    assert (await gateway.complete(PROMPT, model="x"))["replica"] == "r1"
    await eventually(lambda: mirrored_blocks(gateway) == [0, 6])
    await load(adapters[1][1])
    await eventually(lambda: mirrored_blocks(gateway) == [0, 0])


async def test_new_gateway_is_warm_from_the_snapshot(servers, llama):
    replicas = [await servers.replica(llama) for _ in range(2)]
    await replicas[1].complete(PROMPT)
    gateway = await servers.gateway(replicas)
    await eventually(lambda: mirrored_blocks(gateway) == [0, 6])
    answer = await gateway.complete(PROMPT)
    assert (answer["replica"], answer["predicted"], cached(answer)) == ("r1", 96, 96)


@pytest.mark.slow
async def test_counters_equal_what_clients_were_told_through_a_reset_and_a_restart(servers, llama):
    replica = await servers.replica(llama)
    await replica.complete(tiny.tokens(50, seed=9))  # before the gateway, so not its to count
    gateway = await servers.gateway([replica], rolling_window=2)
    rolling = "warmroute_prefix_cache_rolling_hit_rate"
    assert await gateway.admin.metric(rolling) == []
    told = []

    async def ask():
        told.append(await gateway.complete(PROMPT))
        await has_metric(gateway, "prefix_cache_queries_total", 100 * len(told), model="tiny")
        await has_metric(gateway, "prefix_cache_hits_total", sum(map(cached, told)), replica="r0")

    for expected in (0, 0.48, 0.96):
        await ask()
        await has_metric(gateway, "prefix_cache_rolling_hit_rate", expected)
    assert await gateway.admin.metric("warmroute_replica_prefix_cache_rolling_hit_rate") == [0.96]

    told.append(await gateway.complete(PROMPT))  # not yet scraped when the reset comes
    await replica.post("/reset_prefix_cache")

    async def window_is_clear():
        return await gateway.admin.metric(rolling) == []

    await has_metric(gateway, "prefix_cache_queries_total", 400)
    await eventually(window_is_clear)
    await ask()

    await replica.stop()
    await has_metric(gateway, "replica_healthy", 0)
    await servers.replica(llama, port=replica.port)
    await has_metric(gateway, "replica_index_source", 1, source="events")
    await ask()
    assert (
        list(map(cached, told)) == [answer["predicted"] for answer in told] == [0, 96, 96, 96, 0, 0]
    )


@pytest.mark.usefixtures("hurried")
async def test_dead_replica_is_passed_over_and_taken_back(servers, llama):
    gateway, replicas = await start(servers, llama, gateway={"policy": "round-robin"})

    async def used():
        return {(await gateway.complete(PROMPT))["replica"] for _ in range(4)}

    assert await used() == {"r0", "r1"}
    await replicas[0].stop()
    assert await used() == {"r1"}
    await replicas[1].stop()
    refused = await gateway.post("/v1/completions", {"model": "tiny", "prompt": "a"})
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert [(await gateway.get(path)).status for path in ("/health", "/ready")] == [200, 503]
    await servers.replica(llama, port=replicas[0].port)
    await has_metric(gateway, "replica_healthy", 1)
    assert await used() == {"r0"}


@pytest.mark.usefixtures("hurried")
async def test_gateway_may_start_before_its_replicas(servers, llama):
    replica = await servers.replica(llama)
    await replica.stop()
    gateway = await servers.gateway([replica])
    assert (await gateway.post("/v1/completions", {"model": "tiny", "prompt": "a"})).status == 503
    await servers.replica(llama, port=replica.port)
    await has_metric(gateway, "replica_healthy", 1)
    await gateway.complete("a")


async def test_model_with_no_tokenizer_is_routed_by_text_and_says_so(
    servers, llama, tmp_path, caplog
):
    folder = shutil.copytree(llama, tmp_path / "model")
    name = "no tokenizer here"
    replicas = [await servers.replica(str(folder), served_model_name=name) for _ in range(2)]
    shutil.rmtree(folder)
    gateway = await servers.gateway(replicas)
    texts = [tiny.words(100, seed) for seed in range(4)]
    first = [await gateway.chat(text, model=name) for text in texts]
    again = [await gateway.chat(text + " more", model=name) for text in texts[::-1]]
    assert [answer["replica"] for answer in again[::-1]] == [answer["replica"] for answer in first]
    assert await gateway.admin.metric("warmroute_routing_by_text") == [1]
    assert caplog.text.count("routed by their text") == 1

"""One replica takes blocks from another, and computes them if anything is amiss."""

import asyncio

import pytest
from aiohttp import web

from tests.support.engines import greedy, start_engine
from tests.support.peers import hold_no_blocks, naming, prompt_of
from tests.support.servers import cached, token_ids
from warmroute_core.peers import NamedPeer
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.transfer import host_size, wire

PROMPT = prompt_of(200)


@pytest.fixture
async def pair(servers, llama):
    holder, taker = await servers.replica(llama), await servers.replica(llama)
    return holder, taker, token_ids(await holder.complete(PROMPT))


async def faults_of(replica):
    return sum(await replica.metric("warmroute_engine_peer_faults_total"))


async def test_pulled_prefix_gives_the_same_text_and_then_stays(pair):
    holder, taker, text = pair
    answer = await naming(taker, holder.url).complete(PROMPT)
    assert (cached(answer), token_ids(answer)) == (192, text)
    assert await taker.metric("vllm:prompt_tokens_cached_by_source_total", source="peer") == [192]
    await hold_no_blocks(holder, taker)
    await holder.stop()
    assert cached(await taker.complete(PROMPT)) == 192


async def test_only_the_blocks_that_it_lacks_and_the_peer_has_are_pulled(pair):
    holder, taker, _ = pair
    await taker.complete(PROMPT[:70])
    longer = PROMPT[:150] + prompt_of(100, 1)
    answer = await naming(taker, holder.url).complete(longer)
    assert (cached(answer), token_ids(answer)) == (144, token_ids(await holder.complete(longer)))
    assert await taker.metric("vllm:prompt_tokens_cached_by_source_total", source="peer") == [80]
    assert await faults_of(taker) == 0


async def test_blocks_in_the_peers_host_memory_are_pulled_too(servers, llama, compute_speed):
    holder = await servers.replica(llama, kv_blocks=16, host_cache_gib=0.01)
    text = token_ids(await holder.complete(PROMPT))
    await holder.complete(prompt_of(130, 1))
    answer = await naming(await servers.replica(llama), holder.url).complete(PROMPT)
    assert (cached(answer), token_ids(answer)) == (192, text)
    assert cached(await holder.complete(PROMPT)) == 192


async def test_no_pull_crosses_a_salt_an_adapter_or_its_weights(servers, llama, adapters):
    (_, red), (_, green), _ = adapters
    holder = await servers.replica(llama, lora=(("same", red), ("changed", red)))
    taker = await servers.replica(llama, lora=(("same", red), ("changed", green)))
    for fields in ({"cache_salt": "a"}, {"model": "same"}, {"model": "changed"}):
        await holder.complete(PROMPT, **fields)
    pulling = naming(taker, holder.url)
    for fields in (
        {},
        {"cache_salt": "b"},
        {"model": "changed"},
        {"model": "same", "cache_salt": "a"},
    ):
        assert cached(await pulling.complete(PROMPT, **fields)) == 0
    for fields in ({"cache_salt": "a"}, {"model": "same"}):
        assert cached(await pulling.complete(PROMPT, **fields)) == 192


async def test_no_pull_crosses_weights_a_dtype_or_a_block_size(servers, llama, tiny_model):
    taker = await servers.replica(llama)
    others = [(tiny_model("qwen3"), {}), (llama, {"dtype": "bfloat16"}), (llama, {"block_size": 8})]
    for seed, (model, settings) in enumerate(others):
        holder = await servers.replica(model, **settings)
        await holder.complete(prompt_of(200, seed))
        assert cached(await naming(taker, holder.url).complete(prompt_of(200, seed))) == 0
    assert await taker.metric("warmroute_engine_peer_faults_total", kind="refused") == [3]


async def test_peer_is_ignored_without_proof_of_the_secret(servers, llama):
    holder, taker = [await servers.replica(llama, secret="s") for _ in range(2)]
    for seed, (secret, hit) in enumerate([(None, 0), ("guess", 0), ("s", 192)]):
        await holder.complete(prompt_of(200, seed))
        assert cached(await naming(taker, holder.url, secret).complete(prompt_of(200, seed))) == hit
    assert await taker.metric("warmroute_engine_peer_faults_total", kind="unproven") == [2]
    order, headers = {"selection": "share", "timeout_s": 1}, NamedPeer(holder.url).headers("guess")
    assert (await taker.post("/v1/kv_import", order, headers=headers)).status == 401
    for path in (wire.BLOCKS_PATH, wire.PREFIXES_PATH, "/v1/kv_hand_on"):
        assert (await holder.post(path, {}, headers={"Host": "elsewhere"})).status == 401
        assert (await holder.post(path, {})).status == 400


def flip_a_bit(stream):
    return stream[:-100] + bytes([stream[-100] ^ 1]) + stream[-99:]


def swap_blocks(stream):
    size = len(stream) // 12
    return stream[size : 2 * size] + stream[:size] + stream[2 * size :]


@pytest.mark.parametrize(
    ("spoil", "ending", "fault"),
    [
        (flip_a_bit, "end", "damaged"),
        (swap_blocks, "end", "damaged"),
        (lambda stream: stream[: len(stream) // 2 + 9], "kill", None),
        (lambda stream: stream[: len(stream) // 2 + 9], "freeze", "timed_out"),
    ],
)
async def test_spoilt_transfer_gives_the_right_answer(
    servers, pair, monkeypatch, spoil, ending, fault
):
    holder, taker, text = pair
    monkeypatch.setattr(
        "warmroute_replica.transfer.peer.SILENCE_S", 0.3 if ending == "freeze" else 60
    )

    async def in_between(request):
        stream = (await holder.post(request.path, data=await request.read())).data
        await (response := web.StreamResponse()).prepare(request)
        await response.write(spoil(stream.lstrip(wire.WAIT)))
        if ending == "kill":
            request.transport.abort()
        elif ending == "freeze":
            await asyncio.Event().wait()
        return response

    answer = await naming(taker, (await servers.stand_in(in_between)).url).complete(PROMPT)
    assert token_ids(answer) == text
    assert cached(answer) < 192
    labels = {"kind": fault} if fault else {}
    assert sum(await taker.metric("warmroute_engine_peer_faults_total", **labels)) == 1
    await hold_no_blocks(holder, taker)
    assert token_ids(await taker.complete(PROMPT)) == text


@pytest.mark.parametrize("ending", ["kill", "freeze"])
async def test_holder_gets_its_blocks_back_from_a_lost_reader(servers, pair, monkeypatch, ending):
    holder, taker, text = pair
    monkeypatch.setattr(
        "warmroute_replica.api.lending.READER_PATIENCE_S", 0.2 if ending == "freeze" else 600
    )
    # More than the sockets can take, so that it is caught in the middle.
    monkeypatch.setattr("warmroute_replica.api.lending.Lending._frames", lambda *_: bytes(2**26))
    orders = []

    async def note_order(request):
        orders.append(await request.read())
        return web.Response()

    await naming(taker, (await servers.stand_in(note_order)).url).complete(PROMPT)
    async with holder.http.post(holder.url + wire.BLOCKS_PATH, data=orders[0]) as reading:
        await reading.content.readexactly(1000)
        if ending == "kill":
            assert await holder.metric("vllm:kv_cache_usage_perc") == [12 / 512]
            reading.close()
        await hold_no_blocks(holder)
    assert token_ids(await holder.complete(PROMPT)) == text


async def test_steps_go_on_during_a_pull_and_a_client_may_leave_it(servers, pair, monkeypatch):
    _, taker, text = pair
    monkeypatch.setattr("warmroute_replica.transfer.peer.SILENCE_S", 60)
    asked, may_end = asyncio.Event(), asyncio.Event()

    async def slow(_):
        asked.set()
        await may_end.wait()
        return web.Response()

    pulling = asyncio.create_task(
        naming(taker, (await servers.stand_in(slow)).url).complete(prompt_of(200, 1))
    )
    await asked.wait()
    assert token_ids(await taker.complete(PROMPT)) == text
    pulling.cancel()
    may_end.set()
    await hold_no_blocks(taker)


@pytest.mark.parametrize(
    ("limit_gib", "container", "sharers", "pool_gib", "expected_gib"),
    [
        (100, True, None, 50, 60),
        (400, False, 4, 50, 60),
        (100, True, None, 2, 16),
        (12, True, None, 50, 4),
        (8.5, True, None, 50, 0),
    ],
)
def test_automatic_host_tier_fits_its_share(
    monkeypatch, limit_gib, container, sharers, pool_gib, expected_gib
):
    limit = int(limit_gib * 2**30)
    monkeypatch.setattr(host_size, "memory_limit_bytes", lambda: limit)
    monkeypatch.setattr(host_size, "available_bytes", lambda: limit)
    monkeypatch.setattr(host_size, "container_limit_bytes", lambda: limit if container else None)
    config = ReplicaConfig("m", host_sharers=sharers)
    assert host_size.automatic_host_bytes(config, pool_gib * 2**30) == expected_gib * 2**30


@pytest.mark.parametrize("is_gpu", [False, True])
async def test_host_tier_is_on_by_default_only_on_a_gpu(servers, llama, monkeypatch, is_gpu):
    monkeypatch.setattr("warmroute_replica.transfer.worker.is_gpu", lambda _: is_gpu)
    monkeypatch.setattr("warmroute_replica.transfer.worker.automatic_host_bytes", lambda *_: 2**20)
    replica = await servers.replica(llama)
    assert len(await replica.metric("warmroute_engine_tier_too_slow", tier="host")) == is_gpu


def test_pull_of_a_short_prefix_does_not_put_a_long_prompt_first(llama):
    engine = start_engine(llama)
    for tokens, expected in ((32, 32), (None, 192)):
        [generation] = engine.prepare(greedy(PROMPT, 1), peer=NamedPeer("unasked", tokens=tokens))
        assert engine.cache.guess_hit_tokens(generation.sequence.table, PROMPT) == expected

"""The gateway over stand-ins that speak as stock engines do, with real ZMQ sockets."""

import asyncio
import json

import msgspec
import pytest
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support import tiny
from tests.support.servers import eventually, has_metric
from warmroute_core.events import Tier

HELLO = [{"role": "user", "content": "the river"}]


class Publisher:
    """One rank's event socket, and its replay socket if it has one."""

    def __init__(self, servers, replays=True):
        context = zmq.asyncio.Context.instance()
        self.live, self.replayer = (
            servers.enter_context(context.socket(kind)) for kind in (zmq.XPUB, zmq.ROUTER)
        )
        self.live.linger = self.replayer.linger = 0
        self.port = self.live.bind_to_random_port("tcp://127.0.0.1")
        replay_port = self.replayer.bind_to_random_port("tcp://127.0.0.1")
        self.source = {"publisher": "zmq", "endpoint": f"tcp://*:{self.port}"}
        self.source["replay_endpoint"] = f"tcp://*:{replay_port}" if replays else None
        self.batches = []
        servers.callback(asyncio.create_task(self.replay()).cancel)

    async def store(self, seed, lost=False):
        event = {"type": "BlockStored", "block_hashes": [seed], "parent_block_hash": None}
        event |= {"token_ids": tiny.tokens(16, seed), "block_size": 16}
        self.batches.append([len(self.batches).to_bytes(8), msgspec.msgpack.encode([0, [event]])])
        if not lost:
            await self.live.send_multipart([b"kv", *self.batches[-1]])

    async def replay(self):
        while True:
            client, _, start = await self.replayer.recv_multipart()
            for batch in [*self.batches[int.from_bytes(start) :], [b"\xff" * 8, b""]]:
                await self.replayer.send_multipart([client, b"", b"kv", *batch])


async def echo(request):
    seen = {"body": await request.json(), "rank": request.headers.get("x-data-parallel-rank")}
    return web.json_response(seen)


async def vllm_with(servers, llama, *publishers):
    lines = [f'vllm:num_requests_running{{engine="{n}"}} 0' for n in range(len(publishers))]
    sources = {rank: publisher.source for rank, publisher in enumerate(publishers)}
    pages = {"/metrics": "\n".join(lines), "/kv_event_sources": sources}
    gateway = await servers.gateway([await servers.stand_in(echo, llama, "vllm", pages)])
    for publisher in publishers:
        await publisher.live.recv()  # the subscription
    return gateway


def held(endpoint):
    return len(endpoint.index.announced.in_pool)


async def test_late_gateway_and_a_gap_are_made_good_by_replay_and_nothing_counts_twice(
    servers, llama
):
    publisher = Publisher(servers)
    await publisher.store(0, lost=True)
    [endpoint] = (await vllm_with(servers, llama, publisher)).endpoints
    await eventually(lambda: held(endpoint) == 1)
    await publisher.store(1, lost=True)
    await publisher.store(2)
    await publisher.store(3)
    await eventually(lambda: held(endpoint) == 4)
    assert endpoint.index.trusts_events
    assert len(endpoint.index.announced.remove([0, 1, 2, 3], Tier.DEVICE)) == 4


async def test_gap_that_cannot_be_filled_falls_back_on_our_own_requests(servers, llama, caplog):
    publisher = Publisher(servers, replays=False)
    gateway = await vllm_with(servers, llama, publisher)
    await publisher.store(0)
    await eventually(lambda: gateway.endpoints[0].index.trusts_events)
    await publisher.store(1, lost=True)
    await publisher.store(2)
    await eventually(lambda: "incomplete" in caplog.text)
    assert await gateway.admin.metric("warmroute_replica_index_source", source="events") == [0]
    answers = [await gateway.complete(tiny.tokens(40, seed=9)) for _ in range(2)]
    assert [answer["predicted"] for answer in answers] == [0, 32]


async def test_numbers_that_start_again_mean_a_restart(servers, llama):
    publisher = Publisher(servers)
    [endpoint] = (await vllm_with(servers, llama, publisher)).endpoints
    for seed in range(3):
        await publisher.store(seed)
    await eventually(lambda: held(endpoint) == 3)
    publisher.batches.clear()
    await publisher.store(7)
    await eventually(lambda: held(endpoint) == 1)


async def test_each_data_parallel_rank_is_a_replica(servers, llama):
    publishers = Publisher(servers), Publisher(servers)
    gateway = await vllm_with(servers, llama, *publishers)
    await publishers[1].store(5)
    await eventually(lambda: held(gateway.endpoints[1]))
    answer = await gateway.complete([*tiny.tokens(16, seed=5), 9])
    assert (answer["replica"], answer["rank"], answer["predicted"]) == ("r0.1", "1", 16)


async def test_sglang_and_vllm_in_one_fleet_each_get_their_own_tokens_and_adapter_name(
    servers, llama
):
    publisher = Publisher(servers, replays=False)
    models = [{"id": "tiny", "root": llama, "owned_by": "sglang"}, {"id": "a", "parent": "tiny"}]
    pages = {
        "/v1/models": {"data": models},
        "/server_info": {"kv_events": {"endpoint_port_base": publisher.port}},
    }
    replicas = [
        await servers.stand_in(echo, llama, "vllm"),
        await servers.stand_in(echo, pages=pages),
    ]
    gateway = await servers.gateway(replicas)
    await publisher.live.recv()
    texts = [tiny.words(30, seed) for seed in range(2)]
    joined = [{"role": "user", "content": " ".join(texts)}]
    ids = tiny.byte_level_tokenizer().apply_chat_template(joined)["input_ids"]
    event = ["BlockStored", list(range(len(ids))), None, ids, 1, None, "GPU"]
    await publisher.live.send_multipart([b"", bytes(8), msgspec.msgpack.encode([0, [event]])])
    await eventually(lambda: held(gateway.endpoints[1]))

    parts = [{"type": "text", "text": text} for text in texts]
    answer = await gateway.chat([{"role": "user", "content": parts}])
    assert (answer["replica"], answer["predicted"]) == ("r1", len(ids) // 16 * 16)
    for name in ("a", "tiny:a"):
        assert (await gateway.chat(HELLO, model=name))["body"]["model"] == "tiny:a"


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("asked", [False, True])
async def test_usage_is_read_however_it_is_cut_and_shown_only_if_asked(servers, llama, size, asked):
    usage = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 30}}
    events = [{"choices": [{"text": "max_tokens"}]}, {"choices": [], "usage": usage}]

    async def answer(request):
        assert (await request.json())["stream_options"] == {"include_usage": True}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        data = "".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n"
        for start in range(0, len(data), size):
            await response.write(data[start : start + size].encode())
            await asyncio.sleep(0)
        return response

    gateway = await servers.gateway([await servers.stand_in(answer, llama, "llamacpp")])
    body = {"prompt": "a", "stream_options": {"include_usage": asked}}
    assert await gateway.stream("/v1/completions", body) == events[: 1 + asked]
    assert await gateway.admin.metric("warmroute_prefix_cache_hits_total") == [30]


def counting(tokens):
    async def answer(_):
        return web.json_response({"usage": {"prompt_tokens": tokens[0]}})

    return answer


async def test_wrong_tokenizer_is_set_aside_until_it_agrees_again(
    servers, llama, caplog, monkeypatch
):
    monkeypatch.setattr("warmroute_gateway.prompts.reader._TRIAL_INTERVAL", 2)
    reported, text = [777], tiny.words(200, seed=0)
    replicas = [await servers.stand_in(counting(reported), llama) for _ in range(2)]
    gateway = await servers.gateway(replicas)
    for seed in range(10):
        assert await gateway.admin.metric("warmroute_routing_by_text") == [0]
        await gateway.chat(tiny.words(20, seed))
    assert "Check --tokenizer" in caplog.text
    first, *later = [await gateway.complete(text) for _ in range(30)]
    assert {(each["replica"], each["predicted"] > 0) for each in later} == {
        (first["replica"], True)
    }
    assert await gateway.admin.metric("warmroute_routing_by_text") == [1]
    reported[0] = len(tiny.byte_level_tokenizer().encode(text))
    for _ in range(20):
        await gateway.complete(text)
    assert await gateway.admin.metric("warmroute_routing_by_text") == [0]


async def test_one_engine_that_names_the_tokenizer_and_agrees_with_it_is_enough(servers, llama):
    pages = {"/v1/models": {"data": [{"id": "no such name", "owned_by": "llamacpp"}]}}
    replicas = [await servers.stand_in(counting([41]), pages=pages) for _ in range(2)]
    entry = {"id": "no such name", "owned_by": "vllm", "root": llama}
    replicas.append(await servers.stand_in(counting([40]), pages={"/v1/models": {"data": [entry]}}))
    gateway = await servers.gateway(replicas, policy="round-robin")
    await has_metric(gateway, "routing_by_text", 0)
    for seed in range(60):
        await gateway.complete(tiny.tokens(40, seed))
    assert await gateway.admin.metric("warmroute_routing_by_text") == [0]


async def test_what_our_replica_lacks_goes_to_an_engine_that_has_it(servers, llama):
    replicas = [await servers.replica(llama), await servers.stand_in(echo, llama, "vllm")]
    gateway = await servers.gateway(replicas, policy="round-robin")
    tools = [{"type": "function", "function": {"name": "now"}}]
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/embeddings") * 2:
        assert (await gateway.ask(path, {"messages": HELLO, "tools": tools}))["replica"] == "r1"
    assert {(await gateway.chat(HELLO))["replica"] for _ in range(2)} == {"r0", "r1"}


async def test_previous_response_is_followed_to_the_replica_that_made_it(servers, llama):
    async def answer(request):
        return web.json_response({"id": "resp_" + (await request.json())["input"]})

    replicas = [await servers.stand_in(answer, llama) for _ in range(3)]
    gateway = await servers.gateway(replicas, policy="round-robin")
    first = await gateway.ask("/v1/responses", {"input": "0"})
    for turn in range(3):
        body = {"input": str(turn + 1), "previous_response_id": f"resp_{turn}"}
        assert (await gateway.ask("/v1/responses", body))["replica"] == first["replica"]


async def test_request_for_reuse_reports_is_not_passed_on(servers, llama):
    gateway = await servers.gateway([await servers.stand_in(echo, llama, "vllm")])
    answer = await gateway.chat(HELLO, vllm_xargs={"kv_cache_report_mode": "full", "other": 1})
    assert answer["body"]["vllm_xargs"] == {"other": 1}


@pytest.mark.parametrize("page", ["[]", '\n[{"iter": 1}]', '{"error": "No such route"}'])
async def test_metrics_in_json_are_read_once_until_the_server_comes_back(
    servers, llama, hurried, page
):
    asked, pages = [], {"/metrics": page}

    @web.middleware
    async def note(request, handler):
        asked.append(request.path)
        return await handler(request)

    server = await servers.stand_in(echo, llama, pages=pages, middlewares=[note])
    gateway = await servers.gateway([server])
    await eventually(lambda: asked.count("/v1/models") >= 5)
    assert asked.count("/metrics") == 1
    assert (await gateway.chat(HELLO))["replica"] == "r0"
    listing = pages.pop("/v1/models")
    await has_metric(gateway, "ready", 0)
    pages |= {"/v1/models": listing, "/metrics": "vllm:num_requests_running 0\n"}
    await eventually(lambda: asked.count("/metrics") >= 4)

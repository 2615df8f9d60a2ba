"""The limits that need a fleet. Those on one request are in `tests/loadtest/test_limits.py`."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.servers import error_of, eventually, has_metric
from tests.support.stand_ins import BODY, PATH, Gate, echo, failing, gateway_for, send_raw
from warmroute_core.overload.manager import REQUEST_BYTES
from warmroute_loadtest.benchmarks.oversized import send

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


async def test_large_requests_within_the_limits_are_served(servers):
    gateway, nested = await gateway_for(servers, failing(200)), "x"
    for _ in range(127):
        nested = [nested]
    body = json.dumps(BODY | {"image": "a" * 40 * 2**20, "schema": nested}).encode()
    response = await gateway.post(PATH, data=memoryview(body), headers={"Cookie": "a" * 30_000})
    assert response.status == 200
    assert (await gateway.post(PATH, BODY | {"schema": [nested]})).status == 400


@pytest.mark.parametrize(
    ("limits", "cause"), [({"held_s": 0.1}, "waited 0.1 s"), ({"held_mib": 0.01}, "0.01 MiB")]
)
async def test_request_past_a_limit_of_the_hold_is_refused_with_it(servers, config, limits, cause):
    gate, page = Gate(), 'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1'
    replica = await servers.stand_in(gate.answer, pages={"/metrics": page})
    gateway = await servers.gateway([replica], **config.write(limits=limits))
    filling = asyncio.create_task(gateway.complete(tiny.tokens(900, seed=0)))
    await eventually(lambda: gate.waiting)
    status, message = error_of(await gateway.post(PATH, {"prompt": tiny.tokens(900, seed=1)}))
    assert (status, cause in message) == (429, True)
    gate.open()
    await filling


async def test_end_of_a_request_lets_a_held_one_go_without_waiting_for_a_timer(
    servers, monkeypatch
):
    monkeypatch.setattr("warmroute_gateway.fleet.prober.PROBE_INTERVAL_S", 3600)
    monkeypatch.setattr("warmroute_gateway.routing.router._LONGEST_REVIEW_S", 3600)
    gate, page = Gate(), 'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1'
    gateway = await servers.gateway([await servers.stand_in(gate.answer, pages={"/metrics": page})])
    asking = asyncio.gather(*(gateway.complete(tiny.tokens(900, seed)) for seed in range(2)))
    await has_metric(gateway, "held_requests", 1)
    gate.open()
    await has_metric(gateway, "held_requests", 0)
    await asking


async def test_client_that_stops_reading_is_cut_off_and_so_is_its_work(servers, config, caplog):
    ended = asyncio.Event()

    async def flood(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            while True:
                await response.write(b"data: %b\n\n" % (b"x" * 2**16))
        finally:
            ended.set()

    gateway = await gateway_for(servers, flood, **config.write(limits={"slow_reader_s": 0.2}))
    _, writer = await send_raw(gateway, "1.1")
    await ended.wait()
    await has_metric(gateway, "replica_requests_in_flight", 0)
    assert "slow_reader_s" in caplog.text
    writer.close()


async def test_upload_that_stalls_is_refused(servers, monkeypatch):
    monkeypatch.setattr("warmroute_core.uploads.MAX_PAUSE_S", 0.1)
    port = int((await gateway_for(servers, echo)).url.rpartition(":")[2])
    half = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    assert await send(port, [half]) == (408, "The request body stopped for 0.1 s.")


@pytest.mark.parametrize("sent_bytes", [1, 100_000])
async def test_slow_uploads_hold_little_room_and_all_finish(
    servers, config, monkeypatch, sent_bytes
):
    monkeypatch.setattr("warmroute_core.uploads._BRISK_BYTES_PER_S", 2**22)
    gateway = await gateway_for(servers, failing(200), **config.write(limits={"bodies_mib": 8}))
    body = json.dumps(BODY | {"image": "a" * 3 * 2**20}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    port = int(gateway.url.rpartition(":")[2])
    uploads = [await asyncio.open_connection("127.0.0.1", port) for _ in range(8)]
    for _, writer in uploads:
        writer.write(head + body[:sent_bytes])
    await has_metric(gateway, "body_bytes", 8 * (max(2**16, 2 * sent_bytes) + REQUEST_BYTES))
    assert (await gateway.post(PATH, data=memoryview(body))).status == 200
    for _, writer in uploads:
        writer.write(body[sent_bytes:])
    for reader, writer in uploads:
        assert b" 200 " in await reader.readline()
        writer.close()
    await has_metric(gateway, "body_bytes", 0)


async def test_endless_answer_is_given_up(servers, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.relay.exchange.MAX_ANSWER_BYTES", 2**20)
    gateway = await gateway_for(servers, echo)
    status, message = error_of(await gateway.post(PATH, BODY | {"prompt": "a" * 1_040_000 * 3}))
    assert (status, "its answer is over 1 MiB" in message) == (502, True)


@pytest.mark.slow
async def test_replica_bounds_its_queue(servers, llama):
    replica = await servers.replica(llama, max_num_seqs=1, max_num_queued_reqs=3)
    body = BODY | {"max_tokens": 300, "ignore_eos": True}
    responses = await asyncio.gather(*(replica.post(PATH, body) for _ in range(12)))
    refused = [response for response in responses if response.status != 200]
    assert 3 <= 12 - len(refused) < 12
    assert {error_of(response) for response in refused} == {
        (429, "This replica's queue is full: --max-num-queued-reqs is 3.")
    }

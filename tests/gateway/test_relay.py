"""The relay, against stand-ins that write raw bytes and misbehave on cue."""

import asyncio
import gzip
import json
import random
import ssl
from unittest import mock

import aiohttp
import pytest
import trustme
from aiohttp import web

from tests.support.servers import eventually
from tests.support.stand_ins import (
    BODY,
    CHUNKED_HEAD,
    EVENTS,
    PATH,
    STREAM_HEAD,
    Gate,
    chunk,
    echo,
    gateway_for,
    raw_answer,
    send_raw,
)
from warmroute_cli.http_server import serving, url_of
from warmroute_core.errors import StartupError
from warmroute_core.overload.loop_lag import LoopLag
from warmroute_core.ports import bind
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.pipeline.apis import StreamMarkers
from warmroute_gateway.relay import upstream
from warmroute_gateway.relay.exchange import Outgoing, exchange
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.relay.sse import EventSplitter

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


@pytest.mark.parametrize(
    "wire",
    [
        CHUNKED_HEAD + chunk(EVENTS[:33]) + chunk(EVENTS[33:]) + b"0\r\nTrailing: 1\r\n\r\n",
        STREAM_HEAD + b"Connection: close\r\n\r\n" + EVENTS.replace(b"\n", b"\r\n") + b"data: end",
        STREAM_HEAD + b"Content-Length: %d\r\n\r\n" % len(EVENTS) + EVENTS,
        b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\nends at close",
        b"HTTP/1.1 103 Early\r\nLink: x\r\n\r\n" + CHUNKED_HEAD + chunk(EVENTS) + chunk(b""),
        b"HTTP/1.1 422 No\r\nContent-Type: text/html\r\nContent-Length: 2\r\n\r\nno",
        b"HTTP/1.1 204 No Content\r\n\r\n",
        CHUNKED_HEAD + chunk(b""),
        STREAM_HEAD + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(EVENTS, mtime=0),
    ],
    ids=range(9),
)
async def test_answer_equals_plain_aiohttps_however_it_is_split(servers, wire):
    rng = random.Random(0)

    async def answer(request):
        cuts = sorted(rng.choices(range(len(wire)), k=rng.choice([0, 1, 12])))
        pieces = [wire[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        return await raw_answer(*pieces)(request)

    stand_in = await servers.stand_in(answer)
    gateway = await servers.gateway([stand_in])
    direct = await stand_in.post(PATH, BODY)
    for _ in range(25):
        relayed = await gateway.post(PATH, BODY)
        assert (relayed.status, relayed.data) == (direct.status, direct.data)
        assert relayed.content_type == direct.content_type
    assert await gateway.admin.metric("warmroute_replica_requests_in_flight") == [0]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_splitter_gives_whole_events_as_soon_as_they_are_whole(newline):
    splitter, sent = EventSplitter(), []
    for byte in EVENTS.replace(b"\n", newline):
        sent.append(splitter.feed(bytes([byte])))
    events = [event + newline * 2 for event in EVENTS.split(b"\n\n")[:-1]]
    assert list(filter(None, sent)) == events


async def test_body_and_headers_go_on_untouched_but_for_this_hops(servers):
    gateway = await gateway_for(servers, echo)
    body = '{ "model":"tiny", "prompt": "\\u00e9", "unknown": [1.0, 1e2], "cache_salt": "s" }'
    headers = {
        "Authorization": "Bearer k",
        "Connection": "x-hop",
        "X-Hop": "1",
        "X-Request-Id": "7",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    }
    response = await gateway.post(PATH + "?a=%20b", data=body, headers=headers, compress="gzip")
    seen = json.loads(response.data)
    assert (seen["body"], seen["path"]) == (body, PATH + "?a=%20b")
    names = [name.lower() for name, _ in seen["headers"]]
    assert len(names) == len(set(names))
    assert not {
        "x-hop",
        "authorization",
        "connection",
        "content-encoding",
        "transfer-encoding",
    } & set(names)
    values = {name.lower(): value for name, value in seen["headers"]}
    assert (values["traceparent"], values["x-request-id"]) == (headers["traceparent"], "7")
    assert (response.headers["x-request-id"], response.headers["x-warmroute-replica"]) == (
        "7",
        "r0",
    )


async def test_large_body_goes_on_and_connections_are_kept(servers):
    gateway = await gateway_for(servers, echo)
    answers = [await gateway.complete("x" * size) for size in (10, 5_000_000, 10)]
    assert len(json.loads(answers[1]["body"])["prompt"]) == 5_000_000
    assert answers[0]["peer"] == answers[1]["peer"] == answers[2]["peer"]


async def test_engines_admin_routes_are_not_forwarded(servers):
    gateway = await gateway_for(servers, echo)
    assert (await gateway.post("/tokenize", BODY)).status == 200
    for path in ("/v1/load_lora_adapter", "/reset_prefix_cache", "/v1/kv_events", "/metrics"):
        assert (await gateway.post(path, BODY)).status == 404


async def test_http_1_0_client_gets_a_stream_with_no_chunks(servers):
    pieces = CHUNKED_HEAD, chunk(EVENTS[:50]), chunk(EVENTS[50:]), chunk(b"")
    reader, writer = await send_raw(await gateway_for(servers, raw_answer(*pieces)), "1.0")
    assert (await reader.read()).partition(b"\r\n\r\n")[2] == EVENTS
    writer.close()


async def test_slow_client_slows_the_replica_and_loses_nothing(servers):
    event, count, written, blocked = b"data: %b\n\n" % (b"x" * 2**16), 1024, 0, asyncio.Event()

    async def flood(request):
        nonlocal written
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(count):
            timer = asyncio.get_running_loop().call_later(0.3, blocked.set)
            await response.write(event)
            timer.cancel()
            written += 1
        blocked.set()
        return response

    reader, writer = await send_raw(await gateway_for(servers, flood), "1.0")
    await blocked.wait()
    assert written < count / 2
    assert (await reader.read()).partition(b"\r\n\r\n")[2] == event * count
    writer.close()


async def test_broken_stream_ends_with_an_error_event_and_no_half_event(servers):
    gateway = await gateway_for(servers, raw_answer(CHUNKED_HEAD, chunk(EVENTS + b'data: {"te')))
    *events, last = await gateway.stream(PATH, BODY)
    assert len(events) == 20
    assert last["error"]["code"] == 502


async def test_broken_compressed_stream_is_not_passed_off_as_whole(servers):
    head = CHUNKED_HEAD[:-2] + b"Content-Encoding: gzip\r\n\r\n"
    gateway = await gateway_for(servers, raw_answer(head, chunk(gzip.compress(EVENTS)[:40])))
    with pytest.raises(aiohttp.ClientPayloadError):
        await gateway.post(PATH, BODY)


@pytest.mark.parametrize(
    "wire",
    [b"", b"not HTTP\r\n\r\n", CHUNKED_HEAD, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"],
)
async def test_replica_that_fails_before_the_client_has_a_byte_is_passed_over(servers, wire):
    gateway = await gateway_for(servers, raw_answer(wire), echo)
    assert [(await gateway.complete("a"))["replica"] for _ in range(3)] == ["r1"] * 3
    alone = await gateway_for(servers, raw_answer(wire))
    assert (await alone.post(PATH, BODY)).status == 502
    assert await alone.admin.metric("warmroute_replica_requests_in_flight") == [0]


async def test_kept_alive_connection_that_the_replica_closes_costs_nothing(servers):
    used = []

    async def once_per_connection(request):
        if request.transport in used:
            return await raw_answer()(request)
        used.append(request.transport)
        return await echo(request)

    gateway = await gateway_for(servers, once_per_connection)
    for _ in range(3):
        await gateway.complete("a")
    assert len(used) == 3


async def test_request_that_crashes_replicas_is_not_offered_to_all(servers, monkeypatch):
    crashes = 0

    async def fragile(request):
        nonlocal crashes
        if b"crash" not in await request.read():
            return await echo(request)
        crashes += 1
        return await raw_answer()(request)

    gateway = await gateway_for(servers, *[fragile] * 4)
    for _ in range(4):  # so that each has a kept-alive connection
        await gateway.complete("a")
    refusal = mock.AsyncMock(side_effect=upstream.UnreachableError)
    monkeypatch.setattr(upstream.Upstream, "connect", refusal)
    assert (await gateway.post(PATH, BODY | {"prompt": "crash"})).status == 502
    assert crashes == 3


async def test_hundreds_of_open_streams_count_as_load_until_they_end(servers):
    gate = Gate(EVENTS)
    gateway = await gateway_for(servers, gate.answer)
    streams = asyncio.gather(*(gateway.post(PATH, BODY) for _ in range(200)))
    await eventually(lambda: len(gateway.endpoints[0].in_flight) == 200)
    gate.open()
    assert {response.data for response in await streams} == {EVENTS}
    assert await gateway.admin.metric("warmroute_replica_requests_in_flight") == [0]
    assert await gateway.admin.metric("warmroute_time_to_first_token_seconds_count") == [200]


async def test_replica_behind_tls_is_verified(servers, monkeypatch):
    authority = trustme.CA()
    server_side = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(server_side)
    app = web.Application()
    app.router.add_post("/base/x", echo)
    runner = web.AppRunner(app)
    await runner.setup()
    servers.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=server_side).start()
    url = f"https://localhost:{runner.addresses[0][1]}/base"

    with pytest.raises(upstream.UnreachableError, match="certificate"):
        await upstream.Upstream(url, GatewayConfig({}), LoopLag(), {}).connect()
    with authority.cert_pem.tempfile() as file:
        assert (await relay_once(url, upstream_ca_certs=file))["path"] == "/base/x"


async def test_replica_at_an_ipv6_address():
    try:
        claimed = bind("::1", 0, "--port")
    except StartupError:
        pytest.skip("this machine has no IPv6 loopback")
    app = web.Application()
    app.router.add_post("/x", echo)
    async with serving(app, claimed):
        seen = await relay_once(url_of(claimed))
        assert ["Host", url_of(claimed).removeprefix("http://")] in seen["headers"]


async def relay_once(url, **settings):
    replica = upstream.Upstream(url, GatewayConfig({}, **settings), LoopLag(), {})
    outgoing = Outgoing([replica.request_head("/x", "", 2), b"{}"], {}, 60, 60)
    response = await exchange(outgoing, replica, None, AnswerScanner(None, StreamMarkers()))
    replica.close()
    return json.loads(response.body)

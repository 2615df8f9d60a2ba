"""The client port's own HTTP server, on raw bytes. Where it can be, aiohttp's is the reference."""

import asyncio
import contextlib
import gc
import json
import random
import re
import weakref

import pytest
from aiohttp import web

from tests.support.servers import eventually
from tests.support.stand_ins import chunk
from warmroute_cli import http_protocol
from warmroute_cli.http_server import serving
from warmroute_core.errors import ApiError
from warmroute_core.http1.messages import HttpResponse
from warmroute_core.http1.parser import ChunkDecoder, RequestHead
from warmroute_core.http_service import HttpService
from warmroute_core.overload.manager import OverloadManager
from warmroute_core.ports import bind
from warmroute_core.uploads import read_body
from warmroute_core.web import Shutdown, new_application

LAST = b"GET /last HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
CHUNKED = b"Transfer-Encoding: chunked"
H2C = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk"


def head(*lines, start=b"POST / HTTP/1.1"):
    return b"\r\n".join([start, b"Host: x", *lines, b"", b""])


def post(body, *lines, **options):
    return head(b"Content-Length: %d" % len(body), *lines, **options) + body


async def described(request):
    if request.path == "/refused":
        raise ApiError("No.", status=401)
    if request.path == "/large":
        return bytes(2**20)
    if request.path == "/never":
        await asyncio.Event().wait()
    body = (await read_body(request)).decode()
    return json.dumps([request.method, request.path, request.headers.get("x"), body]).encode()


@pytest.fixture
async def start():
    async def ours(request):
        return HttpResponse(body=await described(request))

    async def aiohttps(request):
        return web.Response(body=await described(request))

    async with contextlib.AsyncExitStack() as stack:

        async def start(*, is_reference=False):
            app = HttpService(ours, OverloadManager(), Shutdown())
            if is_reference:
                (app := new_application()).router.add_route("*", "/{path:.*}", aiohttps)
            address = (claimed := bind("127.0.0.1", 0, "--port")).getsockname()
            server = await stack.enter_async_context(serving(app, claimed))

            async def connect(data):
                reader, writer = await asyncio.open_connection(*address)
                stack.callback(writer.transport.abort)
                writer.write(data)
                return reader, writer

            return connect, server.server.connections

        yield start


async def answers(connect, wire):
    """The status of each, and its body if it is a 200, until the server closes."""
    reader, _ = await connect(wire)
    parts = re.split(rb"(?s)HTTP/1\.[01] (\d+) .*?\r\n\r\n", await reader.read())
    assert not parts[0]
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return [(int(status), body if status == b"200" else None) for status, body in pairs]


SERVED = {
    "pipelined": b"".join(post(b"%d" % number) for number in range(100)),
    "a request as a body": post(LAST),
    "chunks": head(CHUNKED) + b"1;a=b\r\n{\r\n" + chunk(b"\r\n\r\n" + LAST) + chunk(b""),
    "no body": head(),
    "HEAD": head(start=b"HEAD / HTTP/1.1"),
    "HTTP/1.0, kept alive": post(b"a", b"Connection: keep-alive", start=b"POST / HTTP/1.0"),
    "an offer of a WebSocket": post(b"a", b"Connection: upgrade", b"Upgrade: websocket"),
    "100-continue": post(b"a", b"Expect: 100-Continue"),
    "another expectation": post(b"a", b"Expect: more"),
    "a blank line after a body": post(b"a") + b"\r\n",
    "an escaped path": head(start=b"GET /a%20b/%C3%A9?c=%20#d HTTP/1.1"),
    "an absolute URL": head(start=b"GET http://elsewhere/a?b HTTP/1.1"),
    "a header twice": head("X: é".encode(), b"X: b", b"Empty:"),
    "the longest header": head(b"X: " + b"a" * 32_767),
    "the most headers": head(*[b"A: b"] * 127),
    "a refusal, with its body unread": post(LAST * 20_000, start=b"POST /refused HTTP/1.1"),
}


@pytest.mark.parametrize("name", SERVED)
async def test_request_is_answered_as_by_aiohttp_and_so_is_the_next(start, name):
    (ours, _), (reference, _) = await start(), await start(is_reference=True)
    found = await answers(ours, SERVED[name] + LAST)
    assert found == await answers(reference, SERVED[name] + LAST)
    assert b"/last" in found[-1][1]


MISREAD_BY_AIOHTTP = {
    "a trailer": head(CHUNKED) + chunk(LAST) + b"0\r\nX: 1\r\n\r\n",
    "an offer of h2c": post(LAST, *H2C),
    "an offer of h2c, in chunks": head(*H2C, CHUNKED) + chunk(LAST) + chunk(b""),
    "leading zeros": head(b"Content-Length: %b%d" % (b"0" * 5000, len(LAST))) + LAST,
}


@pytest.mark.parametrize("name", MISREAD_BY_AIOHTTP)
async def test_unusual_request_is_read_as_the_plain_one_is(start, name):
    connect, _ = await start()
    found = await answers(connect, MISREAD_BY_AIOHTTP[name] + LAST)
    assert found == await answers(connect, post(LAST) + LAST)
    assert len(found) == 2


REFUSED = {
    "two framings": (post(b"0\r\n\r\n", CHUNKED), 400),
    "two framings, with an offer": (head(*H2C, CHUNKED, b"Content-Length: 5") + chunk(b""), 400),
    "two lengths": (post(b"a", b"Content-Length: 1"), 400),
    "two hosts": (head(b"Host: y"), 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "a signed length": (head(b"Content-Length: +1") + b"a", 400),
    "a list of lengths": (head(b"Content-Length: 1, 1") + b"a", 400),
    "an empty length": (head(b"Content-Length:"), 400),
    "a length past 64 bits": (head(b"Content-Length: 1" + b"0" * 20), 400),
    "another coding": (head(b"Transfer-Encoding: chunked, gzip") + chunk(b""), 400),
    "another coding, with an offer": (head(*H2C, b"Transfer-Encoding: xchunked"), 400),
    "chunked twice": (head(CHUNKED, CHUNKED) + chunk(b""), 400),
    "a space before the colon": (head(b"Content-Length : 1") + b"a", 400),
    "a folded line": (head(b"X: a", b" " + CHUNKED), 400),
    "a bare LF": (head(b"X: a\n" + CHUNKED), 400),
    "a bare CR": (head(b"X: a\r" + CHUNKED), 400),
    "a head that ends with a bare LF": (b"GET / HTTP/1.1\r\nHost: x\r\n\n", 400),
    "HTTP/0.9": (b"GET /\n\r\n", 400),
    "a bare LF in a chunk's line": (head(CHUNKED) + b"1;\na\r\n" + chunk(b""), 400),
    "a chunk that is too long": (head(CHUNKED) + b"1\r\nab\r\n" + chunk(b""), 400),
    "chunks that end with a bare LF": (head(CHUNKED) + b"0\r\n\n", 400),
    "TLS": (b"\x16\x03\x01\x02\x00\x01", 400),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    "a long header": (head(b"X: " + b"a" * 32_769), 431),
    "a long URL": (head(start=b"GET /%b HTTP/1.1" % (b"a" * 32_768)), 431),
    "many headers": (head(*[b"A: b"] * 128), 431),
}


@pytest.mark.parametrize("name", REFUSED)
async def test_doubtful_request_is_refused_in_its_turn_and_nothing_after_it_is_read(start, name):
    (connect, _), (wire, status) = await start(), REFUSED[name]
    found = await answers(connect, post(b"a") + wire + LAST)
    assert [each for each, _ in found] == [200, status]


@pytest.mark.parametrize(
    "wire",
    [
        post(b"a", start=b"POST / HTTP/1.0"),
        post(b"a", b"Connection: close"),
        head(CHUNKED, b"Connection: keep-alive", start=b"POST / HTTP/1.0") + chunk(b""),
    ],
)
async def test_connection_that_is_not_kept_alive_has_one_answer(start, wire):
    connect, _ = await start()
    assert [status for status, _ in await answers(connect, wire + LAST)] == [200]


def test_head_and_chunks_end_in_the_same_place_however_they_are_split():
    rng, body = random.Random(0), b"\r\n\r\n0\r\n\r\n\n"
    for _ in range(2000):
        trailer = rng.choice([b"", b"X: 1\r\n"])
        wire = (
            b"\r\n" + head(CHUNKED) + chunk(body[:2]) + chunk(body[2:]) + b"0\r\n%b\r\n" % trailer
        )
        wire += LAST
        cuts = sorted(rng.sample(range(len(wire)), k=rng.choice([1, 5, 60])))
        pieces = (wire[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        parsed, decoder, read = RequestHead(), ChunkDecoder(), b""
        while not parsed.is_complete:
            data = parsed.feed(next(pieces))
        while True:
            piece, rest = decoder.feed(data)
            read += piece
            if rest is not None:
                break
            data = next(pieces)
        assert parsed.header_lines == [("host", "x"), ("transfer-encoding", "chunked")]
        assert (read, rest + b"".join(pieces)) == (body, LAST)


async def test_client_that_expects_100_gets_it_before_it_sends_its_body(start):
    connect, _ = await start()
    reader, writer = await connect(head(b"Content-Length: 4", b"Expect: 100-continue"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"body" + LAST)
    assert b'"body"' in await reader.read()


async def test_refused_body_is_not_waited_for_for_ever(start, monkeypatch):
    monkeypatch.setattr(http_protocol, "LINGER_S", 0.05)
    connect, _ = await start()
    wire = head(b"Content-Length: 9", start=b"POST /refused HTTP/1.1")
    assert await answers(connect, wire) == [(401, None)]


@pytest.mark.parametrize(
    "wire",
    [
        post(bytes(2**25), start=b"POST /never HTTP/1.1"),
        head(start=b"GET /large HTTP/1.1") * 2**20,
    ],
    ids=["a body that is not being read", "requests whose answers are not being read"],
)
async def test_client_that_runs_ahead_is_left_to_wait(start, wire):
    connect, connections = await start()
    _, writer = await connect(wire)
    await eventually(lambda: any(not each.socket_transport.is_reading() for each in connections))
    await asyncio.sleep(0.05)
    [connection] = connections
    assert writer.transport.get_write_buffer_size() > len(wire) / 2
    assert connection.socket_transport.get_write_buffer_size() < 2**21


@pytest.mark.parametrize(
    "wire", [b"GET / HT", head(start=b"GET /never HTTP/1.1"), post(b"ab")[:-1]]
)
async def test_client_that_leaves_is_freed_with_no_cycle_collector(start, wire):
    connect, connections = await start()
    _, writer = await connect(post(b"a") + wire)
    await eventually(lambda: any(each.has_been_served for each in connections))
    left = weakref.WeakSet(connections)
    gc.disable()
    try:
        writer.close()
        await eventually(lambda: not left, timeout_s=5)
    finally:
        gc.enable()

import asyncio
import contextlib
import resource
import socket

import aiohttp
import pytest
from aiohttp import web

from tests.support.servers import eventually
from warmroute_cli import connections
from warmroute_cli.connections import ConnectionLimits
from warmroute_cli.http_server import serving
from warmroute_core.errors import ApiError
from warmroute_core.http1.messages import HttpResponse
from warmroute_core.http_service import HttpService
from warmroute_core.overload.manager import OverloadManager
from warmroute_core.ports import bind
from warmroute_core.web import Shutdown, new_application, read_object

HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"


@pytest.fixture(params=["aiohttp", "own"])
async def start(monkeypatch, request):
    """A server with files for four requests, whose POSTs last until `may_end` is set."""
    monkeypatch.setattr(connections, "SWEEP_INTERVAL_S", 0.02)
    may_end, app = asyncio.Event(), new_application()

    async def answer(request):
        if request.method == "POST":
            await read_object(request)
            await may_end.wait()
        return web.Response(text="done")

    async def handle(request):
        if request.path != "/":
            raise ApiError("Not here.", status=404)
        return HttpResponse(body=(await answer(request)).body)

    async def echo(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            await socket.send_bytes(message.data)
        return socket

    app.router.add_route("*", "/", answer)
    app.router.add_get("/echo", echo)
    if request.param == "own":
        app = HttpService(handle, OverloadManager(), Shutdown())
    async with contextlib.AsyncExitStack() as stack:

        async def start(**options):
            address = (claimed := bind("127.0.0.1", 0, "--port")).getsockname()
            served = serving(app, claimed, lambda: ConnectionLimits(8, 4), **options)
            acceptor = (await stack.enter_async_context(served)).server

            async def connect(data):
                reader, writer = await asyncio.open_connection(*address)
                stack.callback(writer.close)
                writer.write(data)
                return reader

            return connect, acceptor, may_end, f"http://127.0.0.1:{address[1]}"

        yield start


@pytest.mark.parametrize("sent", [b"P", b"POST / HTTP/1.1\r\nHost: x\r\n"])
async def test_head_that_never_ends_is_timed_out(start, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.05)
    connect, *_ = await start()
    answer = await (await connect(sent)).read()
    assert answer.startswith(b"HTTP/1.1 408") and b"head did not arrive within 0.05 s" in answer


async def test_idle_connection_is_closed_but_not_one_that_waits_for_its_answer(start):
    connect, _, may_end, _ = await start(keep_alive_s=0.05)
    waiting = await connect(HEAD + b"{}")
    assert (await (await connect(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")).read()).endswith(b"done")
    may_end.set()
    assert (await waiting.read()).endswith(b"done")


@pytest.mark.parametrize("sent", [b"POST /", HEAD, HEAD + b"{"])
async def test_connections_with_no_whole_request_make_way_for_a_client(start, sent):
    connect, acceptor, may_end, url = await start()
    waiting = await connect(HEAD + b"{}")
    for _ in range(20):
        await connect(sent)
    async with aiohttp.ClientSession() as http, http.get(url) as response:
        assert (response.status, len(acceptor.connections) <= 8) == (200, True)
    may_end.set()
    assert await waiting.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_large_heads_share_a_budget_in_which_no_body_counts(start, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_BUDGET_BYTES", 2**20)
    connect, _, may_end, _ = await start()
    may_end.set()
    opening, line = b"POST / HTTP/1.1\r\nHost: x\r\n", b"X: " + b"a" * 30_000 + b"\r\n"
    unfinished = [await connect(opening + 30 * line) for _ in range(4)]
    answers = [asyncio.create_task(each.read()) for each in unfinished]
    await eventually(lambda: sum(each.done() for each in answers) >= 3)

    body = b"{}".ljust(2**22)
    whole = opening + 14 * line + b"Content-Length: %d\r\n\r\n" % len(body) + body
    reader = await connect(5 * whole)
    for _ in range(5):
        assert (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")
    ends = await asyncio.gather(*answers, return_exceptions=True)
    assert all(isinstance(each, OSError) or b"no room for headers" in each for each in ends)


@pytest.mark.parametrize("start", ["aiohttp"], indirect=True)
async def test_websocket_is_not_timed_out_or_evicted_or_taken_for_a_head(start, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_BUDGET_BYTES", 2**16)
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.2)
    connect, _, _, url = await start(keep_alive_s=0.05)
    async with aiohttp.ClientSession() as http, http.ws_connect(f"{url}/echo") as socket:
        for stranger in [await connect(b"POST /") for _ in range(10)]:
            assert (await stranger.read()).startswith(b"HTTP/1.1 408")
        for _ in range(4):
            await socket.send_bytes(bytes(2**16))
            assert await socket.receive_bytes() == bytes(2**16)


async def test_body_that_follows_its_refusal_is_not_taken_for_a_head(start, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.2)
    *_, url = await start(keep_alive_s=0.5)
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    with contextlib.closing(writer):
        writer.write(HEAD.replace(b"/", b"/absent", 1))
        assert (await reader.readline()).startswith(b"HTTP/1.1 404")
        writer.write(b"{}")
        assert b"HTTP/1.1" not in await reader.read()


async def test_requests_past_the_files_are_refused_and_a_probe_is_answered(start):
    connect, _, may_end, url = await start()
    readers = [await connect(HEAD + b"{}") for _ in range(30)]
    statuses = [asyncio.create_task(each.readuntil(b"\r\n\r\n")) for each in readers]
    await eventually(lambda: sum(each.done() for each in statuses) == 26)
    async with aiohttp.ClientSession() as http, http.get(url) as response:
        assert response.status == 200
    may_end.set()
    heads = await asyncio.gather(*statuses)
    assert sorted(each[9:12] for each in heads) == [b"200"] * 4 + [b"429"] * 26
    assert sum(b"Retry-After: 1" in each for each in heads) == 26


async def test_those_that_share_a_socket_share_a_burst_of_connections():
    claimed, app = bind("127.0.0.1", 0, "--port"), HttpService(None, OverloadManager(), Shutdown())
    async with contextlib.AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(serving(app, each, is_shared=True))
            for each in (claimed, claimed.dup())
        ]
        for _ in range(32):
            stack.enter_context(socket.create_connection(claimed.getsockname())).send(b"P")
        await eventually(lambda: sum(len(each.server.connections) for each in servers) == 32)
        assert min(len(each.server.connections) for each in servers) >= 12


@pytest.mark.parametrize(("files", "replicas"), [(1024, 2), (1024, 30), (65536, 1000)])
def test_gateway_keeps_files_for_its_replicas_and_its_admin_port(monkeypatch, files, replicas):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    own, admin = connections.server_limits(relays_to=replicas), connections.admin_limits()
    assert 0.39 * files < own.requests < own.connections
    assert own.connections + own.requests + admin.connections + 3 * replicas < files - 32

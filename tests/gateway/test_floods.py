"""What `benchmarks/stalls.py` shows by time, these hold by counts."""

import asyncio
import gc
import gzip
import json
import threading
import tracemalloc
from collections import Counter

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import error_of, eventually, has_metric
from tests.support.stand_ins import EVENTS, PATH, Gate, echo, failing
from warmroute_core import bodies
from warmroute_core.overload.pacer import TURN_BYTES
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.prompts.word_cache import WordCache
from warmroute_gateway.relay import upstream

pytestmark = pytest.mark.usefixtures("hurried")

MIB, CHAT, CONTEXT = 2**20, "/v1/chat/completions", 20_000


async def accept(request):
    async for _ in request.content.iter_any():
        pass
    return web.json_response({})


@pytest.fixture
def start(servers, llama, config):
    """A gateway with a tokenizer. With tenants, it is the client of the one named `a`."""

    async def start(*answers, limits=None, **own_tenants):
        entry = {"id": "tiny", "root": llama, "owned_by": "vllm", "max_model_len": CONTEXT}
        pages = {"/v1/models": {"data": [entry]}}
        replicas = [await servers.stand_in(each, pages=pages) for each in answers or [accept]]
        keys = {"tenants": tenants(**own_tenants)} if own_tenants else {}
        gateway = await servers.gateway(replicas, **config.write(limits=limits or {}, **keys))
        await has_metric(gateway, "routing_by_text", 0)
        gateway.headers = gateway.with_key("a-key").headers if own_tenants else None
        return gateway

    return start


@pytest.fixture
async def work(monkeypatch):
    """Bytes parsed, rendered and tokenised: by kind, and by turn for those on the loop."""
    by_kind, by_turn, turn = Counter(), Counter(), 0

    def count(owner, name, kind, size_of):
        real = getattr(owner, name)

        def counted(*arguments, **options):
            result = real(*arguments, **options)
            by_kind[kind] += (size := size_of(arguments[-1], result))
            by_turn[turn] += size * (threading.current_thread() is threading.main_thread())
            return result

        monkeypatch.setattr(owner, name, counted)

    async def count_turns():
        nonlocal turn
        while True:
            await asyncio.sleep(0)
            turn += 1

    count(bodies, "_decode", "parsed", lambda raw, _: len(raw))
    count(Tokenizer, "render", "rendered", lambda _, text: len(text))
    count(Tokenizer, "encode_each", "tokenised", lambda texts, _: sum(map(len, texts)))
    count(WordCache, "encode", "tokenised", lambda text, _: len(text))
    counting = asyncio.create_task(count_turns())
    yield by_kind, by_turn
    counting.cancel()


async def test_burst_is_read_a_little_in_each_turn(start, work):
    gateway, (by_kind, by_turn) = await start(), work
    prompts = [tiny.words(1000, seed) for seed in range(150)]
    answers = await asyncio.gather(*(gateway.post(PATH, {"prompt": each}) for each in prompts))
    assert {each.status for each in answers} == {200}
    assert by_kind["parsed"] > 8 * TURN_BYTES
    assert max(by_turn.values()) < 3 * TURN_BYTES


async def test_late_gateway_estimates_new_text_and_still_finds_what_it_has_seen(
    start, work, monkeypatch
):
    gateway, seen = await start(accept, accept), tiny.words(3000, seed=0)
    first = await gateway.complete(seen)
    monkeypatch.setattr("warmroute_core.overload.manager.LATE_S", -1)
    work[0].clear()
    again = await gateway.complete(f"{seen} {tiny.words(3000, seed=1)}")
    assert (again["replica"], work[0]["tokenised"]) == (first["replica"], 0)
    assert again["predicted"] > 2000
    await has_metric(gateway, "overload_actions_total", 1, action="estimated")


@pytest.mark.parametrize("piece", ["word after ", "x", "<|im_end|>", "字"])
async def test_prompt_is_tokenised_only_until_it_cannot_fit(start, work, monkeypatch, piece):
    gateway, (by_kind, _) = await start(), work
    for model in gateway.fleet.catalog.models.values():  # or its length alone would tell
        monkeypatch.setattr(model.reader.hasher.tokenizer, "longest_token_chars", 1000)
    assert (await gateway.post(PATH, {"prompt": piece * (MIB // len(piece))})).status == 200
    assert 0 < by_kind["tokenised"] < MIB // 2


def chat_of(contents):
    return json.dumps({"messages": [{"role": "user", "content": c} for c in contents]}).encode()


HEAVY = {
    "messages": lambda: chat_of(["a"] * 100_000),
    "markers": lambda: chat_of(["<|im_end|>" * 10**6]),
    "parts": lambda: chat_of([[{"type": "text", "text": "a"}] * 200_000]),
    "tools": lambda: json.dumps({"messages": [], "tools": [{"a": {}}] * 100_000}).encode(),
}


@pytest.mark.parametrize("kind", HEAVY)
async def test_heavy_body_is_not_parsed_on_the_loop_and_goes_on_whole(start, work, kind):
    gateway, raw, (by_kind, _) = await start(echo), HEAVY[kind](), work
    response = await gateway.post(CHAT, data=memoryview(raw))
    assert json.loads(response.data)["body"].encode() == raw
    assert by_kind["parsed"] == 0


async def test_long_chat_is_rendered_off_the_loop(start, work):
    gateway, (by_kind, by_turn) = await start(), work
    assert (await gateway.post(CHAT, data=chat_of(["a"] * 5000))).status == 200
    assert by_turn.total() - by_kind["parsed"] < by_kind["rendered"] / 4


@pytest.mark.parametrize("place", ["parameters", "arguments", "arguments as text"])
@pytest.mark.parametrize("values", [100, 50_000])
async def test_one_large_tool_or_call_is_rendered_off_the_loop(start, monkeypatch, place, values):
    gateway, tree, threads = await start(), {"enum": [1] * values}, []
    function = {"name": "f", place.split()[0]: json.dumps(tree) if "text" in place else tree}
    listed = [{"id": "1", "type": "function", "function": function}]
    tools, calls = (listed, None) if place == "parameters" else (None, listed)

    def render(*_):
        threads.append(threading.current_thread())
        return "a"

    monkeypatch.setattr(Tokenizer, "render", render)
    await gateway.chat([{"role": "assistant", "tool_calls": calls}], tools=tools)
    assert [each is threading.main_thread() for each in threads] == [values == 100]


@pytest.mark.parametrize(
    "hidden", [{"kv_transfer_params": {"a": 1}}, {"vllm_xargs": {"prefix_lm_len": 1}}]
)
async def test_tenant_hides_neither_a_steering_field_nor_its_salt_in_a_heavy_body(start, hidden):
    gateway, heap = await start(echo, a={}), {f"f{n}": [] for n in range(40_000)}
    nested = {name: heap | value for name, value in hidden.items()}
    assert (await gateway.post(PATH, {"prompt": "a"} | heap | nested)).status == 403
    light, heavy = [
        json.loads((await gateway.ask(PATH, {"prompt": "a"} | more | {"cache_salt": "s"}))["body"])
        for more in ({}, heap)
    ]
    assert heavy == light | heap and heavy["cache_salt"] != "s"


async def test_compressed_bodies_wait_for_room_and_are_all_served(start):
    open_now, most = 0, 0

    async def answer(request):
        nonlocal open_now, most
        most = max(most, open_now := open_now + 1)
        await accept(request)
        await asyncio.sleep(0.2)
        open_now -= 1
        return web.json_response({})

    gateway = await start(answer, limits={"bodies_mib": 10})
    packed = gzip.compress(json.dumps({"prompt": "a", "more": "a" * 3 * MIB}).encode())
    options = {"data": packed, "headers": {"Content-Encoding": "gzip"}}
    answers = await asyncio.gather(*(gateway.post(PATH, **options) for _ in range(8)))
    assert ({each.status for each in answers}, most <= 3) == ({200}, True)
    await has_metric(gateway, "body_bytes", 0)


@pytest.mark.parametrize("kept", [0.1, 0.9])
async def test_compressed_body_that_is_cut_short_is_refused(start, kept):
    gateway = await start()
    packed = gzip.compress(json.dumps({"prompt": tiny.words(2000, seed=0)}).encode())
    options = {"data": packed[: int(kept * len(packed))], "headers": {"Content-Encoding": "gzip"}}
    status, message = error_of(await gateway.post(PATH, **options))
    assert (status, "cut off once inflated" in message) == (400, True)


async def streamed(request):
    await accept(request)
    return web.Response(body=EVENTS, content_type="text/event-stream")


async def hang_up(request):
    await accept(request)
    request.transport.abort()
    return web.Response()


@pytest.mark.parametrize("answer", [accept, streamed, hang_up, failing(400), failing(500)])
async def test_finished_request_frees_its_body_with_no_cycle_collector(start, answer):
    async def answer_and_forget(request):
        await accept(request)
        return await answer(request)

    gateway = await start(answer_and_forget, a={})
    image = {"type": "image_url", "image_url": {"url": "data:," + "a" * 3 * MIB}}
    raw = chat_of([[image]])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            await gateway.post(CHAT, data=memoryview(raw))
        await eventually(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB, timeout_s=5)
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_tenant_that_loops_compressed_prompts_is_refused_before_they_are_parsed(start, work):
    gateway, (by_kind, _) = await start(failing(400), a={"tokens_per_minute": 1000}), work
    packed = gzip.compress(json.dumps({"prompt": "word " * 200_000}).encode())
    options = {"data": packed, "headers": gateway.headers | {"Content-Encoding": "gzip"}}
    statuses = []
    for _ in range(4):
        statuses.append((await gateway.post(PATH, **options)).status)
        await asyncio.sleep(0.1)  # so that its bucket has room for a token
    assert (statuses, by_kind["parsed"] < 1.5 * MIB) == ([400] + [429] * 3, True)


async def test_tenant_that_gives_up_on_an_image_pays_for_its_tokens_and_not_its_bytes(start):
    gateway = await start((gate := Gate()).answer, a={"tokens_per_minute": 10_000})
    raw = chat_of([[{"type": "image_url", "image_url": {"url": "data:," + "a" * (MIB // 2)}}]])
    abandoned = asyncio.create_task(gateway.post(CHAT, data=raw))
    await eventually(lambda: gate.waiting)
    abandoned.cancel()
    await has_metric(gateway, "requests_total", 1, status="499")
    gate.open()
    assert (await gateway.post(CHAT, data=raw)).status == 200


async def test_tenant_that_loops_overlong_prompts_is_refused_before_they_are_read(start, work):
    gateway, (by_kind, _) = await start(failing(400), a={"tokens_per_minute": 1000}, b={}), work
    body = {"prompt": "word " * 200_000}
    statuses = [(await gateway.post(PATH, body)).status for _ in range(6)]
    assert (statuses, by_kind["parsed"] < 1.5 * MIB) == ([400] + [429] * 5, True)
    assert (await gateway.with_key("b-key").post(PATH, body)).status == 400


async def test_connection_that_times_out_ejects_no_replica_that_serves_others(start, monkeypatch):
    gateway, connect, may_fail = await start(), upstream.Upstream.connect, asyncio.Event()
    [replica], ejections = gateway.replicas, []

    async def connect_slowly(_):
        monkeypatch.setattr(upstream.Upstream, "connect", connect)
        await may_fail.wait()
        raise upstream.ConnectTimeoutError("it does not accept connections")

    monkeypatch.setattr(upstream.Upstream, "connect", connect_slowly)
    monkeypatch.setattr(replica, "mark_unreachable", ejections.append)
    slow = asyncio.create_task(gateway.post(PATH, {"prompt": "a"}))
    await eventually(lambda: upstream.Upstream.connect is connect)
    await gateway.complete("b")
    may_fail.set()
    assert ((await slow).status, ejections) == (200, [])


async def test_series_of_a_tenant_go_with_it(start, config):
    gateway = await start(a={}, b={})

    async def named():
        page = (await gateway.admin.get("/metrics")).data
        return [name for name in "ab" if f'tenant="{name}"'.encode() in page]

    for name in "ab":
        await gateway.with_key(f"{name}-key").complete("Hello")
    assert await named() == ["a", "b"]
    config.write(tenants=tenants(b={}))
    await eventually(lambda: "a" not in gateway.file.settings.tenants)
    assert await named() == ["b"]


async def test_two_tenants_with_one_request_id_are_each_explained(start):
    gateway = await start(a={}, b={})
    for name in "ab":
        headers = {"Authorization": f"Bearer {name}-key", "x-request-id": "same"}
        await gateway.post(PATH, {"prompt": "Hello"}, headers=headers)
    pages = [await gateway.admin.get(f"/explain/same{q}") for q in ("", "?tenant=a", "?tenant=c")]
    latest, chosen = (json.loads(each.data) for each in pages[:2])
    assert (latest["tenant"], latest["other_tenants"]) == ("b", ["a"])
    assert (chosen["tenant"], chosen["other_tenants"], pages[2].status) == ("a", ["b"], 404)

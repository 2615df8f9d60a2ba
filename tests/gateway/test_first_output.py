"""Only output ends failover and stops the clock, and a client gets every field that it would."""

import asyncio
import json

import pytest

from tests.support.servers import error_of, eventually
from tests.support.stand_ins import CHUNKED_HEAD, STREAM_HEAD, chunk, gateway_for, raw_answer

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODY = {"model": "tiny", "messages": [{"role": "user", "content": "a " * 99}], "stream": True}
BODY |= {"input": "a " * 99, "max_tokens": 5}
DONE = b"data: [DONE]\n\n"


def event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def delta(finish_reason=None, **fields):
    return event({"id": "a", "choices": [{"delta": fields, "finish_reason": finish_reason}]})


ROLE = delta(role="assistant", content="")
START = event({"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 9}}})
CREATED = event({"type": "response.created", "response": {"id": "r"}})
ANSWERS = {
    CHAT: delta(content="hi") + DONE,
    MESSAGES: event({"type": "content_block_delta"}) + event({"type": "message_stop"}),
    RESPONSES: event({"type": "response.output_text.delta"})
    + event({"type": "response.completed"}),
}
OPENINGS = [
    (CHAT, b": ping\n\n"),
    (CHAT, b":\r\n\r\n\n\n"),
    (CHAT, ROLE),
    (CHAT, event({"choices": [], "prompt_filter_results": []})),
    (CHAT, event({"choices": [{"delta": {"content": None}}], "prompt_progress": {"total": 9}})),
    (CHAT, event({"id": "a", "choices": None})),
    (MESSAGES, event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": ""}})),
    (RESPONSES, CREATED + event({"type": "response.output_text.delta", "delta": ""})),
    (MESSAGES, START + event({"type": "content_block_start"}) + event({"type": "ping"})),
    (RESPONSES, CREATED + event({"type": "response.output_item.added"})),
]


def whole(*events):
    return raw_answer(CHUNKED_HEAD, *map(chunk, events), chunk(b""))


def endlessly(opening, until=None, then=b""):
    async def answer(request):
        await request.read()
        request.transport.write(CHUNKED_HEAD)
        while not (until and until.is_set()):
            request.transport.write(chunk(opening))
            await asyncio.sleep(0.01)
        return await raw_answer(*filter(None, [then and chunk(then) + chunk(b"")]))(request)

    return answer


@pytest.mark.parametrize(("path", "opening"), OPENINGS)
@pytest.mark.parametrize("fault", ["dies", "ends", "closes", "repeats itself"])
async def test_stream_with_no_output_yet_fails_over(servers, config, path, opening, fault):
    broken = {
        "dies": raw_answer(CHUNKED_HEAD, chunk(opening)),
        "ends": whole(opening),
        "closes": raw_answer(STREAM_HEAD + b"\r\n", opening),
        "repeats itself": endlessly(opening),
    }[fault]
    settings = config.write(limits={"first_token_s": 0.5})
    gateway = await gateway_for(servers, broken, whole(opening, ANSWERS[path]), **settings)
    response = await gateway.post(path, BODY)
    assert (response.headers["x-warmroute-replica"], response.data) == (
        "r1",
        opening + ANSWERS[path],
    )


@pytest.mark.parametrize("opening", [b"", ROLE])
async def test_stream_that_ends_within_its_first_output_fails_over(servers, opening):
    broken = raw_answer(STREAM_HEAD + b"\r\n", opening + ANSWERS[CHAT][:30])
    gateway = await gateway_for(servers, broken, whole(ROLE, ANSWERS[CHAT]))
    assert (await gateway.post(CHAT, BODY)).data == ROLE + ANSWERS[CHAT]


@pytest.mark.parametrize(("path", "opening"), OPENINGS)
async def test_prefill_lasts_until_the_first_output(servers, path, opening):
    output, seen = asyncio.Event(), []

    async def answer(request):
        seen.append(request)
        return await endlessly(opening, output, ANSWERS[path])(request)

    gateway = await gateway_for(servers, answer)
    response = asyncio.create_task(gateway.post(path, BODY))
    await eventually(lambda: seen)
    await asyncio.sleep(0.05)
    assert len(gateway.endpoints[0].prefills.queue) == 1
    output.set()
    assert (await response).data.endswith(opening + ANSWERS[path])
    assert await gateway.admin.metric("warmroute_time_to_first_token_seconds_count") == [1]


@pytest.mark.parametrize(
    "output",
    [
        delta(reasoning_content="Hm"),
        delta(tool_calls=[{"index": 0}]),
        delta("length"),
        event({"choices": [{"text": "", "token_ids": [7]}]}),
        b"data: not JSON\n\n",
    ],
)
async def test_any_kind_of_output_ends_failover(servers, output):
    gateway = await gateway_for(servers, raw_answer(CHUNKED_HEAD, chunk(output)), whole(DONE))
    data = (await gateway.post(CHAT, BODY)).data
    assert data.startswith(output)
    assert b"broke off its answer" in data


async def test_long_wait_is_kept_alive_with_comments_and_can_still_fail_over(servers, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.relay.exchange.KEEP_ALIVE_AFTER_S", 0)
    dies = asyncio.Event()
    gateway = await gateway_for(servers, endlessly(ROLE, dies), whole(ROLE + ANSWERS[CHAT]))
    async with servers.http.post(gateway.url + CHAT, json=BODY) as response:
        assert await response.content.readline() == b":\n"
        dies.set()
        assert (await response.read()).lstrip(b":\n") == ROLE + ANSWERS[CHAT]


async def test_comments_do_not_keep_a_stalled_stream_alive(servers, config):
    async def answer(request):
        request.transport.write(CHUNKED_HEAD + chunk(delta(content="a")))
        while True:
            request.transport.write(chunk(b": ping\n\n"))
            await asyncio.sleep(0.01)

    gateway = await gateway_for(servers, answer, **config.write(limits={"next_token_s": 0.1}))
    assert b"for 0.1 s" in (await gateway.post(CHAT, BODY)).data


TOO_LONG = {"message": "The input (4096 tokens) is too long", "code": 400}


@pytest.mark.parametrize(
    ("path", "refusal"),
    [
        (CHAT, ROLE + event({"error": TOO_LONG}) + DONE),
        (CHAT, b": ping\n\n" + event({"object": "error"} | TOO_LONG) + DONE),
        (CHAT, b"error: %b\n\n" % json.dumps(TOO_LONG).encode()),
        (MESSAGES, START + event({"type": "error", "error": {"type": "invalid_request_error"}})),
        (RESPONSES, CREATED + event({"type": "response.failed", "response": {"error": TOO_LONG}})),
    ],
)
async def test_refusal_under_status_200_is_passed_on_and_is_no_prompt(servers, path, refusal):
    gateway = await gateway_for(servers, whole(refusal), whole(ANSWERS[path]))
    assert (await gateway.post(path, BODY)).data == refusal
    assert sum(await gateway.admin.metric("warmroute_prompt_tokens_total")) == 0
    assert await gateway.admin.metric("warmroute_time_to_first_token_seconds_count") == [0]
    assert len(gateway.endpoints[0].index.tree) == 0


@pytest.mark.parametrize(
    ("path", "failure"),
    [
        (CHAT, ROLE + event({"error": "out of memory"})),
        (MESSAGES, START + event({"type": "error", "error": {"type": "overloaded_error"}})),
        (RESPONSES, CREATED + event({"type": "error", "code": "server_error"})),
    ],
)
async def test_failure_under_status_200_is_tried_elsewhere(servers, path, failure):
    gateway = await gateway_for(servers, whole(failure), whole(ANSWERS[path]))
    assert (await gateway.post(path, BODY)).data == ANSWERS[path]


async def test_no_output_anywhere_is_an_error_with_a_status(servers):
    gateway = await gateway_for(servers, whole(b": ping\n\n"))
    status, message = error_of(await gateway.post(CHAT, BODY))
    assert (status, "before any output" in message) == (502, True)


@pytest.mark.parametrize("size", [1, 50, 10_000])
@pytest.mark.parametrize(
    "extras",
    [{"timings": {"cache_n": 3}}, {"system_fingerprint": "b1", "metrics": [1.5]}, {}],
)
async def test_fields_of_the_last_event_reach_a_client_that_asked_for_no_usage(
    servers, extras, size
):
    async def answer(request):
        events = [
            {"choices": [{"delta": {"content": "a"}}]},
            {"choices": [{"finish_reason": "stop"}]},
        ]
        if (await request.json()).get("stream_options"):
            events.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}})
        events[-1] |= extras
        data = b"".join(map(event, events)) + DONE
        return await whole(*(data[at : at + size] for at in range(0, len(data), size)))(request)

    engine = await servers.stand_in(answer, engine="llamacpp")
    gateway = await servers.gateway([engine])
    assert await gateway.stream(CHAT, BODY) == await engine.stream(CHAT, BODY)
    assert sum(await gateway.admin.metric("warmroute_prompt_tokens_total")) == 5


async def test_last_event_is_not_lost_if_the_usage_never_comes(servers):
    last = delta("stop", content="a")
    for answer in (whole(last), raw_answer(CHUNKED_HEAD, chunk(last))):
        gateway = await servers.gateway([await servers.stand_in(answer, engine="vllm")])
        assert (await gateway.post(CHAT, BODY)).data.startswith(last)

"""Under /v1/messages, both servers fail as Anthropic does."""

import json
import re
from unittest import mock

import anthropic
import pytest
from aiohttp import web

from tests.support import tiny
from warmroute_core.errors import ApiError
from warmroute_core.web import error_response
from warmroute_replica.model.runner import ModelRunner

MESSAGES = "/v1/messages"
ASKED = {"model": "tiny", "max_tokens": 4, "messages": [{"role": "user", "content": "the river"}]}


@pytest.fixture(params=["replica", "gateway"])
async def client(request, servers, llama):
    replica = await servers.replica(llama, max_model_len=64)
    return replica if request.param == "replica" else await servers.gateway([replica])


def last_event(response):
    name, data = response.data.decode().strip().split("\n")[-2:]
    assert name == "event: error"
    return json.loads(data.removeprefix("data: "))


@pytest.mark.parametrize(
    ("status", "anthropics", "openais"),
    [
        (400, "invalid_request_error", "invalid_request_error"),
        (401, "authentication_error", "authentication_error"),
        (403, "permission_error", "permission_error"),
        (404, "not_found_error", "not_found_error"),
        (405, "invalid_request_error", "invalid_request_error"),
        (409, "conflict_error", "invalid_request_error"),
        (413, "request_too_large", "invalid_request_error"),
        (429, "rate_limit_error", "rate_limit_error"),
        (500, "api_error", "server_error"),
        (502, "api_error", "server_error"),
        (503, "overloaded_error", "server_error"),
        (504, "timeout_error", "server_error"),
    ],
)
def test_each_api_has_its_own_type_for_a_status(status, anthropics, openais):
    error, rest = ApiError("No.", status=status), {"message": "No.", "param": None, "code": status}
    for path in (MESSAGES, MESSAGES + "/count_tokens"):
        response = error_response(error, path)
        assert json.loads(response.body) == {
            "type": "error",
            "error": rest | {"type": anthropics},
            "request_id": response.headers["request-id"],
        }
    chat = error_response(error, "/v1/chat/completions")
    assert json.loads(chat.body) == {"error": rest | {"type": openais}}


async def test_over_long_prompt_is_refused_in_anthropics_words(client):
    async with anthropic.AsyncAnthropic(base_url=client.url, api_key="-") as sdk:

        async def refusal(**fields):
            with pytest.raises(anthropic.BadRequestError) as raised:
                await sdk.messages.create(**ASKED | fields)
            assert raised.value.body["error"]["type"] == "invalid_request_error"
            assert raised.value.body["request_id"] == raised.value.request_id
            return raised.value.body["error"]["message"]

        for words, stream in ((60, False), (100, True)):
            prompt = {"system": tiny.words(words, 0), "messages": ASKED["messages"]}
            count = (await sdk.messages.count_tokens(model="tiny", **prompt)).input_tokens
            expected = f"prompt is too long: {count} tokens > 64 maximum"
            assert await refusal(stream=stream, **prompt) == expected
        huge = await refusal(system=tiny.words(100_000, 0))
        assert int(re.fullmatch(r"prompt is too long: (\d+) tokens > 64 maximum", huge)[1]) > 64


async def test_every_answer_has_its_request_id_once(client):
    for path, fields, status in [
        (MESSAGES, {}, 200),
        (MESSAGES, {"stream": True}, 200),
        (MESSAGES + "/count_tokens", {}, 200),
        (MESSAGES, {"model": "claude"}, 404),
        (MESSAGES, {"top_p": 2}, 400),
        (MESSAGES + "/batches", {}, 404),
    ]:
        response = await client.post(path, ASKED | fields, headers={"x-request-id": "mine"})
        assert (response.status, response.headers.getall("request-id")) == (status, ["mine"])
        assert status == 200 or json.loads(response.data)["request_id"] == "mine"


async def test_stream_whose_step_fails_ends_with_anthropics_error(servers, llama):
    replica = await servers.replica(llama)
    with mock.patch.object(ModelRunner, "run", side_effect=MemoryError):
        response = await replica.post(MESSAGES, ASKED | {"stream": True})
    event = last_event(response)
    assert event["error"]["type"] == "api_error"
    assert event["request_id"] == response.headers["request-id"]


async def test_stream_whose_replica_dies_ends_with_anthropics_error(servers, llama):
    async def break_off(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        delta = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}}
        await response.write(f"event: content_block_delta\ndata: {json.dumps(delta)}\n\n".encode())
        return response

    gateway = await servers.gateway([await servers.stand_in(break_off, llama)])
    response = await gateway.post(MESSAGES, ASKED | {"stream": True})
    event = last_event(response)
    assert event["error"]["type"] == "api_error"
    assert event["request_id"] == response.headers["x-request-id"]

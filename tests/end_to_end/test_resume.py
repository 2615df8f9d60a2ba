"""Streams of real replicas, broken after each number of events."""

import asyncio
import json

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.stand_ins import CHUNKED_HEAD, chunk, raw_answer

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": tiny.words(30, seed=0)}]
ASKED = {"max_tokens": 12, "ignore_eos": True, "stream_options": {"include_usage": True}}


class Breaker:
    """Stands before two replicas, and breaks the next streams after the counts in `cuts`."""

    def __init__(self):
        self.cuts = []

    async def before(self, servers, replica):
        @web.middleware
        async def relay(request, handler):
            if request.method == "GET":
                if request.path == "/v1/kv_events":
                    return await self._no_events(request)
                return web.Response(body=(await replica.get(request.path)).data)
            data = (await replica.post(request.path, await request.json())).data
            if not self.cuts:
                return web.Response(body=data, content_type="text/event-stream")
            *whole, rest = data.split(b"\n\n", self.cuts.pop(0))
            sent = b"".join(event + b"\n\n" for event in whole) + rest[:9]
            return await raw_answer(CHUNKED_HEAD, chunk(sent))(request)

        return await servers.stand_in(raw_answer(), middlewares=[relay])

    async def _no_events(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"\n")
        await asyncio.Future()


@pytest.fixture
async def broken(servers, llama, adapters):
    """Gives the events of a stream that is broken after each of `cuts`."""
    breaker = Breaker()
    replicas = [await servers.replica(llama, lora=adapters[:1]) for _ in range(2)]
    gateway = await servers.gateway([await breaker.before(servers, each) for each in replicas])

    async def stream(path, body, *cuts):
        breaker.cuts = list(cuts)
        events = await gateway.stream(path, body)
        assert await gateway.admin.metric("warmroute_replica_requests_in_flight") == [0, 0]
        return events

    return stream


def comparable(events, number=float):
    """What must not depend on a break. How much was cached, and a logprob's last bits, may."""
    assert len({(event["id"], event["created"]) for event in events}) == 1
    for usage in filter(None, (event.get("usage") for event in events)):
        del usage["prompt_tokens_details"]
    text = json.dumps([event | {"id": 0, "created": 0} for event in events])
    return json.loads(text, parse_float=number)


async def assert_same_after_any_break(broken, path, body):
    expected = comparable(await broken(path, body), lambda n: pytest.approx(float(n), abs=1e-3))
    for cuts in [*([cut] for cut in range(len(expected) + 2)), [2, 1, 0, 3, 2]]:
        assert comparable(await broken(path, body, *cuts)) == expected, cuts
    return expected


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"temperature": 0}),
        (CHAT, {"temperature": 0, "model": "red", "stream_options": None}),
        (CHAT, {"temperature": 2, "seed": 1, "frequency_penalty": 1, "repetition_penalty": 1.5}),
        (COMPLETION, {"temperature": 0, "logprobs": 1, "return_token_ids": True}),
    ],
)
async def test_client_cannot_tell_where_a_stream_broke(broken, path, fields):
    body = ASKED | fields | ({"messages": MESSAGES} if path == CHAT else {"prompt": "the river"})
    assert len(await assert_same_after_any_break(broken, path, body)) >= 13


async def test_stop_string_is_honoured_across_the_seam(broken):
    body = ASKED | {"prompt": tiny.tokens(20, seed=3), "temperature": 0, "max_tokens": 30}
    pieces = [event["choices"][0]["text"] for event in (await broken(COMPLETION, body))[:-1]]
    body["stop"] = "".join(pieces[8:12])
    events = await assert_same_after_any_break(broken, COMPLETION, body)
    assert events[-2]["choices"][0]["finish_reason"] == "stop"


async def test_sampled_stream_has_nothing_repeated_or_lost(broken, llama):
    body = ASKED | {"prompt": "the river", "temperature": 5, "skip_special_tokens": False}
    body["logit_bias"] = dict.fromkeys(map(str, range(300, 340)), 100)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    for cut in range(1, 12):
        *pieces, last = await broken(COMPLETION, body, cut)
        choices = [piece["choices"][0] for piece in pieces]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        assert len(tokens) == last["usage"]["completion_tokens"] == 12
        assert "".join(each["text"] for each in choices) == tokenizer.decode(tokens)


async def test_stream_of_several_choices_ends_with_an_error(broken):
    *events, last = await broken(COMPLETION, ASKED | {"prompt": "a", "n": 2}, 5)
    assert (len(events), last["error"]["code"]) == (5, 502)

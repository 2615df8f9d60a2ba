"""Real engines' streams, replayed: a client gets the events that it would without the gateway.

`tests/conformance/record.py` made them. vLLM's forward pass was scripted, so its text is not a
model's, and the error in its "chat in JSON" is what it says when a token breaks the grammar.
"""

import json
import re
from pathlib import Path

import pytest

from tests.conformance.launch import CONTEXT_TOKENS, TINY_MACROS
from tests.conformance.record import REQUESTS, USAGE, body_of
from tests.support.servers import error_of
from tests.support.stand_ins import chunk, raw_answer

pytestmark = pytest.mark.usefixtures("no_tokenizer")

RECORDINGS = sorted(Path(__file__).with_name("captures").glob("streams/*.json"))
CHUNKINGS = {
    "whole": rb"(?s).+",
    "by event": rb"(?s).+?(?:\n\n|\Z)",
    "by line": rb".*\n|.+",
    "anywhere": rb"(?s).{1,97}",
}


def events_in(data):
    """Each one's other lines, and its JSON."""
    events = []
    for event in filter(None, data.split("\n\n")):
        head, _, payload = event.rpartition("data: ")
        events.append((head, payload if payload == "[DONE]" else json.loads(payload)))
    return events


def comparable(value, name=None):
    """Without what differs between any two sendings, and the null `usage` that the docs list."""
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if (key, each) != ("usage", None)}
        return {key: comparable(each, key) for key, each in kept.items()}
    if isinstance(value, list | tuple):
        return [*map(comparable, value)]
    return type(value) if name in ("id", "created") or isinstance(value, float) else value


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize("file", RECORDINGS, ids=lambda file: file.stem)
async def test_client_gets_what_it_would_without_the_gateway(servers, file, chunking):
    recording, played = json.loads(file.read_text()), []

    async def replay(request):
        """Answers as the engine did, to the request that the gateway made of the client's."""
        options = (await request.json()).get("stream_options") or {}
        played.append(answer := stream["with_usage" if options.get("include_usage") else "plain"])
        head = f"HTTP/1.1 {answer['status']} -\r\nContent-Type: {answer['type']}\r\n"
        head += "Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        pieces = re.findall(CHUNKINGS[chunking], "".join(answer["lines"]).encode())
        return await raw_answer(head.encode(), *map(chunk, [*pieces, b""]))(request)

    pages = {"/v1/models": {"data": [{"id": recording["model"], "owned_by": recording["engine"]}]}}
    gateway = await servers.gateway([await servers.stand_in(replay, pages=pages)])
    for name, stream in recording["streams"].items():
        for kind, direct in stream.items():
            body = body_of(name, recording["model"]) | (USAGE if kind == "with_usage" else {})
            response = await gateway.post(REQUESTS[name][0], body)
            got, expected = response.data.decode(), "".join(direct["lines"])
            if name == "over-long message" and '"error"' in expected:  # as the docs list
                status, message = error_of(response)
                assert (status, message.partition(":")[0]) == (400, "prompt is too long")
                continue
            head = response.status, response.headers["Content-Type"]
            assert head == (direct["status"], direct["type"]), (name, kind)
            if (name, recording["engine"]) == ("response", "llamacpp"):  # as the docs list
                for (_, ours), (_, theirs) in zip(events_in(got), events_in(expected), strict=True):
                    assert ours.pop("response", {}).items() >= theirs.pop("response", {}).items()
                    assert ours.items() > theirs.items()
            elif played[-1] is direct:
                assert got == expected, (name, kind)
            else:
                assert comparable(events_in(got)) == comparable(events_in(expected)), (name, kind)


async def test_our_replicas_live_streams_are_the_same_through_the_gateway(servers, llama):
    replica = await servers.replica(llama, chat_template=TINY_MACROS, max_model_len=CONTEXT_TOKENS)
    gateway = await servers.gateway([replica])
    for name, (path, _) in REQUESTS.items():
        if "over-long" in name or name == "response":
            continue
        for options in ({}, USAGE) if path.endswith("completions") else ({},):
            body = body_of(name, replica.model) | options
            _, *answers = [await each.post(path, body) for each in (replica, replica, gateway)]
            assert [each.status for each in answers] == [200, 200], name
            direct, relayed = (comparable(events_in(each.data.decode())) for each in answers)
            assert relayed == direct, name


def test_recordings_hold_a_tool_call_of_each_engine_and_an_error_event():
    texts = {
        (file.stem, name): "".join(stream["plain"]["lines"])
        for file in RECORDINGS
        for name, stream in json.loads(file.read_text())["streams"].items()
    }
    assert all('"tool_calls":[{' in texts[file.stem, "chat with a call"] for file in RECORDINGS)
    assert any('data: {"error"' in text for text in texts.values())

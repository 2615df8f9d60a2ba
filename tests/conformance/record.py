"""Records a running engine's streams, which `tests/gateway/test_recorded_streams.py` replays.

python -m tests.conformance.record URL tests/gateway/captures/streams/ENGINE-VERSION.json
"""

import json
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path

from tests.conformance.chats import ASK, CHAT, CITY, MESSAGES, RESPONSES, WEATHER, said

USAGE = {"stream_options": {"include_usage": True}}
_FEW, _CALL = {"messages": [ASK], "max_tokens": 3}, {"messages": [ASK], "max_tokens": 100}
_LONG = "the " * 2100
REQUESTS = {
    "chat": (CHAT, _FEW),
    "chat with a call": (CHAT, _CALL | {"tools": [WEATHER], "tool_choice": "required"}),
    "chat in JSON": (CHAT, _FEW | {"response_format": {"type": "json_object"}}),
    "over-long chat": (CHAT, _FEW | {"messages": [said("user", _LONG)]}),
    "completion": ("/v1/completions", {"prompt": "It is", "max_tokens": 3}),
    "over-long completion": ("/v1/completions", {"prompt": _LONG, "max_tokens": 3}),
    "over-long message": (MESSAGES, _FEW | {"messages": [said("user", _LONG)]}),
    "message": (MESSAGES, _FEW),
    "message with a call": (
        MESSAGES,
        _CALL
        | {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": {"type": "any"}},
    ),
    "response": (RESPONSES, {"input": "Is it cold?", "max_output_tokens": 3}),
    "over-long response": (RESPONSES, {"input": _LONG, "max_output_tokens": 3}),
}


def body_of(name, model):
    return REQUESTS[name][1] | {"model": model, "stream": True, "temperature": 0}


def ask(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        lines = response.read().decode().splitlines(keepends=True)
        return {"status": response.status, "type": response.headers["Content-Type"], "lines": lines}


def pair(url, body):
    """Without and with the usage. A busy engine joins tokens, so it is asked until they match."""

    def pieces(answer):
        return re.findall(r'"(?:content|text|arguments)": ?"(.*?)"[,}]', "".join(answer["lines"]))

    for _ in range(20):
        plain, with_usage = ask(url, body), ask(url, body | USAGE)
        if pieces(plain) == pieces(with_usage):
            return {"plain": plain, "with_usage": with_usage}
    raise SystemExit(f"The engine never answers twice alike to {body}.")


def record(url):
    with urllib.request.urlopen(url + "/v1/models") as response:
        listed = json.load(response)["data"][0]
    streams = {}
    for name, (path, _) in REQUESTS.items():
        body = body_of(name, listed["id"])
        # The first sending warms the cache, so that the others count the same hits.
        if ask(url + path, body)["status"] == 404:
            continue
        is_optional = path.endswith("completions")
        streams[name] = pair(url + path, body) if is_optional else {"plain": ask(url + path, body)}
    return {"engine": listed["owned_by"], "model": listed["id"], "streams": streams}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(record(sys.argv[1]), indent=1) + "\n")

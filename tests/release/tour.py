"""Uses a gateway and a replica as their clients do, and notes every name that it meets."""

import base64
import json
from collections import defaultdict

from tests.support import tiny
from tests.support.releases import key_paths, metric_names
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS

_BRIEF = {"model": "tiny", "max_tokens": 4, "temperature": 0}
COMPLETION = _BRIEF | {"prompt": "the river"}
CHAT = _BRIEF | {"messages": [{"role": "user", "content": "Rain?"}]}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

_INCIDENTAL_HEADERS = {"connection", "content-length", "date", "server", "transfer-encoding"}
_SAMPLING = {
    "cache_retention": {"priority": 1, "ttl_s": 1, "tokens": 1},
    "cache_salt": "s",
    "priority": 0,
    "seed": 1,
    "stream": False,
    "temperature": 1,
    "top_k": 5,
    "top_p": 0.9,
}
_GENERATION = _SAMPLING | {
    "add_special_tokens": True,
    "frequency_penalty": 0.1,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "logit_bias": {"5": 1},
    "max_completion_tokens": 2,
    "min_p": 0.1,
    "min_tokens": 1,
    "n": 2,
    "parallel_tool_calls": False,
    "presence_penalty": 0.1,
    "prompt_logprobs": 1,
    "repetition_penalty": 1.1,
    "response_format": {"type": "text"},
    "return_token_ids": True,
    "skip_special_tokens": False,
    "stop": ["never"],
    "stop_token_ids": [1],
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    # These have no effect, or ask for nothing.
    **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention", "request_id", "user"], "a"),
    **dict.fromkeys(["safety_identifier", "service_tier", "session_id"], "a"),
    **dict.fromkeys(["cache_prompt", "echo", "store", "use_beam_search"], False),
    "metadata": {},
    "prediction": {},
    "prompt_cache_options": {},
    "bad_words": [],
    "best_of": 1,
    "function_call": "none",
    "functions": [],
    "suffix": "",
    "length_penalty": 1,
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
}
_CHAT_ONLY = {
    "add_generation_prompt": True,
    "chat_template_kwargs": {"a": 1},
    "continue_final_message": False,
    "documents": [{"text": "a"}],
    "logprobs": True,
    "reasoning_effort": "low",
    "tool_choice": "none",
    "tools": CHAT_TOOLS[1:],
    "top_logprobs": 1,
}
_MESSAGES_ONLY = {
    "cache_control": {"type": "ephemeral", "ttl": "5m"},
    "chat_template_kwargs": {"a": 1},
    "context_management": {},
    "inference_geo": "a",
    "metadata": {},
    "output_config": {},
    "service_tier": "auto",
    "stop_sequences": ["never"],
    "system": "a",
    "thinking": {"type": "disabled"},
    "tool_choice": {"type": "none"},
    "tools": MESSAGE_TOOLS[1:],
}
EVERY_FIELD = {
    "/v1/completions": COMPLETION | _GENERATION | {"logprobs": 1},
    "/v1/chat/completions": CHAT | _GENERATION | _CHAT_ONLY,
    "/v1/messages": CHAT | _SAMPLING | _MESSAGES_ONLY,
    "/tokenize": {"model": "tiny", "prompt": "a", "add_special_tokens": True}
    | {"return_token_strs": True},
}
"""A replica logs a field that it does not know, so a silent answer shows that it knows them."""


class Tour:
    def __init__(self):
        self.names = defaultdict(set)
        """By kind."""

    def note_json(self, where, value):
        self.names["json_keys"].update(f"{where}: {path}" for path in key_paths(value))

    def note_headers(self, where, headers):
        names = {name.lower() for name in headers} - _INCIDENTAL_HEADERS
        self.names["headers"].update(f"{where}: {name}" for name in names)

    def at(self, name, client):
        return Port(self, name, client)


class Port:
    """One server's port. A route that fails is only left out, for the comparison to name it."""

    def __init__(self, tour, name, client):
        self._tour, self._name, self._client = tour, name, client

    async def get(self, path, route=None):
        return self._note(f"GET {route or path}", await self._client.get(path))

    async def post(self, path, body=None, route=None):
        response = await self._client.post(path, body)
        if response.status == 200:
            fields = (f"{self._name} {path}: {name}" for name in body or ())
            self._tour.names["request_fields"].update(fields)
        else:
            print(f"{self._name} POST {path}: {response.data.decode()}")  # shown with a failure
        return self._note(f"POST {route or path}", response)

    async def provoke(self, status, path, body=None):
        response = await self._client.post(path, body)
        if response.status == status:
            self._tour.note_headers(f"{self._name} {status}", response.headers)
            self._tour.note_json(f"{self._name} {status} of {path}", json.loads(response.data))

    async def try_credentials(self, path, key):
        """With an `Origin`, a request from this machine is not trusted either."""
        basic = base64.b64encode(f"anyone:{key}".encode()).decode()
        for name, value in (
            ("none", ""),
            ("authorization Bearer", f"Bearer {key}"),
            ("authorization Basic", f"Basic {basic}"),
            ("x-api-key", key),
            ("x-warmroute-secret", key),
        ):
            headers = {"Origin": "http://page", name.split()[0]: value}
            async with self._client.http.get(self._client.url + path, headers=headers) as response:
                if response.status == 200:
                    self._tour.names["headers"].add(f"{self._name} takes a key in: {name}")
                elif response.status == 401:
                    self._tour.note_headers(f"{self._name} 401", response.headers)

    async def read_metrics(self):
        page = await self.get("/metrics") or ""
        # A real process turns these off when it starts.
        names = (name for name in metric_names(page) if "_created" not in name)
        self._tour.names["metrics"].update(f"{self._name} {name}" for name in names)

    async def follow_events(self, path):
        """Until the cache is reset."""
        async with self._client.http.get(self._client.url + path) as response:
            if response.status != 200:
                return
            self._tour.names["routes"].add(f"{self._name} GET {path}")
            async for line in response.content:
                if event := line.strip() and json.loads(line):
                    self._tour.note_json(f"KV event {event['type']}", event)
                    if medium := event.get("medium"):
                        self._tour.note_json(f"KV event {event['type']} in {medium}", {"medium": 0})
                    if event["type"] == "AllBlocksCleared":
                        return

    def _note(self, route, response):
        """Gives the answer's JSON, the last event of a stream, or else its text."""
        if response.status != 200:
            return None
        where, answer = f"{self._name} {route}", response.data.decode()
        self._tour.names["routes"].add(where)
        self._tour.note_headers(where, response.headers)
        if response.content_type == "application/json":
            self._tour.note_json(where, answer := json.loads(answer))
        elif response.content_type == "text/event-stream":
            for line in answer.splitlines():
                if line.startswith("data: {"):
                    answer = json.loads(line.removeprefix("data: "))
                    self._tour.note_json(f"{where} {answer.get('type', 'chunk')}", answer)
        return answer


async def generate_in_every_form(port):
    for path, body in EVERY_FIELD.items():
        await port.post(path, body)
    await port.post("/v1/messages/count_tokens", CHAT)
    await port.post("/v1/completions", COMPLETION | STREAMED | {"logprobs": 1})
    await port.post("/v1/chat/completions", CHAT | STREAMED | {"logprobs": True, "top_logprobs": 1})
    await port.post("/v1/messages", CHAT | {"stream": True})
    calling = CHAT | {"max_tokens": 100}
    chat_call = {"tools": CHAT_TOOLS[1:], "tool_choice": {"function": {"name": "clock"}}}
    message_call = {"tools": MESSAGE_TOOLS[1:], "tool_choice": {"type": "tool", "name": "clock"}}
    for stream in (False, True):
        await port.post("/v1/chat/completions", calling | chat_call | {"stream": stream})
        await port.post("/v1/messages", calling | message_call | {"stream": stream})
    for path, body in (("/v1/completions", COMPLETION), ("/v1/messages", CHAT)):
        await port.provoke(404, path, body | {"model": "missing"})


async def fill_every_tier(port, model):
    """Streams, from which the gateway learns speeds. The last ones hit what has left the pool."""
    for seed in (*range(10), 7, 0):
        prompt = tiny.tokens(200 + 10 * seed, seed)
        await port.post(
            "/v1/completions", COMPLETION | STREAMED | {"model": model, "prompt": prompt}
        )


def chat_that_changes_early(number):
    """Two of these part in their first line, and go on alike."""
    system = {"role": "system", "content": f"It is {number} o'clock. {tiny.words(200, seed=1)}"}
    return CHAT | {"messages": [system, *CHAT["messages"]]}

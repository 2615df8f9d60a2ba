"""Bad requests, lost clients and failed steps cost nobody else anything."""

import asyncio
import json
import threading
from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request

from tests.support import tiny
from tests.support.servers import eventually, token_ids
from warmroute_core.web import is_trusted
from warmroute_replica.model.runner import ModelRunner

CHAT, COMPLETIONS, LOAD = "/v1/chat/completions", "/v1/completions", "/v1/load_lora_adapter"
HELLO = {"messages": [{"role": "user", "content": "hello"}]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}

BAD_REQUESTS = [
    (CHAT, b'{"messages": [', 400, "not a valid JSON object"),
    (CHAT, b"[]", 400, "not a valid JSON object"),
    (CHAT, b'{"messages": "\xff"}', 400, "not a valid JSON object"),
    (CHAT, b'{"a":' + b"[" * 100_000, 400, "128 levels deep"),
    (CHAT, HELLO | {"model": "gpt-4"}, 404, "'gpt-4' does not exist"),
    (COMPLETIONS, {"prompt": [5] * 4096}, 400, "maximum context length is 4096"),
    (COMPLETIONS, {"prompt": "x" * 10**6}, 400, "maximum context length is 4096"),
    (CHAT, HELLO | {"max_tokens": 4090}, 400, "`max_tokens` is 4090"),
    (CHAT, {}, 400, "messages"),
    (CHAT, {"messages": []}, 400, "`messages` is empty"),
    (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, 400, "wizard"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "no `content`"),
    (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AA"]}]}, 400, "].images`"),
    (CHAT, HELLO | {"documents": [{"text": "a"}]}, 400, "`documents`"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, 400, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image_url"),
    (CHAT, HELLO | {"tools": [TOOL]}, 400, "does not print `tools`"),
    (CHAT, HELLO | {"response_format": {"type": "xml"}}, 400, "`response_format.type`"),
    (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, 400, "no `json_schema`"),
    (CHAT, HELLO | {"cache_retention": {"priority": 101}}, 400, "`cache_retention.priority`"),
    (CHAT, HELLO | {"cache_retention": {"priority": 1, "ttl": 5}}, 400, "unknown field `ttl`"),
    (COMPLETIONS, {"prompt": "a", "tools": [TOOL]}, 400, "`tools`"),
    (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "may not set"),
    (CHAT, HELLO | {"temperature": -1}, 400, "`temperature`"),
    (CHAT, HELLO | {"n": 0}, 400, "`n`"),
    (CHAT, HELLO | {"max_tokens": "5"}, 400, "`max_tokens`"),
    (CHAT, HELLO | {"stop": [""]}, 400, "`stop[0]`"),
    (CHAT, HELLO | {"cache_salt": ""}, 400, "`cache_salt`"),
    (CHAT, HELLO | {"top_logprobs": 2}, 400, "needs `logprobs`"),
    (CHAT, HELLO | {"logit_bias": {"99999": 1}}, 400, "99999"),
    (CHAT, HELLO | {"logit_bias": {"word": 1}}, 400, "`logit_bias`"),
    (CHAT, HELLO | {"stream": True, "prompt_logprobs": 1}, 400, "`prompt_logprobs`"),
    (COMPLETIONS, {"prompt": ""}, 400, "empty"),
    (COMPLETIONS, {"prompt": [[5], []]}, 400, "empty"),
    (COMPLETIONS, {"prompt": [5, "a"]}, 400, "mixes shapes"),
    (COMPLETIONS, {"prompt": [5, -1]}, 400, "Token id -1"),
    (COMPLETIONS, {"prompt": [2**70]}, 400, "outside the vocabulary"),
    (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "`max_tokens` is 0"),
    (COMPLETIONS, {"prompt": ["a"] * 20, "n": 100}, 400, "over the limit"),
    ("/v1/nothing", {}, 404, "/v1/nothing"),
]


async def check_refusals(client, cases):
    for path, body, status, cause in cases:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        response = await client.post(path, data=data)
        error = json.loads(response.data)["error"]
        assert (response.status, error["code"]) == (status, status), error
        assert cause in error["message"]
        assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("through_gateway", [False, True])
async def test_bad_requests_are_told_the_cause_while_others_go_on(servers, llama, through_gateway):
    client = await servers.replica(llama)
    if through_gateway:
        client = await servers.gateway([client])
    expected = await client.complete("the river", max_tokens=200)
    other = asyncio.create_task(client.complete("the river", max_tokens=200))
    await check_refusals(client, BAD_REQUESTS)
    assert token_ids(await other) == token_ids(expected)


async def test_bad_adapter_requests_are_told_the_cause(servers, llama, adapters, tmp_path):
    replica, folder = await servers.replica(llama, lora=adapters[:1]), adapters[1][1]
    cases = [
        (LOAD, {"lora_name": "x"}, 400, "`lora_path`"),
        (LOAD, {"lora_name": "x", "lora_path": str(tmp_path)}, 400, "adapter_config.json"),
        (LOAD, {"lora_name": "tiny", "lora_path": folder}, 400, "base model"),
        (LOAD, {"lora_name": "red", "lora_path": folder}, 400, "already loaded"),
        (LOAD, {"lora_name": "a\nb", "lora_path": folder}, 400, "not printable"),
        (LOAD, {"lora_name": "red", "lora_path": "no", "load_inplace": True}, 400, "Cannot load"),
        ("/v1/unload_lora_adapter", {"lora_name": "x"}, 404, "not loaded"),
    ]
    await check_refusals(replica, cases)
    listed = json.loads((await replica.get("/v1/models")).data)["data"]
    assert [(each["id"], each["parent"]) for each in listed] == [("tiny", None), ("red", "tiny")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("through_gateway", [False, True])
async def test_client_that_hangs_up_stops_its_work(servers, llama, stream, through_gateway):
    replica = await servers.replica(llama)
    client = await servers.gateway([replica]) if through_gateway else replica
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    asking = asyncio.create_task(client.post(COMPLETIONS, body))

    async def holds_blocks():
        return await replica.metric("vllm:kv_cache_usage_perc") != [0]

    async def is_idle():
        return not await holds_blocks()

    await eventually(holds_blocks)
    asking.cancel()
    await eventually(is_idle)
    assert (await replica.metric("vllm:generation_tokens_total"))[0] < 4000
    if through_gateway:
        assert await client.admin.metric("warmroute_replica_requests_in_flight") == [0]


async def test_metrics_say_which_fast_paths_failed(servers, llama):
    with mock.patch("warmroute_replica.model.fast_paths.FusedDecoder", side_effect=ValueError):
        replica = await servers.replica(llama, device="cpu")
    text = await (await replica.get("/metrics")).text()
    assert 'warmroute_engine_fast_path{path="attention_kernel"} 1.0' in text
    assert 'warmroute_engine_fast_path{path="fused_layers"} 0.0' in text


async def test_health_and_metrics_answer_during_a_step(servers, llama):
    replica = await servers.replica(llama)
    entered, proceed, run = threading.Event(), threading.Event(), ModelRunner.run

    def slow_run(self, batch):
        entered.set()
        proceed.wait(60)
        return run(self, batch)

    with mock.patch.object(ModelRunner, "run", slow_run):
        answering = asyncio.create_task(replica.complete("a"))
        await eventually(entered.is_set)
        assert (await replica.get("/health")).status == 200
        assert await replica.metric("vllm:num_requests_running") == [1]
        assert not answering.done()
        proceed.set()
        await answering


async def test_failed_step_fails_its_requests_caches_nothing_and_the_replica_goes_on(
    servers, llama
):
    replica, body = await servers.replica(llama), {"prompt": tiny.tokens(40, seed=0)}
    with mock.patch.object(ModelRunner, "run", side_effect=MemoryError):
        assert (await replica.post(COMPLETIONS, body)).status == 500
        [event] = await replica.stream(COMPLETIONS, body)
        assert event["error"]["code"] == 500
    answer = await replica.complete(**body)
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


@pytest.mark.parametrize(
    ("peer", "secret", "header", "trusted"),
    [
        ("127.0.0.1", None, "", True),
        ("::1", "s", "", True),
        ("192.0.2.1", "s", "Bearer s", True),
        ("192.0.2.1", "s", "Bearer é", False),
        ("192.0.2.1", "s", "", False),
        ("192.0.2.1", None, "Bearer None", False),
        ("192.0.2.1", "", "Bearer ", False),
    ],
)
def test_off_loopback_only_the_secret_is_trusted(peer, secret, header, trusted):
    request = make_mocked_request("GET", "/", {"Authorization": header}).clone(remote=peer)
    assert is_trusted(request, secret) == trusted


async def test_untrusted_peer_gets_no_events_and_changes_nothing(servers, llama):
    replica = await servers.replica(llama)
    with mock.patch("warmroute_core.web.is_trusted", return_value=False):
        assert (await replica.get("/v1/kv_events")).status == 401
        paths = (LOAD, "/v1/unload_lora_adapter", "/reset_prefix_cache")
        await check_refusals(replica, [(path, {}, 401, "--secret") for path in paths])
        await replica.complete("a")

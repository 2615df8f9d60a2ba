"""Anthropic's Messages API, through its official SDK and the gateway."""

import json

import anthropic
import pytest

from tests.support import tiny
from tests.support.servers import cached
from tests.support.tools import MESSAGE_TOOLS, script, template

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR_MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def text(words, seed, **fields):
    return {"type": "text", "text": tiny.words(words, seed), **fields}


def question(seed):
    return [{"role": "user", "content": tiny.words(30, seed)}]


@pytest.fixture
async def gateway(servers, llama):
    settings = {"chat_template": template("hermes")}
    replica = await servers.replica(llama, kv_blocks=128, **settings)
    return await servers.gateway([replica], **settings)


@pytest.fixture
async def sdk(gateway):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="-", max_retries=0) as client:
        yield client.messages


async def usage_of(sdk, **asked):
    """Read, written and the rest, which must add up to the prompt."""
    async with sdk.stream(model="tiny", max_tokens=3, **asked) as stream:
        usage = (await stream.get_final_message()).usage
    counts = usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens
    assert sum(counts) == (await sdk.count_tokens(model="tiny", **asked)).input_tokens
    assert sum(usage.cache_creation.model_dump().values()) == counts[1]
    return counts


async def test_marked_prefix_is_written_and_then_read(sdk):
    system = [text(400, seed=0, **MARK)]
    read, written, _ = await usage_of(sdk, system=system, messages=question(1))
    assert (read, written) == (0, 400)
    assert (await usage_of(sdk, system=system, messages=question(2)))[:2] == (400, 0)


@pytest.mark.parametrize("field", ["cache_control", "cache_retention"])
async def test_marked_prefix_outlives_a_flood_that_evicts_an_unmarked_one(sdk, gateway, field):
    marked = {"system": [text(400, seed=0, **MARK)]}
    if field == "cache_retention":
        marked = {"system": [text(400, seed=0)], "extra_body": {field: {"priority": 1}}}
    prefixes = [marked, {"system": [text(400, seed=1)]}]
    for prefix in prefixes:
        await usage_of(sdk, messages=question(2), **prefix)
    for seed in range(12):
        await gateway.complete(tiny.tokens(500, seed))
    reads = [(await usage_of(sdk, messages=question(3), **prefix))[0] for prefix in prefixes]
    assert reads == [400, 0]


async def test_breakpoint_can_be_anywhere_and_of_any_length(sdk):
    async def written(salt, **asked):
        asked.setdefault("messages", question(1))
        return (await usage_of(sdk, extra_body={"cache_salt": salt}, **asked))[1]

    turns = [{"role": "user", "content": [text(100, 2, **MARK), text(100, 3)]}]
    use = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text(200, 4, **MARK)]}
    called = [*question(1), {"role": "assistant", "content": [use]}]
    called.append({"role": "user", "content": [result, text(100, 5)]})
    assert await written("none", system=[text(100, 0)]) == 0
    assert await written("short", system=[text(20, 0, **MARK), text(100, 1)]) == 16
    assert await written("message", messages=turns) == 96
    assert await written("top", **MARK) == 32
    assert 260 < await written("result", messages=called) < 340
    first, both = [[MESSAGE_TOOLS[0] | MARK, MESSAGE_TOOLS[1] | each] for each in ({}, MARK)]
    assert 0 < await written("first", tools=first) < await written("both", tools=both)


async def test_each_time_to_live_is_counted_apart(sdk):
    system = [text(100, 0, **HOUR_MARK), text(100, 1, **MARK)]
    message = await sdk.create(model="tiny", max_tokens=1, system=system, messages=question(2))
    counts = message.usage.cache_creation
    assert (counts.ephemeral_1h_input_tokens, counts.ephemeral_5m_input_tokens) == (96, 112)


async def test_same_chat_shares_its_cache_between_the_two_apis(sdk, gateway):
    read, _, tokens = await usage_of(sdk, system=tiny.words(200, 0), messages=question(1))
    answer = await gateway.chat([{"role": "system", "content": tiny.words(200, 0)}, *question(1)])
    assert answer["usage"]["prompt_tokens"] == tokens
    assert (read, cached(answer)) == (0, answer["predicted"]) == (0, (tokens - 1) // 16 * 16)


async def test_string_system_is_served_without_its_billing_line_and_hits(sdk, gateway):
    system, billing = tiny.words(200, 0), "x-anthropic-billing-header: cch={};\n"
    tokens = sum(await usage_of(sdk, system=billing.format(1) + system, messages=question(1)))
    for again in (billing.format(22) + system, system):
        read, *rest = await usage_of(sdk, system=again, messages=question(1))
        assert (read, read + sum(rest)) == ((tokens - 1) // 16 * 16, tokens)
    billed = {"role": "system", "content": billing.format(333) + system}
    answer = await gateway.chat([billed, *question(1)])
    assert cached(answer) == answer["predicted"] == read


async def test_stream_has_its_events_in_order_and_ends_for_each_reason(sdk, gateway, monkeypatch):
    script(monkeypatch, "warm river stone")
    asked = {"model": "tiny", "messages": question(0), "max_tokens": 20}
    endings = []
    for fields in ({}, {"max_tokens": 1}, {"stop_sequences": ["ver"]}):
        message = await sdk.create(**asked | fields)
        endings.append((message.content[0].text, message.stop_reason, message.stop_sequence))
    assert endings[0] == ("warm river stone", "end_turn", None)
    assert endings[1][1:] == ("max_tokens", None)
    assert endings[2] == ("warm ri", "stop_sequence", "ver")
    data = (await gateway.post("/v1/messages", asked | {"stream": True})).data.decode()
    events = [event.split("\n") for event in data.strip().split("\n\n")]
    assert all(json.loads(body[6:])["type"] == name[7:] for name, body in events)
    assert list(dict.fromkeys(name[7:] for name, _ in events)) == [
        "message_start",
        *(f"content_block_{each}" for each in ("start", "delta", "stop")),
        "message_delta",
        "message_stop",
    ]


async def test_max_tokens_beyond_the_context_ends_the_answer_there(servers, llama, monkeypatch):
    script(monkeypatch, tiny.words(200, 0))
    replica = await servers.replica(llama, max_model_len=64)
    message = await replica.ask("/v1/messages", {"messages": question(0), "max_tokens": 32_000})
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 64


async def test_redacted_thinking_is_left_out_of_the_prompt(sdk):
    counts = []
    for blocks in ([], [{"type": "redacted_thinking", "data": "AA=="}]):
        turns = [
            *question(0),
            {"role": "assistant", "content": [*blocks, text(3, 0)]},
            *question(1),
        ]
        counts.append((await sdk.count_tokens(model="tiny", messages=turns)).input_tokens)
    assert counts[0] == counts[1]


async def test_final_assistant_message_is_continued(sdk):
    begun = [*question(0), {"role": "assistant", "content": "a"}]
    counts = [await sdk.count_tokens(model="tiny", messages=each) for each in (question(0), begun)]
    assert counts[1].input_tokens == counts[0].input_tokens + 1


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PICTURED = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}


async def test_bad_request_is_told_the_cause_in_anthropics_shape(sdk, gateway):
    asked = {"model": "tiny", "messages": question(0), "max_tokens": 5}
    for fields, cause in [
        ({"max_tokens": None}, "`max_tokens` is missing"),
        ({"system": tiny.words(5000, 0)}, "prompt is too long"),
        ({"tool_choice": {"type": "tool"}}, "needs the tool's `name`"),
        ({"tools": [{"name": "search"}]}, "`input_schema`"),
        ({"messages": [{"role": "user", "content": [PICTURED]}]}, "'image'"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "`text`"),
        ({"cache_control": {"type": "ephemeral", "ttl": "2h"}}, "`cache_control.ttl`"),
        ({"tools": [{"type": "web_search_20250305", "name": "search"}]}, "own tool 'web_search"),
    ]:
        response = await gateway.post("/v1/messages", asked | fields)
        body = json.loads(response.data)
        assert (response.status, body["type"]) == (400, "error")
        assert cause in body["error"]["message"]
    with pytest.raises(anthropic.NotFoundError, match="does not exist"):
        await sdk.create(**asked | {"model": "claude"})

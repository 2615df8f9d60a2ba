"""Tool calls and structured output, through both APIs' official SDKs."""

import itertools
import json
import random
import ssl
import types

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from tests.support.servers import error_of
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, WEATHER, script, template
from warmroute_replica.engine import grammar
from warmroute_replica.output.tool_formats import CALL_FORMATS, ToolOptions
from warmroute_replica.output.tool_parser import ToolCallParser

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Rain?"}], "max_tokens": 300}
OSLO = {"city": 'O"sl}o 雨', "unit": "celsius"}
ARGUMENTS = json.dumps(OSLO, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA_CALL = CALL.replace("arguments", "parameters")
ONE, CLOCK = [("weather", OSLO)], ("clock", {})

READINGS = [
    ("hermes", TAGGED, "", ONE),
    ("hermes", f"Let me look.\n{TAGGED}", "Let me look.", ONE),
    ("hermes", f'{TAGGED}\n<tool_call>{{"name": "clock"}}</tool_call>\n', "", [*ONE, CLOCK]),
    ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}', "", ONE),
    ("hermes", f"{TAGGED} Done.", "Done.", ONE),
    ("hermes", "a <tool_call> is a tag <tool", "a <tool_call> is a tag <tool", []),
    ("hermes", "<tool_call>{oops}</tool_call> ", "<tool_call>{oops}</tool_call> ", []),
    ("hermes", CALL, CALL, []),
    ("llama3_json", LLAMA_CALL, "", ONE),
    ("llama3_json", f'<|python_tag|>{LLAMA_CALL}; {{"name": "clock"}}', "", [*ONE, CLOCK]),
    ("llama3_json", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    ("llama3_json", f"Like this: {LLAMA_CALL}", f"Like this: {LLAMA_CALL}", []),
]


def read(format, parts):
    reader = ToolCallParser(
        ToolOptions(CALL_FORMATS[format], {"weather": {}, "clock": {}}, False, True)
    )
    text, calls = "", {}
    for number, part in enumerate(parts, 1):
        for piece in reader.add(part, is_last=number == len(parts)):
            if isinstance(piece, str):
                text += piece
            else:
                calls.setdefault(piece.number, [piece.name, ""])[1] += piece.arguments
    return text, list(calls.values())


@pytest.mark.parametrize(("format", "answer", "text", "calls"), READINGS)
def test_answer_is_read_as_text_and_calls(format, answer, text, calls):
    read_text, read_calls = read(format, list(answer))
    assert (read_text, [(name, json.loads(each)) for name, each in read_calls]) == (text, calls)


@pytest.mark.parametrize("format", CALL_FORMATS)
def test_any_split_of_any_answer_reads_the_same(format):
    rng = random.Random(0)
    bits = [TAGGED, CALL, LLAMA_CALL, "<tool_call>", "</tool_call>", CALL[:33], *'{}"\\ \n;a']
    for _ in range(3000):
        answer = "".join(rng.choices(bits, k=rng.randint(1, 6)))
        cuts = sorted(rng.choices(range(len(answer) + 1), k=rng.randint(1, 20)))
        parts = [answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(format, parts) == read(format, [answer]), answer


TLS = ssl.create_default_context()
"""Shared, since an SDK that makes its own takes longer over that than over a request."""


async def by_openai(client, stream, **fields):
    url, http = client.url + "/v1", openai.DefaultAsyncHttpxClient(verify=TLS)
    async with openai.AsyncOpenAI(base_url=url, api_key="-", http_client=http) as sdk:
        asked = ASKED | {"tools": CHAT_TOOLS} | fields
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await sdk.chat.completions.create(stream=True, **asked):
                state.handle_chunk(chunk)
            [choice] = state.current_completion_snapshot.choices
        else:
            [choice] = (await sdk.chat.completions.create(**asked)).choices
    calls = choice.message.tool_calls or []
    assert len({each.id for each in calls}) == len(calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    functions = [(each.function.name, json.loads(each.function.arguments)) for each in calls]
    return choice.message.content or "", functions


async def by_anthropic(client, stream, **fields):
    http = anthropic.DefaultAsyncHttpxClient(verify=TLS)
    async with anthropic.AsyncAnthropic(base_url=client.url, api_key="-", http_client=http) as sdk:
        asked = ASKED | {"tools": MESSAGE_TOOLS} | fields
        if stream:
            async with sdk.messages.stream(**asked) as events:
                message = await events.get_final_message()
        else:
            message = await sdk.messages.create(**asked)
    calls = [(each.name, each.input) for each in message.content if each.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return "".join(each.text for each in message.content if each.type == "text"), calls


@pytest.mark.parametrize("format", ["hermes", pytest.param("llama3_json", marks=pytest.mark.slow)])
async def test_both_sdks_get_the_same_calls_streamed_or_not(servers, llama, monkeypatch, format):
    replica = await servers.replica(llama, chat_template=template(format))
    for answer, text, calls in [each[1:] for each in READINGS if each[0] == format]:
        script(monkeypatch, answer)
        for ask in (by_openai, by_anthropic):
            assert [await ask(replica, stream) for stream in (False, True)] == [(text, calls)] * 2


async def test_calls_can_be_forbidden_or_limited_to_one(servers, llama, monkeypatch):
    replica = await servers.replica(llama, chat_template=template("hermes"))
    script(monkeypatch, TAGGED * 2)
    assert await by_openai(replica, True, tool_choice="none") == (TAGGED * 2, [])
    assert await by_anthropic(replica, True, tool_choice={"type": "none"}) == (TAGGED * 2, [])
    assert await by_openai(replica, True, parallel_tool_calls=False) == ("", ONE)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert await by_anthropic(replica, True, tool_choice=one) == ("", ONE)


async def test_call_that_is_cut_off_says_so_and_loses_nothing(servers, llama, monkeypatch):
    replica = await servers.replica(llama, chat_template=template("hermes"))
    script(monkeypatch, TAGGED)
    asked = ASKED | {"max_tokens": 52}
    [choice] = (await replica.ask("/v1/chat/completions", asked | {"tools": CHAT_TOOLS}))["choices"]
    begun = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert choice["finish_reason"] == "length"
    assert begun and begun != ARGUMENTS and ARGUMENTS.startswith(begun)
    stopped = await replica.ask(
        "/v1/chat/completions", ASKED | {"tools": CHAT_TOOLS, "stop": "unit"}
    )
    assert stopped["choices"][0]["finish_reason"] == "stop"
    message = await replica.ask("/v1/messages", asked | {"tools": MESSAGE_TOOLS})
    assert message["stop_reason"] == "max_tokens"
    assert message["content"][0]["text"].endswith(begun)


@pytest.mark.parametrize("format", CALL_FORMATS)
@pytest.mark.slow
async def test_random_model_is_held_to_a_required_or_named_call(servers, llama, format):
    replica = await servers.replica(llama, chat_template=template(format))
    named = {"type": "function", "function": {"name": "weather"}}
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    for seed, stream in enumerate([False, True] * 2):
        extras = {"extra_body": {"seed": seed}}
        for ask, choice in (
            (by_openai, named),
            (by_anthropic, {"type": "tool", "name": "weather"}),
        ):
            text, [(name, arguments)] = await ask(replica, stream, tool_choice=choice, **extras)
            assert (text, name) == ("", "weather")
            jsonschema.validate(arguments, WEATHER)
        for text, [(name, arguments)] in (
            await by_openai(replica, stream, tool_choice="required", parallel_tool_calls=False),
            await by_anthropic(replica, stream, tool_choice=any_one, **extras),
        ):
            jsonschema.validate(arguments, {"weather": WEATHER, "clock": {"const": {}}}[name])
            assert not text


SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "null"}, {"type": "boolean"}]},
    },
    "required": ["count", "code", "places", "note"],
    "additionalProperties": False,
    "$defs": {"place": WEATHER},
}


def formatted(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


async def test_structured_output_fits_its_schema_unless_it_is_cut(servers, llama):
    replica = await servers.replica(llama)
    sampled = {"n": 16, "temperature": 1.5, "seed": 0} | formatted(SCHEMA)
    chat = await replica.chat("a", max_tokens=400, **sampled)
    texts = [choice["message"]["content"] for choice in chat["choices"]]
    completion = await replica.complete("a", max_tokens=400, **sampled)
    texts += [choice["text"] for choice in completion["choices"]]
    output = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    texts.append((await replica.ask("/v1/messages", ASKED | output))["content"][0]["text"])
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 16
    [cut] = (await replica.chat("a", max_tokens=5, **formatted(SCHEMA)))["choices"]
    assert cut["finish_reason"] == "length"
    [any_object] = (await replica.chat("a", response_format={"type": "json_object"}))["choices"]
    assert any_object["message"]["content"].startswith("{")


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
async def test_sdk_sends_its_parsed_answer_back_in_the_next_turn(servers, llama):
    class Verdict(pydantic.BaseModel):
        is_wet: bool

    replica = await servers.replica(llama)
    async with openai.AsyncOpenAI(base_url=replica.url + "/v1", api_key="-") as sdk:
        first = await sdk.chat.completions.parse(response_format=Verdict, **ASKED)
        turns = {"messages": [*ASKED["messages"], first.choices[0].message, *ASKED["messages"]]}
        second = await sdk.chat.completions.parse(response_format=Verdict, **ASKED | turns)
    assert isinstance(second.choices[0].message.parsed, Verdict)


async def test_long_chain_of_references_is_enforced(servers, llama):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(6000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"6000": {"const": "end"}}}
    answer = await (await servers.replica(llama)).chat("a", max_tokens=20, **formatted(schema))
    assert answer["choices"][0]["message"]["content"] == '"end"'


async def test_schema_whose_masks_hold_up_the_batch_fails_alone(servers, llama, monkeypatch):
    replica = await servers.replica(llama)
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(grammar, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    asked = ASKED | formatted(SCHEMA) | {"n": 64}
    status, message = error_of(await replica.post("/v1/chat/completions", asked))
    assert status == 400 and "takes too long" in message
    assert next(clock) < 2, "masks were made after the time had run out"
    assert (await replica.chat("a"))["choices"]


async def test_what_cannot_be_done_with_tools_or_a_schema_is_refused_with_the_cause(servers, llama):
    replica = await servers.replica(llama, chat_template=template("hermes"))
    tools = {"tools": CHAT_TOOLS}
    lists = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    unique = {"function": {"name": "sort", "parameters": lists}}
    for fields, cause in [
        (tools | {"tool_choice": {"function": {"name": "x"}}}, "'x', which is not in `tools`"),
        (tools | {"tool_choice": "always"}, "`tool_choice`"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, "`tools[0].type`"),
        ({"tools": [{"function": {}}]}, "`name`"),
        (formatted({"type": "colour"}), "cannot be enforced"),
        (formatted({"$ref": "#/$defs/missing"}), "cannot be enforced"),
        (formatted({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (formatted({"const": "ab" * 200_000}), "the limit is 262,144"),
        ({"tools": [*CHAT_TOOLS, unique], "tool_choice": "required"}, "the tool 'sort' cannot"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "`schema`"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "`schema`"),
        (formatted(SCHEMA) | {"min_tokens": 3}, "`min_tokens`"),
    ]:
        status, message = error_of(await replica.post("/v1/chat/completions", ASKED | fields))
        assert status == 400 and cause in message, message
    unknown = await servers.replica(llama, chat_template=template("xml"))
    assert (
        "--tool-call-parser"
        in error_of(await unknown.post("/v1/chat/completions", ASKED | tools))[1]
    )
    told = await servers.replica(llama, chat_template=template("xml"), tool_call_parser="hermes")
    assert (await told.post("/v1/chat/completions", ASKED | tools)).status == 200

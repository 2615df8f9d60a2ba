"""Tool calls and structured output, through both APIs' official SDKs."""

import itertools
import json
import random
import re
import ssl
import types

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support import tiny
from tests.support.servers import cached, error_of
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, WEATHER, script, template
from warmroute_core.pretrained import Pretrained
from warmroute_core.tokenizer import Tokenizer
from warmroute_replica.engine import grammar
from warmroute_replica.output.tool_formats import CALL_FORMATS, ToolOptions, template_format
from warmroute_replica.output.tool_parser import ToolCallParser

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Rain?"}], "max_tokens": 300}
OSLO = {"city": 'O"sl}o 雨', "unit": "celsius"}
ARGUMENTS = json.dumps(OSLO, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA_CALL = CALL.replace("arguments", "parameters")
LLAMA_CLOCK = '{"name": "clock", "parameters": {}}'
LISTED = f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1b2c3d4e"}}, {{"name": "clock", "arguments": {{}}}}]'
THOUGHT = f"<think>\nI could write {TAGGED}, I suppose.\n</think>"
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
    ("hermes", *['<tool_call>{"function": {"name": "sunny"}}</tool_call>'] * 2, []),
    ("llama3_json", LLAMA_CALL, "", ONE),
    ("llama3_json", f'<|python_tag|>{LLAMA_CALL}; {{"name": "clock"}}', "", [*ONE, CLOCK]),
    ("llama3_json", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    ("llama3_json", f"Like this: {LLAMA_CALL}", f"Like this: {LLAMA_CALL}", []),
    ("hermes", f"{THOUGHT}\n\nNo.", f"{THOUGHT}\n\nNo.", []),
    ("hermes", f'{THOUGHT}\n\n<tool_call>{{"name": "clock"}}</tool_call>', THOUGHT, [CLOCK]),
    ("hermes", f"\n<think>{TAGGED} or", f"\n<think>{TAGGED} or", []),
    ("hermes", f"Well. {THOUGHT}", f"Well. {THOUGHT}", []),
    ("hermes", f"I will fix the <think> tag.\n{TAGGED}", "I will fix the <think> tag.", ONE),
    (
        "hermes",
        TAGGED.replace("celsius", "<think>") * 2,
        "",
        [("weather", OSLO | {"unit": "<think>"})] * 2,
    ),
    *(
        ("llama3_json", LLAMA_CALL + each + LLAMA_CLOCK, "", [*ONE, CLOCK])
        for each in ("", "\n", ", ")
    ),
    ("llama3_json", f"<|python_tag|>[{LLAMA_CALL}, {LLAMA_CLOCK}]", "", [*ONE, CLOCK]),
    (
        "llama3_json",
        f"<function=weather>{ARGUMENTS}</function>\n<function=clock>{{}}</function>",
        "",
        [*ONE, CLOCK],
    ),
    ("llama3_json", f'{{"type": "function", "function": {LLAMA_CALL}}}', "", ONE),
    (
        "llama3_json",
        f"<think>{LLAMA_CLOCK}</think>\n{LLAMA_CALL}",
        f"<think>{LLAMA_CLOCK}</think>",
        ONE,
    ),
    ("llama3_json", '[{"name": "Ada"}, 2]', '[{"name": "Ada"}, 2]', []),
    ("llama3_json", "<function=sine>{}", "<function=sine>{}", []),
    ("mistral", LISTED, "", [*ONE, CLOCK]),
    ("mistral", f"One moment. [TOOL_CALLS] [{CALL}]", "One moment.", ONE),
    ("mistral", f"[{CALL}] [TOOL_CALLS] no", f"[{CALL}] [TOOL_CALLS] no", []),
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
    bits += [
        "<think>",
        "</think>",
        "<function=clock>",
        "</function>",
        "[TOOL_CALLS]",
        LISTED,
        *"[],",
    ]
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
            state = ChatCompletionStreamState()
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


@pytest.mark.parametrize("format", CALL_FORMATS)
@pytest.mark.slow
async def test_both_sdks_get_the_same_calls_streamed_or_not(servers, llama, monkeypatch, format):
    replica = await servers.replica(llama, chat_template=template(format))
    for answer, text, calls in [each[1:] for each in READINGS if each[0] == format]:
        script(monkeypatch, answer)
        for ask in (by_openai, by_anthropic):
            assert [await ask(replica, stream) for stream in (False, True)] == [(text, calls)] * 2


async def test_thinking_that_the_prompt_opened_holds_no_call(servers, llama, monkeypatch):
    opens = "{% if add_generation_prompt %}<think>\n{% endif %}"
    replica = await servers.replica(llama, chat_template=template("hermes") + opens)
    named = {"type": "function", "function": {"name": "clock"}}
    assert await by_openai(replica, True, tool_choice=named) == ("", [CLOCK])
    thought = THOUGHT.removeprefix("<think>\n")
    script(monkeypatch, f"{thought}\n{TAGGED}")
    assert await by_openai(replica, True) == (thought, ONE)
    for begun, expected in (
        ("<think>Hm.", (thought, 1)),
        ("<think></think>", ("I could write, I suppose.\n</think>", 2)),
    ):
        messages = [*ASKED["messages"], {"role": "assistant", "content": begun}]
        text, calls = await by_anthropic(replica, False, messages=messages)
        assert (text, len(calls)) == expected


@pytest.mark.parametrize(
    ("format", "answer"),
    [("hermes", TAGGED * 2), ("llama3_json", f"{LLAMA_CALL}; {LLAMA_CLOCK}"), ("mistral", LISTED)],
)
async def test_two_calls_and_their_results_can_be_sent_back(
    servers, llama, monkeypatch, format, answer
):
    """Llama's template takes one call in a message, and Mistral's only short ids."""
    settings = {"chat_template": template(format)}
    gateway = await servers.gateway([await servers.replica(llama, **settings)], **settings)
    script(monkeypatch, answer)
    asked = {"tools": CHAT_TOOLS, "max_tokens": 300, "return_token_ids": True}
    message = (await gateway.chat(ASKED["messages"], **asked))["choices"][0]["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(message["tool_calls"], ("Sunny", "Noon"), strict=True)
    ]
    turns = [*ASKED["messages"], message, *reversed(results)]
    await gateway.chat(turns, **asked | {"max_tokens": 1})
    again = await gateway.chat(turns, **asked | {"max_tokens": 1})
    assert again["predicted"] == cached(again) == (again["usage"]["prompt_tokens"] - 1) // 16 * 16
    prompt = tiny.byte_level_tokenizer().decode(again["prompt_token_ids"]).partition("Rain?")[2]
    assert (
        re.findall("weather|clock|Sunny|Noon", prompt)
        == {
            "hermes": ["weather", "weather", "Noon", "Sunny"],
            "llama3_json": ["weather", "Sunny", "clock", "Noon"],
            "mistral": ["weather", "clock", "Noon", "Sunny"],
        }[format]
    )


def with_messages(each):
    return f"{{% for m in messages %}}{{{{ m.content }}}}{each}{{% endfor %}}"


IN_A_MESSAGE = with_messages("{% if m.role == 'system' and 'tools' in m %}{{ m.tools }}{% endif %}")
"""As Phi-4-mini's."""
AFTER_SYSTEM = with_messages("{% if m.role == 'system' %}{{ tools | tojson }}{% endif %}")


@pytest.mark.parametrize(
    "source",
    [IN_A_MESSAGE, AFTER_SYSTEM, "{% if tools %}Use your tools.{% endif %}" + with_messages("")],
)
async def test_tools_that_the_model_would_not_see_are_refused(servers, llama, source):
    replica = await servers.replica(llama, chat_template=source)
    asked = ASKED | {"messages": [{"role": "user", "content": "weather clock"}], "max_tokens": 1}
    for path, tools in (("/v1/chat/completions", CHAT_TOOLS), ("/v1/messages", MESSAGE_TOOLS)):
        status, message = error_of(await replica.post(path, asked | {"tools": tools}))
        assert status == 400 and "does not print `tools`" in message
    with_system = await replica.post("/v1/messages", asked | {"tools": tools, "system": "a"})
    assert with_system.status == (200 if source == AFTER_SYSTEM else 400)


async def test_documents_that_the_model_would_not_see_are_refused(servers, llama):
    replica = await servers.replica(llama, chat_template="Cite documents." + with_messages(""))
    refused = await replica.post("/v1/chat/completions", ASKED | {"documents": [{"text": "a"}]})
    assert error_of(refused) == (400, "This model's chat template does not use `documents`.")


@pytest.mark.parametrize(
    ("call", "format"),
    [
        ('<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', "hermes"),
        ('{"name": "NAME", "parameters": ARGUMENTS}', "llama3_json"),
        ('[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS, "id": "1"}]', "mistral"),
        ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", None),
        ("<tool_call>\n<function=NAME>\n<parameter=a>\nVALUE\n</parameter></function>", None),
        ('[NAME(a="VALUE")]', None),
    ],
)
def test_format_is_the_one_that_the_template_prints(call, format):
    for word, value in (
        ("NAME", "name"),
        ("ARGUMENTS", "arguments | tojson"),
        ("VALUE", "arguments.a"),
    ):
        call = call.replace(word, f"{{{{ c.function.{value} }}}}")
    source = with_messages(f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}")
    tokenizer = Tokenizer(
        Pretrained.of(tiny.byte_level_tokenizer()), "{{ tools | tojson }}" + source
    )
    assert template_format(tokenizer) == CALL_FORMATS.get(format)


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
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "format.schema`"),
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

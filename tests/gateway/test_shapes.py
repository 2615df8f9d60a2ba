"""Every shape of request has keys that its next turn extends, and that other content does not."""

import json

import pytest

from tests.support import tiny
from tests.support.stand_ins import echo
from warmroute_core.chain import HashChain
from warmroute_core.chat import VLLM_RULES, Chat
from warmroute_core.pretrained import Pretrained
from warmroute_core.scope import Scope
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.engines.sglang import Sglang
from warmroute_gateway.pipeline.apis import APIS
from warmroute_gateway.prompts import shapes
from warmroute_gateway.prompts.hasher import PromptHasher
from warmroute_gateway.prompts.reader import PromptReader
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.routing.prompt import Usage

pytestmark = pytest.mark.usefixtures("allowance")

SCOPE, TEXT = Scope("m"), tiny.words(100, seed=0)
TEMPLATE = "{{ mood }}{{ tools | tojson }}" + tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{{ m.tool_calls | default([]) | tojson }}"
)


@pytest.fixture(params=["tokens", "text"])
def reader(request):
    reader = PromptReader(chain := HashChain(4))
    if request.param == "tokens":
        reader.hasher = PromptHasher(
            Tokenizer(Pretrained.of(tiny.byte_level_tokenizer()), TEMPLATE), chain
        )
    return reader


def shared(one, other):
    """The share of the first prompt's blocks that the second starts with too."""
    return len(set(one.keys) & set(other.keys)) / len(one.keys)


def chat(argument, turns):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": argument}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": TEXT}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    return {"tools": tools, "messages": [{"role": "user", "content": TEXT}, *turn * turns]}


def anthropic(argument, turns):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": json.loads(argument)}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "text", "text": TEXT}],
    }
    turn = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    billing = {"type": "text", "text": f"x-anthropic-billing-header: {turns}"}
    system = {"type": "text", "text": TEXT, "cache_control": {"ttl": f"{turns}m"}}
    tools = [{"name": "f", "input_schema": {}}]
    return {"system": [billing, system], "tools": tools, "messages": turn * turns}


def responses(argument, turns):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": argument}
    output = {"type": "function_call_output", "call_id": "1", "output": TEXT}
    tools = [{"type": "function", "name": "f"}, {"type": "web_search"}]
    return {"instructions": TEXT, "tools": tools, "input": [call, output] * turns}


@pytest.mark.parametrize(
    ("method", "make"),
    [("read_chat", chat), ("read_messages", anthropic), ("read_responses", responses)],
)
async def test_tool_calls_are_part_of_the_prefix(reader, method, make):
    read = getattr(reader, method)
    first = await read(make('{"a": 1}', 1), SCOPE)
    assert shared(first, await read(make('{"a": 1}', 2), SCOPE)) > 0.95
    assert 0.3 < shared(first, await read(make('{"a": 2}', 1), SCOPE)) < 0.8


async def test_match_ends_at_a_different_image_and_its_size_does_not_count(reader):
    async def read(data):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + data}}
        text = {"type": "text", "text": TEXT}
        body = {"messages": [{"role": "user", "content": [text, image, text]}]}
        return await reader.read_chat(body, SCOPE)

    first = await read("A" * 100_000)
    assert (first.exact, first.length < 1500) == (False, True)
    assert first.keys == (await read("A" * 100_000)).keys
    assert 0.15 < shared(first, await read("A" * 99_999 + "B")) < 0.7


async def test_image_has_keys_of_its_own_even_with_no_text(reader):
    images = [{"type": "image_url", "image_url": {"url": f"data:,{name}"}} for name in "ab"]
    bodies = [{"messages": [{"role": "user", "content": [image]}]} for image in images]
    first, second = [await reader.read_chat(body, SCOPE) for body in bodies]
    assert len(set(first.keys) - set(second.keys)) >= 256 // 16


async def test_template_variables_are_part_of_the_prefix(reader):
    calm, cross = [
        await reader.read_chat(chat("{}", 1) | {"chat_template_kwargs": {"mood": mood}}, SCOPE)
        for mood in ("calm", "cross")
    ]
    assert shared(calm, cross) < 0.05


@pytest.mark.parametrize(
    "method", ["read_chat", "read_completion", "read_messages", "read_responses"]
)
@pytest.mark.parametrize("junk", [None, 5, "a", [5, "a"], [{}], [{"content": [None]}], [[[]]], {}])
async def test_request_that_cannot_be_read_is_still_routed(reader, method, junk):
    body = dict.fromkeys(["messages", "prompt", "input", "tools", "system"], junk)
    assert (await getattr(reader, method)(body, SCOPE)).scope == SCOPE


def test_sglang_prints_only_the_chosen_tool_in_the_clients_order():
    tools = [{"function": {"parameters": {}, "name": name}} for name in "fg"]
    [tool] = Sglang.rules.tools(Chat([], tools, {"function": {"name": "g"}}))
    assert list(tool["function"].items()) == [
        ("parameters", {}),
        ("name", "g"),
        ("description", None),
    ]
    assert Sglang.rules.tools(Chat([], tools, "none")) is None


@pytest.mark.parametrize("as_blocks", [False, True])
@pytest.mark.parametrize(("rules", "hits"), [(VLLM_RULES, True), (Sglang.rules, False)])
async def test_billing_line_is_in_the_prefix_only_where_the_engine_keeps_it(
    reader, rules, hits, as_blocks
):
    def system(number):
        texts = [f"x-anthropic-billing-header: cch={number};", TEXT * 3]
        return [{"type": "text", "text": text} for text in texts] if as_blocks else "\n".join(texts)

    ask = [{"role": "user", "content": "a"}]
    for read, make in (
        (reader.read_messages, lambda n: {"system": system(n), "messages": ask}),
        (
            reader.read_chat,
            lambda n: {"messages": [{"role": "system", "content": system(n)}, *ask]},
        ),
    ):
        share = shared(await read(make(1), SCOPE, rules), await read(make(2), SCOPE, rules))
        assert share == 1 if hits else share < 0.2


@pytest.mark.parametrize(
    ("method", "make"), [("read_messages", anthropic), ("read_responses", responses)]
)
async def test_sglang_says_that_another_apis_tools_are_not_strict(reader, method, make):
    read, body = getattr(reader, method), make("{}", 1) | {"system": None}
    tools = [{"type": "function", "name": "f", "input_schema": {}}] * 20
    grown = [
        (await read(body | {"tools": tools}, SCOPE, rules)).length
        - (await read(body | {"tools": tools[:1]}, SCOPE, rules)).length
        for rules in (VLLM_RULES, Sglang.rules)
    ]
    assert grown[1] - grown[0] > 19 * 3


async def test_text_and_calls_of_one_response_are_one_turn(reader):
    text = {"role": "assistant", "content": TEXT}
    item = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    as_items = await reader.read_responses({"input": [text, item, item]}, SCOPE)
    as_chat = await reader.read_chat({"messages": [text | {"tool_calls": [call, call]}]}, SCOPE)
    assert (as_items.keys, "tool_calls" in text) == (as_chat.keys, False)


@pytest.mark.parametrize(
    ("engines", "template", "reads"),
    [
        (["sglang"], TEMPLATE, 1),
        (["vllm"], TEMPLATE, 1),
        (["vllm", "llamacpp"], tiny.CHAT_TEMPLATE, 1),
        (["vllm", "llamacpp"], TEMPLATE, 2),
        (["vllm", "sglang"], tiny.CHAT_TEMPLATE, 2),
    ],
)
async def test_chat_is_read_once_for_each_way_that_the_fleet_reads_it(
    servers, llama, monkeypatch, engines, template, reads
):
    stand_ins = [await servers.stand_in(echo, llama, engine) for engine in engines]
    gateway = await servers.gateway(stand_ins, chat_template=template)
    texts, chain = [], PromptHasher.chain

    def note(self, scope, text, limit, **options):
        texts.append(text)
        return chain(self, scope, text, limit, **options)

    monkeypatch.setattr(PromptHasher, "chain", note)
    body = chat("{}", 1)
    await gateway.chat([{"role": "user", "content": ["a", "b"]}, *body["messages"]])
    assert len(texts) == len(set(texts)) == reads


def test_usage_of_an_anthropic_stream_adds_up_over_its_events():
    scanner = AnswerScanner(lambda: None, APIS["/v1/messages"].markers)
    start = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5}
    for event in ({"message": {"usage": start}}, {"usage": {"output_tokens": 7}}):
        scanner.see_events(b"event: x\r\ndata: %b\r\n\r\n" % json.dumps(event).encode())
    assert scanner.usage == Usage(100, 7, 90)


def test_responses_stream_has_events_before_its_first_token():
    firsts = []
    scanner = AnswerScanner(lambda: firsts.append(1), APIS["/v1/responses"].markers)
    scanner.see_events(b'data: {"type":"response.created"}\n\n')
    assert not firsts
    for _ in range(2):
        scanner.see_events(b'data: {"type":"response.output_text.delta"}\n\n')
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 8}}
    scanner.see_events(
        b"data: %b\n\n" % json.dumps({"response": {"id": "r", "usage": usage}}).encode()
    )
    assert (firsts, scanner.answer_id, scanner.usage) == ([1], "r", Usage(9, 2, 8))


@pytest.mark.parametrize(
    ("method", "make", "is_sorted"),
    [
        ("read_chat", chat, True),
        ("read_messages", anthropic, True),
        ("read_responses", responses, False),
    ],
)
async def test_vllm_sorts_a_past_calls_keys_on_every_route_but_responses(
    reader, method, make, is_sorted
):
    read, body = getattr(reader, method), make('{"a": 1}', 2)
    on_vllm, as_written = await read(body, SCOPE, VLLM_RULES), await read(body, SCOPE)
    assert (on_vllm.keys != as_written.keys) == is_sorted


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def texts(*each):
    return [{"type": "text", "text": text} for text in each]


ASK = said("user", TEXT)
THOUGHT = {"type": "reasoning", "content": texts("Hm.")}
OUTPUT = {"type": "function_call_output", "call_id": "1", "output": texts("a", "b")}
SERVER_TOOL = {"type": "web_search_20250305", "name": "web_search"}
STRICT_TOOL = {"name": "f", "input_schema": {}, "strict": True}
FUNCTION = {"name": "f", "parameters": {}, "strict": True}
ON_SGLANG = [
    ({"system": texts("a", "", "b"), "messages": [ASK]}, [said("system", "a\nb"), ASK]),
    ({"messages": [ASK, said("assistant", TEXT)]}, [ASK, ASK]),
    ({"messages": [ASK], "tools": [SERVER_TOOL]}, [ASK]),
    ({"input": [said("developer", "a"), ASK]}, [said("system", "Developer instructions:\na"), ASK]),
    (
        {"input": [said("developer", texts("a", "b")), ASK]},
        [said("system", "Developer instructions:\na b"), ASK],
    ),
    ({"input": [OUTPUT, ASK]}, [said("tool", "ab", tool_call_id="1"), ASK]),
]
ON_BOTH = [
    ({"messages": [ASK], "tools": [STRICT_TOOL]}, [ASK]),
    (
        {"input": [THOUGHT, said("assistant", "a"), ASK]},
        [said("assistant", "a", reasoning="Hm."), ASK],
    ),
    ({"input": [{"type": "reasoning", "summary": []}, ASK]}, [ASK]),
]


@pytest.mark.parametrize(
    ("rules", "body", "messages"),
    [(Sglang.rules, *each) for each in ON_SGLANG + ON_BOTH]
    + [(VLLM_RULES, *each) for each in ON_BOTH],
)
@pytest.mark.parametrize("reader", ["tokens"], indirect=True)
async def test_another_apis_request_is_the_chat_that_the_engine_makes_of_it(
    reader, rules, body, messages
):
    read = reader.read_responses if "input" in body else reader.read_messages
    is_strict = body.get("tools") == [STRICT_TOOL]
    chat = {"messages": messages, "tools": [{"function": FUNCTION}] * is_strict}
    converted, given = await read(body, SCOPE, rules), await reader.read_chat(chat, SCOPE, rules)
    assert converted.keys == given.keys != []


def test_run_of_calls_is_one_turn_and_the_request_is_left_as_it_was():
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    begun = {"role": "assistant", "content": "a", "tool_calls": []}
    result = {"type": "function_call_output", "call_id": "1", "output": "b"}
    chat = shapes.from_responses({"input": [begun, call, call, call, result, call, call]})
    assert [len(each.get("tool_calls", ())) for each in chat["messages"]] == [3, 0, 2]
    assert begun["tool_calls"] == []

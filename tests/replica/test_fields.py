"""Each field of a request is acted on, ignored because it is unknown, or refused by name."""

import json
import logging
import math
import re

import pytest

from tests.support import tiny
from tests.support.servers import error_of, token_ids
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, WEATHER, template
from warmroute_replica.api.fields import ChatFields, CompletionFields
from warmroute_replica.api.other_fields import MAX_LOGGED_NAMES

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
USER = {"role": "user", "content": "the river"}
TEXT = {"type": "text", "text": "the river"}
ASKED = {
    CHAT: {"messages": [USER], "max_tokens": 4},
    COMPLETIONS: {"prompt": "the river", "max_tokens": 4},
    MESSAGES: {"messages": [USER], "max_tokens": 4},
}


@pytest.fixture
async def replica(servers, llama):
    return await servers.replica(llama, chat_template=template("hermes"))


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.WARNING)
    return lambda: [each.message for each in caplog.records if "other_fields" in each.name]


def with_extra(extra):
    """A request to each API, with `extra(place)` added to every object that has fields."""
    part, function = TEXT | extra("part"), {"name": "clock", "arguments": "{}"} | extra("called")
    call = {"id": "a", "type": "function", "function": function} | extra("call")
    answer = {"role": "assistant", "content": None, "tool_calls": [call]} | extra("message")
    tool = {"function": CHAT_TOOLS[0]["function"] | extra("function")} | extra("tool")
    use = {"type": "tool_use", "id": "a", "name": "clock", "input": {}} | extra("use")
    result = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT | extra("inner")]}
    turns = [USER | extra("turn"), {"role": "assistant", "content": [use]}]
    return {
        CHAT: extra("chat")
        | {"messages": [USER, answer, USER | {"content": [part]}], "tools": [tool]},
        COMPLETIONS: extra("completion")
        | {
            "stream_options": extra("options"),
            "response_format": {"type": "text"} | extra("format"),
        },
        MESSAGES: extra("messages")
        | {"messages": [*turns, USER | {"content": [result | extra("result")]}]}
        | {"system": [TEXT | extra("system")], "tools": [MESSAGE_TOOLS[0] | extra("custom")]},
    }


async def said(replica, path, fields):
    answer = await replica.ask(path, ASKED[path] | fields)
    return answer.get("choices") or answer["content"]


async def test_unknown_field_anywhere_changes_nothing_and_is_logged_once(replica, logged):
    names = []

    def extra(place):
        names.append(f"new_in_{place}")
        return {names[-1]: {"a": [1]}, "provider_specific_fields": {"refusal": None}}

    plain = with_extra(lambda _: {})
    for path, fields in [*with_extra(extra).items()] * 2:
        assert await said(replica, path, fields) == await said(replica, path, plain[path])
    found = [re.search("'(.*)'", line)[1] for line in logged()]
    assert sorted(found) == sorted([*names, "provider_specific_fields"])


async def test_log_of_unknown_fields_is_escaped_and_bounded(replica, logged):
    await said(replica, CHAT, {"temprature": 0, "a\nERROR \x1b[2J": 1, "b" * 10_000: 1})
    typo, odd, long = logged()
    assert typo == "Ignoring the unknown field 'temprature'. Was `temperature` meant?"
    assert odd.isprintable() and len(long) < 200
    for batch in range(2):
        await said(replica, CHAT, {f"field_{batch}_{number}": 1 for number in range(1000)})
    assert len(logged()) == MAX_LOGGED_NAMES
    assert "No further names" in logged()[-1]


async def test_hints_are_served_without_a_word(replica, logged):
    for path, fields in [
        (CHAT, {"verbosity": "low"}),
        (CHAT, {"stream_options": {"include_obfuscation": False}, "guided_decoding_backend": "a"}),
        (COMPLETIONS, {"best_of": 1, "return_tokens_as_token_ids": False}),
        (MESSAGES, {"speed": "fast"}),
        (MESSAGES, {"output_config": {"effort": "low"}, "mcp_servers": []}),
    ]:
        assert await said(replica, path, fields) == await said(replica, path, {})
    assert not logged()


async def test_field_or_block_that_cannot_be_honoured_is_refused_by_name(replica):
    def saying(*content):
        return {"messages": [USER | {"content": [TEXT, *content]}]}

    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "hologram"}]}
    for path, fields, name in [
        (CHAT, {"allowed_token_ids": [5]}, "`allowed_token_ids`"),
        (CHAT, {"web_search_options": {}}, "`web_search_options`"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "`chat_template`"),
        (CHAT, {"messages": [USER, USER | {"tools": "[{}]"}]}, "`messages[1].tools`"),
        (CHAT, {"messages": [USER | {"function_call": {"name": "f"}}]}, "].function_call`"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "outputs.structural_tag`"),
        (CHAT, {"guided_choice": []}, "`guided_choice`"),
        (CHAT, {"guided_regex": "(a"}, "`guided_regex`"),
        (CHAT, {"guided_json": "[1"}, "`guided_json`"),
        (CHAT, {"guided_grammar": "root ::= ("}, "`guided_grammar`"),
        (CHAT, {"guided_grammar": "root ::= " + "(" * 5000}, "`guided_grammar`"),
        (CHAT, {"guided_grammar": "root ::= " + '"a" ' * 5000}, "the limit is 16,384"),
        (CHAT, {"structured_outputs": {"grammar": "start: missing"}}, "outputs.grammar`"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["b"]}, "`guided_regex` and `guided_choice`"),
        (CHAT, saying({"type": "hologram", "text": "a"}), "'hologram'"),
        (COMPLETIONS, {"truncate_prompt_tokens": 2}, "`truncate_prompt_tokens`"),
        (COMPLETIONS, {"echo": True, "logprobs": 0, "stream": True, "n": 2}, "`echo`"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        (MESSAGES, {"thread": {"type": "continue"}}, "`thread`"),
        (MESSAGES, saying({"type": "server_tool_use"}), "'server_tool_use'"),
        (MESSAGES, saying(result), "'hologram'"),
        (MESSAGES, {"system": [{"type": "hologram", "text": "a"}]}, "'hologram'"),
    ]:
        status, message = error_of(await replica.post(path, ASKED[path] | fields))
        assert status == 400 and name in message, message


async def test_nan_or_infinity_in_any_number_is_refused_by_name(replica, monkeypatch):
    monkeypatch.setattr("warmroute_core.overload.manager.parse_if_light", json.loads)

    def cases(bad):
        for path, fields in ((CHAT, ChatFields), (COMPLETIONS, CompletionFields)):
            for name in set(fields.__struct_fields__) - {"parallel_tool_calls"}:
                yield path, {name: bad}, name
        yield CHAT, {"logit_bias": {"5": bad}}, "logit_bias"
        yield CHAT, {"cache_retention": {"priority": 1, "ttl_s": bad}}, "cache_retention.ttl_s"
        yield CHAT, {"guided_json": {"type": "number", "maximum": bad}}, "guided_json"
        yield CHAT, {"length_penalty": bad}, "length_penalty"
        yield COMPLETIONS, {"prompt": [5, bad]}, "prompt"
        for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", "priority"):
            yield MESSAGES, {name: bad}, name

    for bad in (math.nan, math.inf, -math.inf):
        for path, fields, name in cases(bad):
            status, message = error_of(await replica.post(path, ASKED[path] | fields))
            assert status == 400 and f"`{name}" in message, message


CHOICES = ["warm", 'c"o\\ld', "雨🙂\x7f", "warmer"]
ONE_OF = "|".join(map(re.escape, CHOICES))
FORMS = [
    ("choice", CHOICES, ONE_OF),
    ("choice", [*map(str, range(3000))], r"[12]?\d{1,3}"),
    ("grammar", '?start: "a" | "b"', "a|b"),
    ("regex", r"\d{2}/[a-c]{3}", r"\d{2}/[a-c]{3}"),
    ("regex", r"^(yes|no)\n$", r"(yes|no)\n"),
    ("grammar", 'root ::= "x" digit digit\ndigit ::= [0-9]', r"x\d\d"),
    ("grammar", 'start: answer "!"  // a comment\nanswer: "up" | "down"', "(up|down)!"),
    ("json", {"enum": [1, [2]]}, r"1|\[2\]"),
    ("json", '{"type": "boolean"}', "true|false"),
]


async def test_each_of_vllms_forms_holds_the_answer(replica):
    sampled = {"n": 8, "temperature": 2, "seed": 0, "max_tokens": 30}
    for kind, value, pattern in FORMS:
        old, new = {f"guided_{kind}": value}, {"structured_outputs": {kind: value}}
        chats = await said(replica, CHAT, sampled | old) + await said(
            replica, CHAT, sampled | old | new
        )
        texts = {each["message"]["content"] for each in chats}
        texts |= {each["text"] for each in await said(replica, COMPLETIONS, sampled | new)}
        assert len(texts) > 1 and all(re.fullmatch(pattern, each) for each in texts), texts
    [any_object] = await said(replica, CHAT, {"structured_outputs": {"json_object": True}})
    assert any_object["message"]["content"].startswith("{")


async def test_anthropics_older_output_format_holds_the_answer(replica):
    fields = {"output_format": {"type": "json_schema", "schema": WEATHER}, "max_tokens": 200}
    [block] = await said(replica, MESSAGES, fields)
    assert json.loads(block["text"]).keys() == {"city", "unit"}


async def test_echo_puts_each_prompt_before_its_answers_once(replica):
    prompts = ["the river", "a cold 雨"]
    asked = {"prompt": prompts, "n": 2, "max_tokens": 4, "temperature": 0}
    plain = await said(replica, COMPLETIONS, asked)
    expected = [prompts[each["index"] // 2] + each["text"] for each in plain]
    for prompt in (prompts, [*map(tiny.byte_level_tokenizer().encode, prompts)]):
        asked |= {"prompt": prompt, "echo": True}
        assert [each["text"] for each in await said(replica, COMPLETIONS, asked)] == expected
        streamed = [""] * 4
        for event in await replica.stream(COMPLETIONS, asked):
            streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
        assert streamed == expected
    resume = {"warmroute_resume": {"id": "a", "created": 1, "token_ids": [5]}}
    rest = await replica.stream(COMPLETIONS, ASKED[COMPLETIONS] | resume | {"echo": True})
    assert "the river" not in "".join(each["choices"][0]["text"] for each in rest)


async def test_echo_in_a_chat_repeats_an_answer_that_was_begun(replica):
    assert await said(replica, CHAT, {"echo": True}) == await said(replica, CHAT, {})
    begun = {"messages": [USER, {"role": "assistant", "content": [TEXT]}], "temperature": 0}
    begun |= {"continue_final_message": True, "add_generation_prompt": False}
    [plain] = await said(replica, CHAT, begun)
    [whole] = await said(replica, CHAT, begun | {"echo": True})
    events = await replica.stream(CHAT, ASKED[CHAT] | begun | {"echo": True})
    streamed = "".join(each["choices"][0]["delta"]["content"] for each in events)
    assert streamed == whole["message"]["content"] == "the river" + plain["message"]["content"]


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_echo_with_logprobs_scores_the_prompt(replica, max_tokens):
    prompt = "the cold river stone"
    reference = await replica.complete(prompt, max_tokens=3, logprobs=1, prompt_logprobs=0)
    [own] = reference["choices"]
    expected = [each["logprob"] for at in own["prompt_logprobs"][1:] for each in at.values()]
    expected += own["logprobs"]["token_logprobs"][:max_tokens]
    asked = {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 1, "echo": True}
    answer = await replica.complete(**asked)
    [choice] = answer["choices"]
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    assert logprobs["text_offset"][:6] == [0, 1, 3, 8, 14, 20][: 5 + max_tokens]
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", max_tokens)
    assert token_ids(answer) == token_ids(reference)[:max_tokens]
    assert choice["text"] == prompt + (own["text"] if max_tokens else "")
    events = await replica.stream(COMPLETIONS, asked | {"temperature": 0})
    streamed = [token for each in events for token in each["choices"][0]["logprobs"]["tokens"]]
    assert streamed == logprobs["tokens"]


@pytest.mark.parametrize("path", ASKED)
async def test_whole_float_is_taken_for_an_integer(replica, path):
    response = await replica.post(path, ASKED[path] | {"max_tokens": 2.0, "top_k": 1.0})
    usage = json.loads(response.data)["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 2
    for bad in (2.5, -1.0):
        status, message = error_of(await replica.post(path, ASKED[path] | {"max_tokens": bad}))
        assert (status, "`max_tokens`" in message) == (400, True)


async def test_document_block_is_refused_with_what_to_send_instead(replica):
    document = {"type": "document", "source": {"type": "text", "data": "the river"}}
    body = ASKED[MESSAGES] | {"messages": [USER | {"content": [TEXT, document]}]}
    status, message = error_of(await replica.post(MESSAGES, body))
    assert status == 400
    assert "block of type 'document'. Send its content as a `text` block." in message

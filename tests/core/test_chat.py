import json

import msgspec
import pytest

from tests.support import tiny
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError
from warmroute_core.pretrained import Pretrained
from warmroute_core.tokenizer import Tokenizer

PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
WANTS_PARTS = "{% for m in messages %}{% for part in m['content'] %}{% endfor %}{% endfor %}"
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1f3;"


def render(template, *messages, **fields):
    chat = msgspec.convert({"messages": messages} | fields, Chat)
    return Tokenizer(Pretrained.of(tiny.byte_level_tokenizer()), template).render(chat)


def given(*messages, template=""):
    return json.loads(render(template + "{{ messages | tojson }}", *messages))


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def test_parts_are_joined_by_a_newline_and_null_is_empty():
    messages = given(said("user", PARTS, extra=1), said("assistant", None))
    assert messages == [said("user", "one\ntwo"), said("assistant", "")]


def test_template_that_loops_over_content_gets_parts():
    messages = given(said("user", "one"), said("tool", PARTS), template=WANTS_PARTS)
    assert messages == [said("user", PARTS[:1]), said("tool", "one\ntwo")]


@pytest.mark.parametrize(
    ("text", "parsed"), [('{"a": 1}', {"a": 1}), ("", {}), ("[1]", {}), (r'{"a": "\ud83d"}', {})]
)
def test_tool_call_arguments_become_an_object(text, parsed):
    call = {"id": "1", "function": {"name": "f", "arguments": text}}
    [message] = given(said("assistant", None, tool_calls=[call]))
    assert message["tool_calls"] == [{"id": "1", "function": {"name": "f", "arguments": parsed}}]


def test_tools_are_printed_in_a_fixed_order():
    tools = [
        {"function": {"parameters": {"b": 1, "a": 2}, "name": "f", "x": 1}, "type": "function"}
    ]
    assert render("{{ tools[0] | tojson }}", said("user", ""), tools=tools) == (
        '{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"b": 1, "a": 2}}}'
    )


def test_developer_is_system_unless_the_template_knows_it():
    messages = [said("system", "a"), said("user", "b"), said("developer", "c")]
    assert given(*messages) == [said("system", "a\n\nc"), said("user", "b")]
    assert given(*messages, template="{% if 'developer' %}{% endif %}") == messages


@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING}\nrest",
        f"{BILLING}\r\nrest",
        [{"type": "text", "text": f"{BILLING}\nrest"}],
        [{"type": "text", "text": BILLING}, {"type": "text", "text": "rest"}],
    ],
)
def test_billing_line_is_dropped_and_the_rest_is_kept(system):
    assert given(said("system", system)) == [said("system", "rest")]
    rest = [{"type": "text", "text": "rest"}]
    assert given(said("system", system), template=WANTS_PARTS) == [said("system", rest)]


def test_billing_line_stays_where_it_does_not_open_a_system_prompt():
    messages = [said("system", f"a\n{BILLING}"), said("user", f"{BILLING}\nb")]
    assert given(*messages) == messages


def test_empty_part_adds_no_line():
    empty = {"type": "text", "text": ""}
    assert given(said("user", [PARTS[0], empty, PARTS[1]])) == [said("user", "one\ntwo")]


def test_variables_reach_the_template():
    fields = {"chat_template_kwargs": {"mood": "calm"}, "reasoning_effort": "none"}
    assert render("{{ mood }} {{ enable_thinking }}", said("user", ""), **fields) == "calm False"


def test_attributes_are_those_of_jinjas_sandbox():
    template = (
        "{% for m in messages %}{{ m.role }} {{ loop.last }} {{ loop.length }} "
        "{{ m.absent is defined }} {{ loop._length is defined }} {% endfor %}"
        "{{ given.items is callable }} {{ given.pop is defined }} {{ given.__class__ is defined }}"
    )
    fields = {"chat_template_kwargs": {"given": {"items": 1, "pop": 2, "__class__": 3}}}
    text = render(template, said("user", ""), **fields)
    assert text == "user True 1 False False True False False"


def test_templates_own_complaint_is_passed_on():
    with pytest.raises(ApiError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}", said("user", ""))


def test_model_without_a_template_names_the_remedy():
    with pytest.raises(ApiError, match="--chat-template"):
        render("", said("user", ""))


def test_text_equals_transformers_own_with_tools_variables_and_reasoning():
    source = (
        "{{ bos_token }}{{ tools | tojson }}{{ documents }}{{ mood }}{{ add_generation_prompt }}"
        "{% set n = namespace(v=0) %}{% for m in messages %}{% generation %}{{ m | tojson }}"
        "{% endgeneration %}{{ loop.index }}{% endfor %}{{ n.v }}"
    )
    pretrained, function = tiny.byte_level_tokenizer(), {"name": "é", "description": None}
    pretrained.chat_template = source
    tokenizer = Tokenizer(Pretrained.of(pretrained))
    tools = [{"type": "function", "function": function | {"parameters": {}}}]
    for extra in ({}, {"reasoning": "hm", "reasoning_content": "hm"}):
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"} | extra]
        body = {"messages": messages, "tools": tools, "chat_template_kwargs": {"mood": 1}}
        assert tokenizer.render(msgspec.convert(body, Chat)) == pretrained.apply_chat_template(
            messages, tools=tools, mood=1, add_generation_prompt=True, tokenize=False
        )

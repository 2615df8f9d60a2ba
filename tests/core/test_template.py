"""Templates print here just what they print in transformers, and fail where they fail there."""

import random
from pathlib import Path

import msgspec
import pytest
import transformers

from tests.conformance.chats import CHATS
from tests.support import tiny
from warmroute_core.chat import DEFAULT_RULES, VLLM_RULES, Chat
from warmroute_core.errors import ApiError
from warmroute_core.pretrained import Pretrained
from warmroute_core.single_calls import with_single_calls
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.engines.sglang_rules import SglangRules

ROOT = Path(__file__).parents[2]
THINKS = """
{%- set ns = namespace(last_query=-1) %}
{%- for message in messages[::-1] if message.role == 'user' %}
    {%- if not message.content.startswith('<result>') %}
        {%- set ns.last_query = loop.revindex0 %}{% break %}
    {%- endif %}
{%- endfor %}
{{- strftime_now('%Y') ~ documents ~ (tools | tojson(indent=1)) }}
{%- for message in messages %}
    {%- set content = message['content'].split('</think>')[-1].lstrip('\\n') %}
    <{{ message.get('name', message.role) }} {{ loop.index0 }} {{ loop.previtem is defined }}>
    {%- if loop.index > ns.last_query and message.thinking %}{{ message.thinking }}{% endif %}
    {%- for call in message.tool_calls %}
        {%- for name, value in call.function.arguments.items() %}{{ name }}={{ value }}{% endfor %}
    {%- endfor %}
    {%- generation %}{{ content | trim }}{% endgeneration %}{{ eos_token if not loop.last }}
{% endfor %}
"""
TEMPLATES = {
    "plain": tiny.CHAT_TEMPLATE,
    "tools": (ROOT / "docs/smollm2-tools.jinja").read_text(),
    "macros": (ROOT / "tests/conformance/macros.jinja").read_text(),
    "thinks": THINKS,
    "everything": "{# content #}{{ messages | tojson }}{{ tools }}{{ add_generation_prompt }}",
    "named": {"default": tiny.CHAT_TEMPLATE, "tool_use": "{{ tools | length }}"},
    "no default": {"tool_use": "{{ tools | length }}"},
}
EXPRESSIONS = [
    *(f"given.{name}" for name in ("a", "absent", "absent.b", "items", "pop", "first", "_b")),
    *(f"given[{key!r}]" for key in ("a", "absent", "items", "keys", "pop", "__class__", "_b", 0)),
    *("given.get('a')", "given.update(a=2)", "given.keys() | list", "given.get.__self__"),
    *("given.a.append(1)", "given.a.first", "given.a['a']", "given.a.0", "given.absent + 'a'"),
    *("'a b'.split(sep=' ')", "'{0.__class__}'.format(1)", "'{}'.format(1)", "'a'.upper()"),
    *("loop.first", "loop.length", "loop._length", "loop['last']", "loop.cycle(1, 2)"),
    *("namespace(a=1).a", "namespace(a=1).b", "namespace(_a=1)", "namespace(self=1).self"),
    *("namespace({'a': none}).a", "namespace().__class__", "namespace()._Namespace__attrs"),
    *("dict(a=1)", "dict.fromkeys('ab')", "dict.update(given, a=2)", "range(10**9)"),
]


@pytest.fixture(scope="module")
def pretrained():
    return tiny.byte_level_tokenizer()


def random_chats(count):
    """Of the messages and fields of those that engines treat in their own ways."""
    rng = random.Random(0)
    messages = [message for chat in CHATS.values() for message in chat["messages"]]
    messages += [{"role": "assistant", "content": text} for text in (" so ", "a</think>\nb")]
    messages += [{"role": "assistant", "content": "b", "reasoning_content": r} for r in ("", "hm")]
    unfinished = {"continue_final_message": True, "add_generation_prompt": False}
    extras = [{}, {}, unfinished, {"documents": [{"title": "a", "text": "b"}]}]
    for _ in range(count):
        chat = rng.choice([*CHATS.values()])
        more = rng.choices(messages, k=rng.randint(0, 3))
        yield chat | rng.choice(extras) | {"messages": chat["messages"] + more}


def stock_text(pretrained, chat, rules):
    chat, suffix = rules.ending(chat)
    tools = rules.tools(chat)
    try:
        style = rules.style(pretrained.get_chat_template(tools=tools))
        text = pretrained.apply_chat_template(
            rules.messages(chat, style),
            tools=tools,
            documents=chat.documents,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **rules.variables(chat),
        )
    except Exception:
        divided = with_single_calls(chat)
        return divided and stock_text(pretrained, divided, rules)
    return text + suffix


def compare(pretrained, bodies):
    """Gives how many of them the template took."""
    tokenizer, rendered = Tokenizer(Pretrained.of(pretrained)), 0
    for body in bodies:
        chat = msgspec.convert(body, Chat)
        for rules in (DEFAULT_RULES, VLLM_RULES, SglangRules()):
            try:
                text = tokenizer.render(chat, rules)
            except ApiError:
                text = None
            assert text == stock_text(pretrained, chat, rules), body
            rendered += text is not None
    return rendered


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_are_rendered_as_by_transformers(pretrained, name):
    pretrained.chat_template = TEMPLATES[name]
    assert compare(pretrained, random_chats(40)) > 10


@pytest.mark.real_model
def test_a_real_template_renders_as_in_transformers():
    smollm = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert compare(smollm, random_chats(40)) > 100


def test_the_sandbox_allows_and_refuses_what_transformers_does(pretrained):
    given = {"a": [1], "items": 2, "pop": 3, "first": 4, "_b": 5, "__class__": 6}
    body = CHATS["names"] | {"chat_template_kwargs": {"given": given}}
    rendered = 0
    for each in EXPRESSIONS:
        shown = f"{{% set v = {each} %}}{{{{ v is defined }}}} {{{{ v is callable or v }}}}"
        pretrained.chat_template = f"{{% for m in messages %}}{shown}{{% endfor %}}"
        rendered += bool(compare(pretrained, [body]))
    assert 20 < rendered < len(EXPRESSIONS) - 5
    assert given["a"] == [1]

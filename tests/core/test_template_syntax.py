"""Which templates are given content as parts. Each verdict is that of the engine's own function."""

import pytest

from warmroute_core.chat import VLLM_RULES
from warmroute_gateway.engines.sglang import Sglang


def loop(head, body=""):
    return f"{{% for {head} %}}{body}{{% endfor %}}"


def macro(head, body):
    return f"{{% macro {head} %}}{body}{{% endmacro %}}"


def each_turn(body):
    return loop("turn in messages", body)


OVER_TURN, SHOW = loop("p in turn.content"), macro("show(a, body)", loop("p in body"))
VERDICTS = [  # a template, then whether vLLM and SGLang give it parts
    (each_turn("{{ turn.content }}"), False, False),
    (each_turn(OVER_TURN), True, False),
    (loop("message in messages", loop("p in message['content']")), True, True),
    (loop("m in messages[1:]", loop("p in m.content[1:] | selectattr('text')")), True, True),
    (loop("m in messages", loop("p in m.content or []")), False, False),
    (loop("msg in documents", loop("p in msg.content")), False, True),
    (loop("p in messages[0].content"), False, False),
    (
        "{% set a = messages[1:] %}{% set b = a | list %}" + loop("turn in b", OVER_TURN),
        True,
        False,
    ),
    ("{% set n = namespace(rest=messages) %}" + loop("turn in n.rest", OVER_TURN), True, False),
    ("{% set n.rest = messages %}" + loop("turn in n.rest", OVER_TURN), True, False),
    (SHOW + each_turn("{{ show(1, turn.content) }}"), True, False),
    (SHOW + each_turn("{{ show(1, body=turn['content'] | list) }}"), True, False),
    (SHOW + each_turn("{{ show(turn.content, 1) }}"), False, False),
    (SHOW + macro("f(x)", "{{ show(1, x) }}") + each_turn("{{ f(turn.content) }}"), False, False),
    (macro("f(x)", loop("p in x | list")) + each_turn("{{ f(turn.content) }}"), False, False),
    (macro("f(m)", loop("p in m.content")) + each_turn("{{ f(turn) }}"), False, True),
    (macro("f(content)", loop("p in content")), False, False),
    (loop("p in content"), True, False),
    (loop("i, turn in messages | enumerated") + each_turn(OVER_TURN), False, False),
    (each_turn("{%- generation %}" + OVER_TURN + "{% endgeneration -%}{% break %}"), True, False),
    ("{# for p in m.content #}", False, False),
    ("{# the second revision #}", False, True),
]


@pytest.mark.parametrize(("template", "on_vllm", "on_sglang"), VERDICTS)
def test_each_engine_tells_the_content_format_in_its_own_way(template, on_vllm, on_sglang):
    assert VLLM_RULES.style(template).wants_parts == on_vllm
    assert Sglang.rules.style(template).wants_parts == on_sglang

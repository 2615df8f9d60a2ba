"""Tools, chat templates that print them, and a model that says what it is told to."""

import functools

from tests.support import tiny
from warmroute_replica.model.sampler import SampledToken, Sampler

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["celsius", "fahrenheit"]},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
}
CHAT_TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "clock", "description": "The time"}},
]
MESSAGE_TOOLS = [
    {"name": "weather", "description": "Now", "input_schema": WEATHER},
    {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}},
]
_CALLS = {
    "hermes": "{{ '' if loop.first and not m.content else '\n' }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>",
    "llama3_json": "{{ '' if loop.first else raise_exception('One call at a time') }}"
    '{"name": "{{ c.function.name }}", '
    '"parameters": {{ c.function.arguments | tojson }}}',
    "mistral": "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}"
    "{{ raise_exception('An id has 9 characters') if c.id | length != 9 else '' }}"
    ', "id": "{{ c.id }}"}{{ "]" if loop.last else "" }}',
    "xml": "<call {{ c.function.name }}>{{ c.function.arguments.values() | join }}</call>",
}


def template(format):
    start, end = "<|start|>", "<|end|>"
    return (
        f"{{% if tools %}}{start}system\nYou can call these tools:\n"
        f"{{% for tool in tools %}}{{{{ tool | tojson }}}}\n{{% endfor %}}{end}\n{{% endif %}}"
        f"{{% for m in messages %}}{start}{{{{ m.role }}}}\n{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{_CALLS[format]}{{% endfor %}}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}assistant\n{{% endif %}}"
    )


_tokenizer = functools.cache(tiny.byte_level_tokenizer)


def script(monkeypatch, text):
    """Every answer of a tiny model is now this text, and then the end."""
    tokens, places = _tokenizer().encode(text + "<|end|>"), {}

    def sample(_, logits, draws):
        said = [places.setdefault(id(d.state), (d.state, iter(tokens)))[1] for d in draws]
        return [SampledToken(next(each), None) for each in said]

    monkeypatch.setattr(Sampler, "sample", sample)

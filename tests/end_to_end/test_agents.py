"""Tool calls and prompt caching on the real model, through the gateway, with the official SDKs."""

import json
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest

from tests.support import tiny
from tests.support.commands import Command
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, WEATHER

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[2] / "docs/smollm2-tools.jinja"
ASKED = {"model": MODEL, "max_tokens": 60}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    with Command(folder, "up", f"--chat-template={TEMPLATE}") as command:
        command.wait_until_ready()
        yield command


def test_openai_sdk_makes_a_round_trip_whose_next_turn_hits(up):
    messages = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]
    asked = ASKED | {"tools": CHAT_TOOLS, "temperature": 0}
    with openai.OpenAI(base_url=up.url + "/v1", api_key="-", max_retries=0) as sdk:
        named = {"type": "function", "function": {"name": "weather"}}
        first = sdk.chat.completions.create(messages=messages, tool_choice=named, **asked)
        [call] = first.choices[0].message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), WEATHER)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}
        messages += [first.choices[0].message, result]
        second = sdk.chat.completions.create(messages=messages, **asked)
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16


def test_anthropic_sdk_makes_a_round_trip_and_sees_its_prefix_written_and_then_read(up):
    system = [{"type": "text", "text": tiny.words(300, 0), "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": "What is the weather in Oslo, in celsius?"}]
    asked = ASKED | {"tools": MESSAGE_TOOLS, "system": system, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=up.url, api_key="-", max_retries=0) as sdk:
        named = {"type": "tool", "name": "weather"}
        with sdk.messages.stream(messages=messages, tool_choice=named, **asked) as stream:
            first = stream.get_final_message()
        [call] = first.content
        jsonschema.validate(call.input, WEATHER)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow, -3 degrees"}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
        with sdk.messages.stream(messages=messages, **asked) as stream:
            second = stream.get_final_message()
    assert second.content, second
    assert (first.stop_reason, first.usage.cache_read_input_tokens < 300) == ("tool_use", True)
    written = first.usage.cache_read_input_tokens + first.usage.cache_creation_input_tokens
    assert second.usage.cache_read_input_tokens >= written > 300
    assert second.usage.cache_creation_input_tokens == 0

"""`warmroute up` with no arguments, driven by the official OpenAI SDK."""

import json
import subprocess
from pathlib import Path

import openai
import pytest

from tests.support import tiny
from tests.support.commands import Command

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    ["Explain how a canal lock lifts a boat, for a child of eight.", "Now do it in one sentence."],
    ["Write a Python function that merges two sorted lists.", "What is its running time?"],
    ["Translate 'the library closes at six' into French and 日本語.", "And into German?"],
    ["A train covers 180 km in two and a half hours.\nWhat is its speed?", "And in m/s?"],
    ["Suggest a name for a bakery by the sea 🙂", "Give me three more."],
]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Command(tmp_path_factory.mktemp("up"), "up") as command:
        command.wait_until_ready()
        yield command


@pytest.fixture
def sdk(up):
    with openai.OpenAI(base_url=up.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def test_it_runs_two_replicas_and_prints_a_request_that_works(up):
    assert len(up.children()) == 2
    command = up.printed(r"(curl .*\n.*)\n")
    answers = [json.loads(subprocess.check_output(command, shell=True)) for _ in range(2)]
    assert answers[0]["choices"][0]["message"]["content"]
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_sdk_lists_chats_streams_and_completes(sdk):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve(MODEL).id] == [MODEL]
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 30}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = sdk.chat.completions.create(messages=messages, **asked).choices
    assert "Paris" in choice.message.content
    stream = sdk.chat.completions.create(messages=messages, stream=True, **asked)
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
    [choice] = sdk.completions.create(prompt="1, 2, 3, 4,", stop=", 7", **asked).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6", "stop")
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        sdk.completions.create(model="other", prompt="a")


def test_each_second_turn_has_its_first_turns_prompt_cached(sdk, request):
    conversations = CONVERSATIONS
    if file := request.config.getoption("--mt-bench"):
        conversations = [json.loads(line)["turns"] for line in Path(file).read_text().splitlines()]

    def ask(messages):
        return sdk.chat.completions.create(model=MODEL, messages=messages, max_tokens=8)

    chats = [[{"role": "user", "content": opening}] for opening, _ in conversations]
    firsts = [ask(chat) for chat in chats]
    for chat, first, (_, follow_up) in zip(chats, firsts, conversations, strict=True):
        second = ask([*chat, first.choices[0].message, {"role": "user", "content": follow_up}])
        full_blocks = first.usage.prompt_tokens // 16 * 16
        assert second.usage.prompt_tokens_details.cached_tokens >= full_blocks > 0


def test_questions_behind_a_3000_token_prefix_are_98_percent_cached(sdk):
    prefix = " " + tiny.words(3000, seed=0)
    shares = []
    for seed in range(1, 13):
        prompt = f"{prefix} {tiny.words(30, seed)}"
        usage = sdk.completions.create(model=MODEL, prompt=prompt, max_tokens=1).usage
        assert usage.prompt_tokens == 3030
        shares.append(usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens)
    assert shares[0] == 0
    assert min(shares[1:]) >= 0.98

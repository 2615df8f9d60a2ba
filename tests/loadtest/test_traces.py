"""Reading traces, as people save them."""

import codecs
import gzip
import json
import random
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, template
from tests.support.traces import found_by, hashed, invoke, write
from warmroute_loadtest.traces.workloads import WORKLOADS

SYSTEM = tiny.words(300, seed=0)


def chat(seed, **fields):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": tiny.words(50, seed)},
    ]
    return {"model": "m", "messages": messages, **fields}


ROWS = {
    "hashed": [
        hashed(n // 3, [0, 1 + n % 7, 10 + n % 5, 100 + n], session=n % 4) for n in range(40)
    ],
    "real": [{"timestamp": 1000 * (n // 3), "body": chat(n % 9)} for n in range(40)],
}


def shuffled(data):
    return b"".join(random.Random(0).sample(lines := data.splitlines(True), len(lines)))


SAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
    "no last newline": bytes.rstrip,
    "unsorted": shuffled,
    "gzipped": gzip.compress,
    "gzipped twice over": lambda data: gzip.compress(data[:500]) + gzip.compress(data[500:]),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("command", [["analyze"], ["simulate", "--policy=auto", "--host-tokens=0"]])
def test_trace_as_people_save_it_gives_the_same_result(tmp_path, kind, command):
    path = write(tmp_path / "trace.jsonl", ROWS[kind])
    data, expected = path.read_bytes(), found_by(*command, path)
    assert expected["requests"] == 40
    for name, change in SAVED.items():
        path.write_bytes(change(data))
        assert found_by(*command, path) == expected, name


GOOD = json.dumps(hashed(0, [1, 2])).encode() + b"\n"
REAL = json.dumps(chat(0)).encode() + b"\n"


def line(**changes):
    return json.dumps(hashed(0, [1, 2]) | changes).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n \n", "has no requests"),
        (GOOD + b"\n" + GOOD[:30], "line 3: it is cut off"),
        (b"[\n" + GOOD, "line 1: it starts an array"),
        (GOOD + b'{"a": "\xe9"}', "line 2: it is not UTF-8"),
        (GOOD.decode().encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(GOOD * 3)[:-8], "line 4: the compressed file is cut off"),
        (GOOD + line(input_length=-1), "line 2: Expected `int` >= 1 - at `input_length`"),
        (GOOD + line(timestamp=None), "line 2: Object missing required field `timestamp`"),
        (GOOD + line(timestamp="noon"), "line 2: "),
        (GOOD + line(timestamp=1.8e15), "Give milliseconds"),
        (b"PK\x03\x04", "a zip archive"),
        (GOOD + line(input_length=40), "line 2: it has 3 `hash_ids`, but 40 tokens make 1 block"),
        (GOOD + line(version=2), "line 2: `version` is 2"),
        (GOOD + REAL, "line 2: Object missing required field"),
        (REAL + b'{"text": "a"}', "line 2: it has no `hash_ids`, and no `messages`"),
        (REAL + b'{"messages": 5}', "line 2: "),
        (REAL + b'{"messages": [{"role": "wizard"}]}', "line 2: Unknown role 'wizard'"),
        (REAL + b'{"prompt": [1, "a"]}', "line 2: `prompt` is neither"),
        (REAL + b'{"prompt": "a", "timestamp": 1}', "line 1: it has no `timestamp`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_line_is_reported_with_its_number(tmp_path, data, cause):
    (path := tmp_path / "trace").write_bytes(data)
    result = invoke("analyze", path)
    assert result.exit_code == 1
    assert cause in result.stderr and str(path) in result.stderr


def test_missing_file_is_told_the_workloads():
    assert "coding-agent" in invoke("analyze", "agent").stderr


def test_every_wrapping_of_one_request_is_the_same_prompt(tmp_path, llama):
    question = chat(1)["messages"][1:]
    message = {"model": "m", "system": SYSTEM, "messages": question, "tools": MESSAGE_TOOLS[:1]}
    flat_tool = {"type": "function", **CHAT_TOOLS[0]["function"]}
    response = {"model": "m", "instructions": SYSTEM, "input": question, "tools": [flat_tool]}
    body = chat(1, tools=CHAT_TOOLS[:1])
    rows = [
        body,
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"request": body},
        message,
        {"custom_id": "b", "params": message},
        {"requests": [{"custom_id": "c", "params": message}] * 2},
        {"url": "/v1/responses", "body": response},
    ]
    (jinja := tmp_path / "tools.jinja").write_text(template("hermes"))
    for options in ([], [f"--tokenizer={llama}", f"--chat-template={jinja}"]):
        found = found_by("analyze", write(tmp_path / "trace", rows), *options)
        assert (found["requests"], found["prompt_tokens"]) == (8, 8 * found["distinct_tokens"])
        assert any("4 bytes" in note for note in found["notes"]) == (not options)


def test_requests_are_counted_by_their_own_models_tokenizer_and_salts_keep_them_apart(
    tmp_path, llama
):
    tokenizer, rows = (
        tiny.byte_level_tokenizer(),
        [chat(0, model=llama, cache_salt=s) for s in "aab"],
    )
    text = tokenizer.apply_chat_template(
        rows[0]["messages"], add_generation_prompt=True, tokenize=False
    )
    found, tokens = found_by("analyze", write(tmp_path / "t", rows)), len(tokenizer.encode(text))
    assert (found["prompt_tokens"], found["distinct_tokens"]) == (3 * tokens, 2 * tokens)


@pytest.mark.parametrize(
    "times",
    [
        (5000, 95_000),
        ("5000", "95000.0"),
        (1.8e9, 1.8e9 + 90),
        (1.8e12, 1.8e12 + 90_000),
        ("2026-12-01T10:00:00Z", "2026-12-01 11:01:30+01:00"),
    ],
)
def test_times_in_any_usual_form(tmp_path, times):
    for row in (hashed(0, [1]), chat(0)):
        path = write(tmp_path / "trace", [row | {"timestamp": each} for each in times])
        assert found_by("analyze", path)["duration_s"] == 90


def test_long_trace_in_milliseconds_is_not_taken_for_unix_seconds_midway(tmp_path):
    rows = [hashed(day * 86_400, [1]) for day in (0, 11, 12, 50)]
    assert found_by("analyze", write(tmp_path / "trace", rows))["duration_s"] == 50 * 86_400


def test_recording_of_format_version_1_still_opens():
    found = found_by("analyze", Path(__file__).with_name("recording_v1.jsonl"))
    assert (found["requests"], found["prompt_tokens"], found["block_size"]) == (4, 160, 16)
    assert found["max_hit_rate"] == found["recorded_hit_rate"] == 64 / 160


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_set_by_its_seed_and_has_its_kind_of_reuse(name):
    first, same, other = (found_by("analyze", name, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == same != other
    assert first["requests"] == 2000
    least, most = {"single-turn": (0.4, 0.6), "rag": (0.1, 0.4)}.get(name, (0.7, 0.99))
    assert least < first["max_hit_rate"] < most

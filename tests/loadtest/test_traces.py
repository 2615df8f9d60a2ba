"""Reading traces, as people save them."""

import codecs
import gzip
import json
import random
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS, template
from tests.support.traces import found_by, hashed, invoke, notes_of, refusal, write, write_table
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


def objects(data):
    return [json.loads(line) for line in data.splitlines()]


SAVED = {
    "an array": lambda data: json.dumps(objects(data)).encode(),
    "an indented array": lambda data: json.dumps(objects(data), indent=2).encode(),
    "indented objects": lambda data: "\n".join(
        json.dumps(o, indent=4) for o in objects(data)
    ).encode(),
    "joined with no newline": lambda data: data.replace(b"\n", b"", 3),
    "joined with their marks": lambda data: data.replace(b"\n", b"\n" + codecs.BOM_UTF8, 3),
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
        (GOOD + line(timestamp=None), "line 2: it has no `timestamp`"),
        (GOOD + line(timestamp="noon"), "line 2: "),
        (GOOD + line(timestamp=1.8e15), "Give milliseconds"),
        (b"PK\x03\x04", "a zip archive"),
        (GOOD + line(input_length=40), "line 2: it has 3 `hash_ids`, but 40 tokens make 1 block"),
        (GOOD + line(version=2), "line 2: `version` is 2"),
        (GOOD + REAL, "line 2: Object missing required field"),
        (REAL + b'{"words": "a"}', "line 2: it has no `hash_ids`, and no `messages`"),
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


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (GOOD.replace(b" ", "\u00a0".encode(), 1), "column 14 has a no-break space (U+00A0)"),
        ("\u202f".encode() + GOOD, "column 1 has a narrow no-break space (U+202F)"),
        (GOOD[:-1] + "\u200b\n".encode(), "a zero width space (U+200B)"),
        ("{\u201ctimestamp\u201d: 0}\n".encode(), "column 2 has a left double quotation mark"),
        (b'{"model": "a\tb"}\n', "column 13 has a control character (U+0009)"),
        (GOOD[:30] + b"\n", "the line ends before its JSON does, though others follow"),
        (GOOD[:5] + b"\n", "the line ends before its JSON does, though others follow"),
        (GOOD[:5] + GOOD, "column 8 is not valid JSON, at 'timestamp"),
        (b"INFO: worker started\n", "column 1 is not valid JSON, at 'INFO: worker started'"),
        (GOOD.replace(b",", b"", 1), "column 17 is not valid JSON"),
        (GOOD.replace(b"}", b",}"), "a trailing comma"),
        (GOOD.replace(b"}", b"},"), "a trailing comma"),
        (GOOD.replace(b'"', b"'"), "column 2 has Python's notation"),
        (b"// Tuesday\n", "a comment"),
        (b"```json\n", "a Markdown code fence"),
        (b"null\n", "it is None, and not a JSON object"),
        (b'{"model": "\\ud83d"}\n', "is half a character"),
        (b'{"a": ' + b"[" * 100_000 + b"\n", "too deep"),
        (line(output_length="n/a") + b"\n", "at `output_length`. It is 'n/a'"),
        (line(timestamp=float("nan")) + b"\n", "`timestamp` is nan. Give a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("before", [0, 2])
def test_bad_line_among_good_ones_is_told_its_cause(tmp_path, bad, cause, before):
    (path := tmp_path / "trace").write_bytes(GOOD * before + bad + GOOD)
    message = refusal("analyze", path)
    assert f"line {before + 1}: " in message and cause in message and "cut off" not in message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            '"output_length": 7',
            '"output_length":\u00a07',
            "line 14: column 20 has a no-break space",
        ),
        ('"output_length": 7,', '"output_length": 7', "line 15: column 4 is not valid JSON"),
        ("\n  }\n]", "\n  },\n\n]", "line 19: column 4 has a trailing comma"),
        ('"output_length": 7', '"output_length": -7', "line 1, item 2: Expected `int` >= 0"),
    ],
)
def test_slip_in_an_indented_file_is_told_its_place(tmp_path, old, new, cause):
    text = json.dumps([hashed(0, [1]), hashed(1, [1], output=7)], indent=1)
    (path := tmp_path / "trace.json").write_text(
        text.replace("\n ", "\n  ").replace(old, new), "utf-8"
    )
    assert cause in refusal("analyze", path)


def test_no_break_space_in_a_prompt_is_part_of_it(tmp_path):
    (path := tmp_path / "trace").write_text('{"prompt": "ab\u00a0cdef"}', "utf-8")
    assert found_by("analyze", path)["prompt_tokens"] == 2


TABLES = {
    "semicolons": lambda text: text.replace("|", ";"),
    "tabs": lambda text: text.replace("|", "\t"),
    "spaces": lambda text: text.replace("|", " ; "),
    "capitals": lambda text: text.upper().replace("_", " "),
    "empty rows": lambda text: text.replace("\n", "\n|||\n \n"),
    "empty column": lambda text: text.replace("\n", "|\n"),
}


@pytest.mark.parametrize("change", TABLES.values(), ids=TABLES)
def test_table_as_people_save_it_gives_what_json_gives(tmp_path, change):
    expected = found_by("analyze", write(path := tmp_path / "trace", ROWS["hashed"]))
    path.write_text(change(write_table(path, ROWS["hashed"], "|").read_text()))
    assert found_by("analyze", path) == expected


def test_title_above_a_table_is_left_out_and_noted(tmp_path):
    (path := tmp_path / "t.csv").write_text("Our prompts\n\nprompt,output_length\nabcdefgh,3\n")
    found = found_by("analyze", path)
    assert (found["prompt_tokens"], found["output_tokens"]) == (2, 3)
    assert "The header is line 3" in notes_of(found)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt\nwell, well\n", "line 2: it has 2 cells, and the header has 1"),
        ('prompt\n"two\nlines"\n"open\nmore\n', "line 4: a cell's quotes do not pair up"),
        ("prompt,Prompt\na,b\n", "2 columns are named `prompt`"),
        ("prompt;timestamp\na;0,5\n", "`timestamp` is '0,5'. Give a number like 12.5"),
        ("prompt;output_length\na;1,200\n", "It is '1,200'. Give a whole number"),
        ("prompt,output_tokens_count\na,n/a\n", "at `output_tokens_count`. It is 'n/a'"),
        ("prompt_0,prompt_1,output_length_1\na,b,?\n", "at `output_length_1`. It is '?'"),
        ("input_tokens,hash_ids\nn/a,[1]\n", "at `input_tokens`. It is 'n/a'"),
        ("prompt,output_length\na,1\nTotal,1\n", "line 3: it is a row of totals"),
        ("```csv\nprompt\na\n```\n", "line 1: column 1 has a Markdown code fence"),
        ("prompt,output_length\n,5\n", "line 2: it has no `hash_ids`, and no `messages`"),
        ("city,people\nOslo,5\n", "no column is named `prompt`"),
        ("prompt\n", "has no requests"),
        ("PAR1", "Parquet"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_table_is_told_its_cause(tmp_path, text, cause):
    (path := tmp_path / "t.csv").write_text(text)
    assert cause in refusal("analyze", path)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (
            {"TIMESTAMP": "2026-01-01 10:00:00.1234567", "ContextTokens": 90, "GeneratedTokens": 4},
            "ContextTokens",
        ),
        (
            {"Timestamp": 5, "Model": "m", "Request tokens": 90, "Response tokens": 4},
            "Request tokens",
        ),
        ({"timestamp": 5, "input_length": 90, "output_length": 4}, "input_length"),
        ({"timestamp": 5, "input_length": 900, "output_length": 4, "hash_ids": []}, "input_length"),
        ({"arrived_at": 0.5, "num_prefill_tokens": 90}, "num_prefill_tokens"),
        ({"prompt_tokens_count": 90, "output_tokens_count": 4}, "prompt_tokens_count"),
        ({"input": 90, "output": 4}, "input"),
    ],
)
@pytest.mark.parametrize("save", [write, write_table])
def test_lengths_alone_are_told_why_they_cannot_show_reuse(tmp_path, row, field, save):
    message = refusal("analyze", save(tmp_path / "trace", [row] * 3))
    assert f"lengths alone (`{field}`)" in message and "what prompts have in common" in message


def test_folder_is_all_of_its_files(tmp_path):
    (tmp_path / "day").mkdir()
    write(tmp_path / "a.jsonl", [hashed(0, [1])])
    write_table(tmp_path / "day" / "b.CSV", [hashed(4, [1])])
    (tmp_path / "README.md").write_text("About these")
    found = found_by("analyze", tmp_path)
    assert (found["requests"], found["duration_s"], found["max_hit_rate"]) == (2, 4, 512 / 1026)
    assert "Left out 1 of the folder's files" in notes_of(found)
    write(tmp_path / "day" / "c.json", [hashed(0, [1], output=-1)])
    assert "day/c.json, line 1: " in refusal("analyze", tmp_path)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat(0, options={"tools": CHAT_TOOLS}), "options.tools"),
        ({"request": chat(0), "tools": CHAT_TOOLS}, "tools"),
        (chat(0, functions=[CHAT_TOOLS[0]["function"]]), "functions"),
    ],
)
def test_part_of_a_prompt_that_is_not_read_is_noted(tmp_path, row, name):
    found = found_by("analyze", write(tmp_path / "trace", [row, chat(0), row]))
    assert f"Left `{name}` out of 2 of the prompts" in notes_of(found)


def test_empty_chat_template_is_refused(tmp_path):
    (jinja := tmp_path / "t.jinja").write_text("\n")
    path = write(tmp_path / "trace", [chat(0)])
    assert "--chat-template is empty" in refusal("analyze", path, "--chat-template", jinja)


@pytest.mark.parametrize("limit", [20, 20.0, "20"])
def test_requests_limit_counts_in_any_form_that_an_engine_takes(tmp_path, limit):
    path = write(tmp_path / "trace", [chat(0, max_tokens=limit)])
    assert found_by("analyze", path)["output_tokens"] == 20


@pytest.mark.parametrize("other", ["Tiny", " tiny", "tiny."])
def test_models_whose_names_nearly_match_are_kept_apart_and_noted(tmp_path, other):
    rows = [hashed(0, [1], model=model) for model in ("tiny", other)]
    found = found_by("analyze", write(tmp_path / "trace", rows))
    assert found["max_hit_rate"] == 0 and "count as two models" in notes_of(found)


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
        (1.8e15, 1.8e15 + 90e6),
        (18 * 10**17, 18 * 10**17 + 90 * 10**9),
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

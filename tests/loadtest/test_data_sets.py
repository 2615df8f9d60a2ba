"""aiperf's and guidellm's data sets become the requests that those programs would send."""

import lzma

import pytest

from tests.support.tools import CHAT_TOOLS
from tests.support.traces import found_by, notes_of, refusal, requests_in, write, write_table

SYSTEM, USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}
CHAT = {"messages": [SYSTEM, USER]}
PARTS = [{"type": "text", "text": "Why?"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
WITH_IMAGE = {"messages": [{"role": "user", "content": PARTS}]}


@pytest.mark.parametrize(
    ("row", "body"),
    [
        ({"text": "Why?"}, {"prompt": "Why?"}),
        (
            {"text_input": "Why?", "extra": {"cache_salt": "s"}},
            {"prompt": "Why?", "cache_salt": "s"},
        ),
        ({"Question": "Why?", "category": "odd"}, {"prompt": "Why?"}),
        ({"text": "Why?", "image": "a.png"}, WITH_IMAGE),
        ({"texts": [{"name": "q", "contents": ["Why?"]}], "images": ["a.png"]}, WITH_IMAGE),
        ({"payload": CHAT}, CHAT),
        ({"input": "Why?", "instructions": "Be"}, {"input": "Why?", "instructions": "Be"}),
        ({"data": [{"session_id": "a", "payloads": [CHAT]}]}, CHAT),
        ({"prompt": "Why?", "prefix": "Be brief"}, CHAT),
        ({"prompt": "Why?", "system": "Be brief"}, CHAT),
        ({"prompt_1": "Why?", "system_prompt": "Be brief"}, CHAT),
        ({"chat_messages": [USER], "system_prompt": "Be brief"}, CHAT),
        ({"instruction": "Why?", "tools": CHAT_TOOLS}, {"messages": [USER], "tools": CHAT_TOOLS}),
    ],
)
def test_row_becomes_its_request(tmp_path, row, body):
    assert [each.body.fields for each in requests_in(write(tmp_path / "t", [row]))] == [body]


@pytest.mark.parametrize(
    "rows",
    [
        [{"turns": [{"text": "One", "output_length": 3}, {"text": "Two"}]}],
        [{"prompt_0": "One", "output_tokens_count_0": 3, "prompt_1": "Two"}],
        [{"turns": ["One", "Two"], "output_length": 3}],
        [
            {"session_id": "a", "text_input": "One", "output_length": 3},
            {"session_id": "a", "text_input": "Two"},
        ],
    ],
)
def test_turn_repeats_its_history_with_an_answer_of_the_given_length(tmp_path, rows):
    first, second = requests_in(path := write(tmp_path / "t", rows))
    question, answer, follow_up = (each["content"] for each in second.body.fields["messages"])
    assert (question, len(answer.split()), follow_up) == ("One", 3, "Two")
    assert first.session == second.session is not None
    found = found_by("analyze", path)
    assert found["distinct_tokens"] <= second.prompt.end + 1 and "made-up" in notes_of(found)


def test_single_turns_of_one_session_have_no_history(tmp_path):
    rows = [{"session_id": "a", "text": text} for text in ("One", "Two")]
    found = [(r.session, r.body.fields["prompt"]) for r in requests_in(write(tmp_path / "t", rows))]
    assert found == [("a", "One"), ("a", "Two")]


def test_system_prompt_beside_turns_is_said_once(tmp_path):
    path = write(tmp_path / "t", [{"system": "Be brief", "turns": ["One", "Two"]}])
    roles = [each["role"] for each in requests_in(path)[1].body.fields["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize("spell", [str, str.title, " {} ".format])
def test_sharegpts_conversation_keeps_its_own_answers(tmp_path, spell):
    said = [
        ("system", "Be brief"),
        ("human", "Why?"),
        ("gpt", "So"),
        ("human", "Why?"),
        ("gpt", "No"),
    ]
    row = {"conversations": [{"from": spell(speaker), "value": text} for speaker, text in said]}
    bodies = [each.body.fields["messages"] for each in requests_in(write(tmp_path / "t", [row]))]
    assert bodies == [[SYSTEM, USER], [SYSTEM, USER, {"role": "assistant", "content": "So"}, USER]]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "a", "timestamp": time_ms} for time_ms in (500, 3000)],
        [{"prompt": "a", "relative_timestamp": time_s} for time_s in (0.5, 3)],
        [{"turns": [{"text": "a", "timestamp": 500}, {"text": "b", "delay": 2500}]}],
        [{"session_id": 1, **CHAT, "timestamp": 500}, {"session_id": 1, **CHAT, "delay": 2500}],
        [
            {"payload": CHAT, "metadata": {"request_start_ns": 18 * 10**17 + ns}}
            for ns in (0, 25 * 10**8)
        ],
    ],
)
def test_times_are_in_each_programs_unit(tmp_path, rows):
    assert found_by("analyze", write(tmp_path / "t", rows))["duration_s"] == 2.5


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "a"}, "timestamp"),
        ({"input_length": 512, "hash_ids": [1]}, "timestamp"),
        ({"call_type": "acompletion", "proxy_server_request": CHAT}, "startTime"),
    ],
)
def test_spreadsheets_days_are_not_taken_for_a_smaller_unit(tmp_path, row, column):
    path = write_table(tmp_path / "t", [row | {column: day} for day in (46085.41667, 46087.41667)])
    assert "46085.41667, look like a spreadsheet's count of days" in refusal("analyze", path)
    assert found_by("analyze", path, "--time-unit", "s")["duration_s"] == pytest.approx(2)


def test_table_gives_what_json_gives(tmp_path):
    rows = [
        {
            "prefix": 'Say, "yes"\n' * 30,
            "prompt": f"Is {n} odd?",
            "output_tokens_count": 4,
            "tools": CHAT_TOOLS,
        }
        for n in range(3)
    ]
    found = found_by("analyze", write(tmp_path / "t", rows))
    assert found["max_hit_rate"] > 0.6 and found["output_tokens"] == 12
    assert found_by("analyze", write_table(tmp_path / "t", rows, ";")) == found


def test_text_file_has_a_prompt_on_each_line(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Well, why?\n\nAnd how?\n")
    assert [each.body.fields["prompt"] for each in requests_in(path)] == ["Well, why?", "And how?"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Why?", "Question", "And how?"],
        ["Why?", "Compare image,text,and audio", "And how?"],
        ["Compare image, text, and audio", "Why?"],
        ["[INST] Why? [/INST]", "[INST] How? [/INST]"],
        ["{name} asks why", "And how?"],
    ],
)
def test_prompts_of_a_text_file_are_not_taken_for_a_header_or_json(tmp_path, lines):
    (path := tmp_path / "prompts.txt").write_text("\n".join(lines))
    assert [each.body.fields["prompt"] for each in requests_in(path)] == lines


@pytest.mark.parametrize(
    "text",
    [
        "prompt\tkind\nWhy?\todd",
        "prompt\nWhy?",
        '{"text": "Why?"}',
        '[{"text": "Why?"}]',
        '[\n  {\n    "text": "Why?"\n  }\n]',
    ],
)
def test_text_file_may_hold_a_table_or_json(tmp_path, text):
    (path := tmp_path / "prompts.txt").write_text(text)
    assert [each.body.fields["prompt"] for each in requests_in(path)] == ["Why?"]


def test_file_in_another_compression_is_told_which_is_read(tmp_path):
    (path := tmp_path / "t.jsonl.xz").write_bytes(lzma.compress(b'{"text": "Why?"}'))
    assert "no compression other than gzip" in refusal("analyze", path)


def test_second_column_of_text_is_noted_as_left_out(tmp_path):
    found = found_by("analyze", write(tmp_path / "t", [{"input": "a", "instruction": "abcdefgh"}]))
    assert found["prompt_tokens"] == 2 and "Left `input` out of 1" in notes_of(found)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": ""}, "line 1: its prompt is empty"),
        ({"turns": [{"text": "a"}, {"text": 5}]}, "line 1, turn 2: Expected `str | array`"),
        ({"params": {"messages": [USER, {"role": "user"}]}}, "`messages[1]`"),
        ({"params": {"messages": [USER | {"content": None}]}}, "`messages[0].content`"),
        ({"params": {"messages": [USER | {"content": [{"text": "a"}]}]}}, "block has no `type`"),
    ],
)
def test_bad_row_is_told_its_place(tmp_path, row, cause):
    assert cause in refusal("analyze", write(tmp_path / "t", [row]))


@pytest.mark.parametrize(("speaker", "is_noted"), [("bing", False), ("Customer", True)])
def test_sharegpts_unknown_speaker_is_noted(tmp_path, speaker, is_noted):
    said = [{"from": each, "value": "Why?"} for each in ("human", "gpt", speaker, speaker)]
    notes = notes_of(found_by("analyze", write(tmp_path / "t", [{"conversations": said}])))
    assert (f"{speaker.lower()!r}, count as the assistant in 2 messages" in notes) == is_noted

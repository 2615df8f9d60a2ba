"""Published traces of block ids, whatever their block size and time unit."""

import json

import pytest

from tests.support.traces import found_by, notes_of, refusal, requests_in, write


def rows(size=16, gap=100, count=30, has_partial_id=True):
    """Each prompt shares its first 40 blocks, and has some of its own."""
    made = []
    for n in range(count):
        tokens = 41 * size + (n * 37) % (9 * size)
        ids = -(-tokens // size) if has_partial_id else tokens // size
        own = range(1000 * (n + 1), 1000 * (n + 1) + ids - 40)
        lengths = {"input_length": tokens, "output_length": 5}
        made.append({"timestamp": n * gap, **lengths, "hash_ids": [*range(40), *own]})
    return made


@pytest.mark.parametrize("has_partial_id", [True, False])
@pytest.mark.parametrize("size", [1, 16, 48, 64, 100, 256, 2048])
def test_block_size_is_inferred_and_said(tmp_path, size, has_partial_id):
    path = write(tmp_path / "t", rows(size, count=600, has_partial_id=has_partial_id))
    found = found_by("analyze", path, "--block-size=1")
    assert found["block_size"] == size
    assert found["max_hit_rate"] == 599 * 40 * size / found["prompt_tokens"]
    assert f"for {size} tokens" in notes_of(found)


def test_ambiguous_block_size_takes_a_flag_of_its_own(tmp_path):
    path = write(tmp_path / "t", [{"input_length": 100, "hash_ids": [1, 2, 3]}] * 2)
    assert "fit blocks of 26 to 49" in notes_of(found_by("analyze", path))
    write(path, [{"input_length": 290, "hash_ids": [1, 2, 3]}] * 2)
    found = found_by("analyze", path, "--trace-block-size=100", "--block-size=150")
    assert (found["block_size"], found["max_hit_rate"]) == (200, 200 / 580)
    write(path, [{"input_length": 1000, "hash_ids": [*range(10)]}] * 2)
    assert "fit blocks of 91 to 111. Give --trace-block-size" in refusal("analyze", path)


@pytest.mark.parametrize("odd", [0, 17])
def test_line_that_does_not_fit_the_others_block_size_is_the_one_named(tmp_path, odd):
    made = rows(64)
    made[odd]["hash_ids"] = [1, 2]
    message = refusal("analyze", write(tmp_path / "t", made))
    assert f"line {odd + 1}: it has 2 `hash_ids`" in message and "blocks of 64" in message


@pytest.mark.parametrize(
    ("gap", "gap_s", "unit"),
    [
        (0.125, 0.125, "seconds"),
        (1, 1, "seconds"),
        (12.5, 12.5, "seconds"),
        (125, 0.125, "milliseconds"),
        (100 / 3, 0.1 / 3, "milliseconds"),
        (5000, 5, "milliseconds"),
        (125_000, 0.125, "microseconds"),
        (125_000_000, 0.125, "nanoseconds"),
    ],
)
def test_time_unit_is_inferred_and_said(tmp_path, gap, gap_s, unit):
    found = found_by("analyze", write(tmp_path / "t", rows(gap=gap)))
    assert found["duration_s"] == pytest.approx(29 * gap_s)
    assert f"taken to be {unit}" in notes_of(found)


def test_ambiguous_time_unit_takes_a_flag(tmp_path):
    path = write(tmp_path / "t", rows(gap=10))
    assert "could be seconds or milliseconds. Give --time-unit" in refusal("analyze", path)
    for unit, duration_s in (("s", 290), ("ms", 0.29)):
        assert found_by("analyze", path, "--time-unit", unit)["duration_s"] == duration_s


@pytest.mark.parametrize("made", [rows(512, 0.5), [r | {"block_size": 16} for r in rows(16, 0.5)]])
def test_mooncakes_own_format_stays_in_milliseconds_and_the_report_doubts_it(tmp_path, made):
    found = found_by("analyze", path := write(tmp_path / "t", made))
    assert found["duration_s"] == 0.0145 and "give --time-unit s" in notes_of(found)
    assert found_by("analyze", path, "--time-unit=s")["duration_s"] == 14.5


def test_ids_can_be_text(tmp_path):
    expected = found_by("analyze", path := write(tmp_path / "t", rows()))
    for form in ("{}", "0x{:x}"):
        write(path, [row | {"hash_ids": [*map(form.format, row["hash_ids"])]} for row in rows()])
        assert found_by("analyze", path) == expected


def test_aiperfs_hashed_rows_may_lack_ids_outputs_and_later_timestamps(tmp_path):
    made = [
        {"session_id": "a", "timestamp": 1000, "input_length": 600, "hash_ids": [1, 2]},
        {"session_id": "a", "delay": 2500, "input_length": 700, "hash_ids": [1, 3]},
        {"timestamp": 2000, "input_length": 700, "output_length": 5},
    ]
    found = found_by("analyze", write(tmp_path / "t", made))
    assert (found["duration_s"], found["output_tokens"]) == (2.5, 405)
    assert found["max_hit_rate"] == 512 / 2000
    assert "1 of the requests count as sharing nothing" in notes_of(found)
    assert "2 of the answers count as 200" in notes_of(found)


def bailian(chat_id, parent, time_s, tokens, ids):
    lengths = {"input_length": tokens, "output_length": 8}
    turn = {"chat_id": chat_id, "parent_chat_id": parent, "type": "text"}
    return {**turn, "timestamp": time_s, **lengths, "hash_ids": ids}


def test_bailians_trace_has_blocks_of_16_seconds_and_chats_by_parent(tmp_path):
    made = [
        bailian(9, 7, 130, 90, [1, 2, 3, 4, 7, 8]),
        bailian(3, -1, 10, 40, [1, 2, 50]),
        bailian(7, 3, 70, 70, [1, 2, 3, 4, 51]),
        bailian(4, -1, 20, 40, [60, 2, 52]),  # its ids are of one block, not of all before it
        bailian(5, 2, 30, 16, [61]),  # its parent came before the trace began
    ]
    found = found_by("analyze", path := write(tmp_path / "t", made))
    assert (found["block_size"], found["duration_s"]) == (16, 120)
    assert found["max_hit_rate"] == (32 + 64) / 256
    assert [each.session for each in requests_in(path)] == ["3", "4", "2", "3", "3"]


def call(time_s, ids):
    return {
        "t": time_s,
        "type": "n",
        "model": "m",
        "in": 64 * len(ids) + 3,
        "out": 9,
        "hash_ids": ids,
    }


def conversation(name, requests, scope="local"):
    return {"id": name, "block_size": 64, "hash_id_scope": scope, "requests": requests}


@pytest.mark.parametrize(("scope", "hit_blocks"), [("local", 4), ("global", 7)])
def test_wekas_conversations_share_ids_only_if_those_are_global(tmp_path, scope, hit_blocks):
    (folder := tmp_path / "traces").mkdir()
    made = [conversation(n, [call(0.0, [1, 2]), call(40.0, [1, 2, 3])], scope) for n in "ab"]
    for each in made:
        (folder / f"{each['id']}.json").write_text(json.dumps(each, indent=2))
    for path in (folder, write(tmp_path / "all.jsonl", made)):
        found = found_by("analyze", path)
        assert (found["requests"], found["duration_s"], found["block_size"]) == (4, 40, 64)
        assert found["max_hit_rate"] == 64 * hit_blocks / found["prompt_tokens"]
        assert ("ids are its own" in notes_of(found)) == (scope == "local")


@pytest.mark.parametrize("inner_times", [(0.0, 150.0), (100.0, 250.0)], ids=["own", "shared"])
def test_wekas_subagent_is_a_session_of_its_own_on_either_clock(tmp_path, inner_times):
    subagent = {"t": 100.0, "type": "subagent", "requests": [call(t, [9]) for t in inner_times]}
    made = conversation("a", [call(0.0, [1]), subagent, call(300.0, [1, 2])])
    requests = requests_in(write(tmp_path / "t.json", [made]))
    assert [each.time_s for each in requests] == [0, 100, 250, 300]
    assert [each.session for each in requests] == ["a", "a/1", "a/1", "a"]

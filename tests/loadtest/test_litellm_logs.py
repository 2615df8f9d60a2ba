"""A LiteLLM log gives what the requests in it would give."""

import json

import pytest

from tests.support import tiny
from tests.support.tools import CHAT_TOOLS, MESSAGE_TOOLS
from tests.support.traces import found_by, notes_of, refusal, requests_in, write, write_table

TEXT = tiny.words(200, seed=0)
SYSTEM, USER = {"role": "system", "content": TEXT}, {"role": "user", "content": "Any news?"}
TOOLS, ANTHROPIC_TOOLS = CHAT_TOOLS[:1], MESSAGE_TOOLS[:1]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
CHAT = {"model": "m", "messages": [SYSTEM, USER], "tools": TOOLS}


def payload(call_type="acompletion", messages=(SYSTEM, USER), parameters=None, **fields):
    times = {"startTime": 1_800_000_000.25, "endTime": 1_800_000_002.5}
    call = {"call_type": call_type, "status": "success", "cache_hit": None, "model": "m", **times}
    return call | {"messages": messages, "model_parameters": parameters or {}} | fields


def spend_log(request, second=0, **fields):
    call = {"request_id": "r", "call_type": "acompletion", "cache_hit": "False", "messages": {}}
    model = {"model": "hosted_vllm/m", "custom_llm_provider": "hosted_vllm"}
    time = {"startTime": f"2026-12-01 10:00:{second:02}.250"}
    return call | model | time | {"proxy_server_request": request} | fields


@pytest.mark.parametrize(
    "logged",
    [
        payload(parameters={"tools": TOOLS}),
        payload(parameters={"tools": ANTHROPIC_TOOLS}),
        payload(parameters={"functions": [TOOLS[0]["function"]]}),
        payload(messages=[USER], parameters={"system": TEXT, "tools": TOOLS}),
        payload("anthropic_messages", parameters={"tools": ANTHROPIC_TOOLS}),
        payload("anthropic_messages", parameters={"tools": TOOLS}),
        payload("anthropic_messages", parameters={"system": TEXT, "tools": ANTHROPIC_TOOLS}),
        payload("aresponses", [USER], {"instructions": TEXT, "tools": FLAT_TOOLS}),
        payload("aresponses", USER["content"], {"instructions": TEXT, "tools": TOOLS}),
        {
            "model": "m",
            "timestamp": 0,
            "messages": [SYSTEM, USER],
            "model_parameters": {"tools": TOOLS},
        },
        spend_log(CHAT | {"model": "alias", "litellm_call_id": "c"}),
        spend_log(json.dumps(CHAT)),
        spend_log({"url": "/v1/chat/completions", "body": CHAT}),
        spend_log(
            {"system": TEXT, "messages": [USER], "tools": ANTHROPIC_TOOLS},
            call_type="anthropic_messages",
        ),
    ],
)
def test_tools_and_system_prompt_count_wherever_the_log_keeps_them(tmp_path, logged):
    alone = found_by("analyze", write(tmp_path / "t", [CHAT]))["prompt_tokens"]
    found = found_by("analyze", write(tmp_path / "t", [logged, CHAT | {"timestamp": 0}]))
    assert (found["prompt_tokens"], found["distinct_tokens"]) == (2 * alone, alone)
    assert "Left" not in notes_of(found)


def test_completion_is_its_prompt_and_not_a_chat(tmp_path):
    messages = ([{"role": "user", "content": "[INST] abcd"}], "[INST] abcd")
    path = write(tmp_path / "t", [payload("atext_completion", each) for each in messages])
    assert [each.body.fields for each in requests_in(path)] == [
        {"model": "m", "prompt": "[INST] abcd"}
    ] * 2


def test_times_answers_sessions_and_hits_are_the_logs(tmp_path):
    usage = {"usage_object": {"prompt_tokens_details": {"cached_tokens": 100}}}
    counts = {"prompt_tokens": 200, "completion_tokens": 7, "metadata": usage, "session_id": "s"}
    rows = [payload(**counts, startTime=1.8e9 + second) for second in (0, 4.5)]
    found = found_by("analyze", path := write(tmp_path / "t", rows))
    assert (found["duration_s"], found["output_tokens"]) == (4.5, 14)
    assert found["recorded_hit_rate"] == pytest.approx(0.5, abs=0.01)
    assert [each.session for each in requests_in(path)] == ["s", "s"]


def test_spend_logs_are_the_same_as_lines_a_page_and_a_table(tmp_path):
    rows, path = (
        [spend_log(CHAT, second, completion_tokens=3) for second in (0, 30)],
        tmp_path / "t",
    )
    found = found_by("analyze", write(path, rows))
    assert (found["requests"], found["duration_s"], found["output_tokens"]) == (2, 30, 6)
    assert found_by("analyze", write(path, [{"data": rows, "total": 2}])) == found
    assert found_by("analyze", write_table(path, rows)) == found


@pytest.mark.parametrize(
    ("logged", "reason"),
    [
        (payload("aembedding"), "for the `call_type` 'aembedding'"),
        (payload(status="failure"), "as failed calls"),
        (payload(cache_hit=True), "as answered from LiteLLM's own cache"),
        (spend_log(CHAT, cache_hit="True"), "as answered from LiteLLM's own cache"),
        (payload(messages=[{"role": "user", "content": "redacted-by-litellm"}]), "as redacted"),
        (payload(messages="[{'role': ...truncated by litellm, and so on"), "as its logger cut"),
        (spend_log("{}", messages="{}", prompt_tokens=90), "with lengths alone"),
    ],
)
def test_call_that_shows_no_prefill_is_left_out_and_counted(tmp_path, logged, reason):
    found = found_by("analyze", write(tmp_path / "t", [logged, payload(), logged]))
    assert found["requests"] == 1
    assert f"Left out 2 of the log's records {reason}" in notes_of(found)
    assert reason in refusal("analyze", write(tmp_path / "t", [logged]))


def test_text_that_a_spend_log_shortened_counts_at_its_length(tmp_path):
    prompt = "abcd... (litellm_truncated skipped 3992 chars. See the limit.) ...wxyz"
    row = spend_log({"prompt": prompt}, call_type="atext_completion")
    found = found_by("analyze", write(tmp_path / "t", [row]))
    assert found["prompt_tokens"] == 1000 and "MAX_STRING_LENGTH_PROMPT_IN_DB" in notes_of(found)


def test_log_that_lacks_most_of_a_prompt_is_noted(tmp_path):
    found = found_by("analyze", write(tmp_path / "t", [spend_log(CHAT, prompt_tokens=9000)]))
    assert "For 1 of the requests, the log has under half" in notes_of(found)

"""The usage log, `warmroute usage`, rate limits' headers, and what `/explain` says of failures."""

import asyncio
import csv
import gzip
import io
import json
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import cached, error_of, eventually, has_metric
from tests.support.stand_ins import (
    BODY,
    CHUNKED_HEAD,
    PATH,
    Gate,
    chunk,
    echo,
    failing,
    gateway_for,
    raw_answer,
)
from warmroute_cli.main import main
from warmroute_gateway.monitoring import usage_log

TEXT = tiny.words(80, "secret words")
ROLE = b'data: {"id": "chat-1", "choices": [{"delta": {"role": "assistant"}}]}\n\n'
TOKEN = b'data: {"id": "chat-1", "choices": [{"delta": {"content": "a"}}]}\n\n'
END = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}\n\n'


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_log, "WRITE_INTERVAL_S", 0.01)
    return tmp_path / "usage.jsonl"


def lines_of(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def tokens_of(line):
    return line["prompt_tokens"], line["cached_tokens"], line["output_tokens"], line["estimated"]


async def explained(gateway, identifier):
    return json.loads((await gateway.admin.get(f"/explain/{identifier}")).data)


async def test_every_request_has_one_line_that_agrees_with_its_client(servers, llama, config, log):
    settings = config.write(tenants=tenants(a={}), aliases={"small": "tiny"})
    gateway = await servers.gateway([await servers.replica(llama)], usage_log=str(log), **settings)
    client = gateway.with_key("a-key")
    answers = [await client.chat(TEXT, model="small", ignore_eos=True) for _ in range(2)]
    await client.stream(PATH, {"prompt": TEXT, "max_tokens": 7, "ignore_eos": True})
    await client.post(PATH, {"model": TEXT})
    await client.post(PATH, {"prompt": TEXT, "max_tokens": 10**6})
    await gateway.post(PATH, BODY, headers={"x-request-id": "no-key"})
    await has_metric(gateway, "output_tokens_total", 4 + 4 + 7, tenant="a", model="tiny")
    await gateway.stop()
    lines = lines_of(log)
    assert [each["status"] for each in lines] == [200, 200, 200, 404, 400, 401]
    told = [(each["usage"]["prompt_tokens"], cached(each), 4, False) for each in answers]
    assert [*map(tokens_of, lines[:2])] == told and told[1][1] > 0
    assert {tokens_of(each) for each in lines[3:]} == {(0, 0, 0, False)}
    assert (
        lines[0].items() >= {"version": 1, "tenant": "a", "model": "tiny", "alias": "small"}.items()
    )
    assert (lines[3]["model"], lines[5]["tenant"], lines[5]["request_id"]) == (None, None, "no-key")
    assert abs(datetime.fromisoformat(lines[0]["time"]) - datetime.now(UTC)).total_seconds() < 600
    assert TEXT[:20] not in log.read_text()


@pytest.mark.usefixtures("no_tokenizer")
class TestWithStandIns:
    @pytest.mark.parametrize(
        ("sent", "status", "expected"),
        [
            (ROLE + TOKEN * 5, 499, (5, True)),
            (TOKEN * 3 + END + b"data: [DONE]\n\n", 200, (3, False)),
        ],
        ids=["abandoned", "left after its last event"],
    )
    async def test_client_that_leaves_pays_for_what_was_sent(
        self, servers, log, sent, status, expected
    ):
        gateway = await gateway_for(servers, Gate(sent).answer, usage_log=str(log))
        async with servers.http.post(gateway.url + PATH, json=BODY | {"stream": True}) as response:
            await response.content.readexactly(len(sent))
        await has_metric(gateway, "output_tokens_total", expected[0])
        await eventually(log.read_text)
        [line] = lines_of(log)
        assert (line["status"], tokens_of(line)[2:]) == (status, expected)

    async def test_broken_stream_counts_what_was_sent_and_is_explained(self, servers, log):
        answer = raw_answer(CHUNKED_HEAD, chunk(ROLE), chunk(TOKEN * 4))
        gateway = await gateway_for(servers, answer, usage_log=str(log))
        await gateway.post(PATH, {"prompt": TEXT, "stream": True}, headers={"x-request-id": "mine"})
        await eventually(log.read_text)
        [line] = lines_of(log)
        assert (line["status"], tokens_of(line)[2:]) == (502, (4, True))
        await has_metric(gateway, "prompt_tokens_total", line["prompt_tokens"])
        record = await explained(gateway, "chat-1")
        assert record == await explained(gateway, "mine")
        assert (record["request_id"], record["status"], record["output_tokens"]) == ("mine", 502, 4)
        assert "broke off" in record["error"] and record["total_s"] > 0
        assert record["failed_attempts"] == [
            {"replica": "r0", "reason": "it closed the connection"}
        ]

    async def test_explain_gives_the_reason_for_a_refusal(self, servers):
        words = b'{"error": {"message": "Too hot."}}'
        gateway = await gateway_for(servers, failing(400, body=words))
        for name, body in {"ours": {"model": "other"}, "theirs": BODY}.items():
            await gateway.post(PATH, body, headers={"x-request-id": name})
        ours, theirs = await explained(gateway, "ours"), await explained(gateway, "theirs")
        assert (ours["status"], ours["attempts"], ours["replica"]) == (404, 0, None)
        assert "'other' does not exist" in ours["error"]
        assert (theirs["status"], theirs["error"], theirs["replica"]) == (400, "Too hot.", "r0")

    async def test_full_disk_stops_no_request_and_loses_no_line_that_fits_in_memory(
        self, servers, log, monkeypatch
    ):
        log.symlink_to("/dev/full")
        gateway = await gateway_for(servers, echo, usage_log=str(log))
        assert [(await gateway.post(PATH, BODY)).status for _ in range(3)] == [200] * 3
        await has_metric(gateway, "usage_log_up", 0)
        monkeypatch.setattr(usage_log, "MAX_UNWRITTEN_BYTES", 0)
        assert (await gateway.post(PATH, BODY)).status == 200
        await has_metric(gateway, "usage_log_lost_lines_total", 1)
        log.unlink()
        await has_metric(gateway, "usage_log_up", 1)
        assert len(lines_of(log)) == 3

    async def test_rotation_and_shutdown_lose_no_line(self, servers, log):
        gate = Gate(TOKEN)
        gateway = await gateway_for(servers, echo, usage_log=str(log))
        for number in range(60):
            await gateway.post(PATH, BODY, headers={"x-request-id": str(number)})
            if number % 20 == 10 and log.exists():
                log.rename(f"{log}.{number}")
        await gateway.stop()
        cut_off = await gateway_for(servers, gate.answer, usage_log=str(log))
        asking = asyncio.create_task(cut_off.post(PATH, BODY, headers={"x-request-id": "60"}))
        await eventually(lambda: gate.waiting)
        await cut_off.stop()
        await asyncio.gather(asking, return_exceptions=True)
        ids = [int(each["request_id"]) for each in lines_of(*log.parent.glob("usage*"))]
        assert sorted(ids) == list(range(61))

    async def test_limits_are_told_in_each_apis_headers(self, servers, config):
        limits = {"requests_per_minute": 3, "tokens_per_minute": 600}
        gateway = await gateway_for(servers, echo, **config.write(tenants=tenants(a=limits, b={})))
        client = gateway.with_key("a-key")
        first = (await client.post(PATH, {"prompt": TEXT})).headers
        assert (first["x-ratelimit-limit-requests"], first["x-ratelimit-limit-tokens"]) == (
            "3",
            "600",
        )
        assert first["x-ratelimit-remaining-requests"] == "2"
        assert 0 < int(first["x-ratelimit-remaining-tokens"]) < 600
        assert 10 < float(first["x-ratelimit-reset-requests"].removesuffix("s")) <= 20
        second = (await client.post("/v1/messages", {})).headers
        assert second["anthropic-ratelimit-requests-remaining"] == "1"
        assert datetime.fromisoformat(second["anthropic-ratelimit-requests-reset"]) > datetime.now(
            UTC
        )
        await client.post(PATH, BODY)
        refused = await client.post(PATH, BODY)
        assert error_of(refused) == (429, "This tenant is over its limit of 3 requests a minute.")
        assert refused.headers["x-ratelimit-remaining-requests"] == "0"
        assert 10 < int(refused.headers["Retry-After"]) <= 20
        assert "ratelimit" not in str((await gateway.with_key("b-key").post(PATH, BODY)).headers)


def line(time="2026-03-01T23:59:59Z", tenant="a", **fields):
    counts = {"prompt_tokens": 100, "cached_tokens": 64, "output_tokens": 7, "estimated": False}
    first = {"version": 1, "time": time, "request_id": "r", "tenant": tenant, "model": "m"}
    return json.dumps(first | {"status": 200} | counts | fields, ensure_ascii=False) + "\n"


def run(*arguments):
    return CliRunner().invoke(main, ["usage", *map(str, arguments)], catch_exceptions=False)


def test_totals_are_by_day_tenant_and_model_over_every_file_once(tmp_path):
    plain, zipped = tmp_path / "usage.jsonl", tmp_path / "usage.jsonl.1.gz"
    plain.write_text(line() + line("2026-03-02T00:30:00+01:00", status=502, estimated=True))
    zipped.write_bytes(gzip.compress((line("2026-03-02T00:00:00Z") + line(tenant=None)).encode()))
    found = json.loads(run(plain, zipped, plain, "--json").stdout)
    assert [[*row.values()] for row in found["rows"]] == [
        ["2026-03-01", None, "m", 1, 0, 0, 100, 64, 36, 7],
        ["2026-03-01", "a", "m", 2, 1, 1, 200, 128, 72, 14],
        ["2026-03-02", "a", "m", 1, 0, 0, 100, 64, 36, 7],
    ]
    assert found["total"]["cached_tokens"] == 256
    assert run(plain, zipped).stdout.split()[-8:] == "Total 4 1 1 400 256 144 28".split()  # noqa: SIM905


def test_names_stay_text_in_csv_and_on_a_terminal(log):
    names = ["=1+1", "+a", "-a", "@a", " =a", 'a,"b"', "\x1b[2Jé"]
    log.write_text("".join(line(tenant=each) for each in names))
    rows = csv.DictReader(io.StringIO(run(log, "--csv").stdout))
    assert {row["tenant"] for row in rows} == {f"'{each}" for each in names[:5]} | {*names[5:]}
    assert "\\x1b[2Jé" in run(log).stdout


def test_log_as_an_editor_saves_it_or_a_crash_leaves_it(log):
    log.write_text(line() * 2)
    clean = run(log, "--json").stdout
    log.write_bytes(
        f"\ufeff{line()}\n{line()[:40]}\n{line().strip()}".replace("\n", "\r\n").encode()
    )
    result = run(log, "--json")
    assert result.stdout == clean and "line 3 is cut short" in result.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (line(version=2).encode(), "line 1: it has version 2, and this release reads 1"),
        (line(output_tokens=-1).encode(), "output_tokens"),
        (b'{"version": 1, "timestamp": 5}\n', "not a line of a usage log"),
        (b"day,tenant\n", "It begins 'day,tenant'"),
        (line().encode("utf-16"), "is not UTF-8"),
    ],
)
def test_other_file_is_refused_with_its_cause(log, content, words):
    log.write_bytes(content)
    result = run(log)
    assert (result.exit_code, words in result.stderr) == (1, True), result.stderr


def test_line_that_is_torn_within_a_character_is_left_out(log):
    log.write_bytes(b'{"version":1,"tenant":"caf\xc3\n' + line().encode())
    result = run(log)
    assert (result.exit_code, "line 1 is cut short" in result.stderr) == (0, True), result.stderr

"""A recording outlasts rotation and crashes: its file, its writer and its reader together."""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from types import SimpleNamespace

import pytest

from tests.support.servers import eventually
from tests.support.traces import found_by, hashed, invoke, notes_of, refusal
from warmroute_core.scope import Scope
from warmroute_gateway.monitoring import recording
from warmroute_gateway.monitoring.log_file import LogFile
from warmroute_loadtest.traces import recordings
from warmroute_loadtest.traces.files import read_records
from warmroute_loadtest.traces.records import Notes

either_kind = pytest.mark.parametrize("name", ["traffic.jsonl", "traffic.jsonl.gz"])


def line(number):
    """As the gateway writes it, with a name that has all that could be taken for a line's edge."""
    fields = {"version": 1, "timestamp": number, "input_length": 32, "output_length": 1}
    fields |= {"block_size": 16, "hash_ids": [7, number], "model": 'é}{"\x01{'}
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


def written(name, *numbers):
    """One write of release 0.1.0."""
    lines = b"".join(map(line, numbers))
    return gzip.compress(lines, 1) if name.endswith(".gz") else lines


def whole_lines(name, torn):
    """How many lines a torn write has up to their last brace."""
    text = zlib.decompressobj(wbits=31).decompress(torn) if name.endswith(".gz") else torn
    return text.count(b'{"}')


def read(path):
    """The lines' numbers, and whether there was a warning."""
    notes = Notes()
    numbers = [each.fields["timestamp"] for each in read_records(path, notes)]
    return numbers, any("Warning" in note for note in notes)


def served(keys, length=None):
    prompt = SimpleNamespace(keys=keys, length=length or 16 * len(keys), scope=Scope("m"))
    request = SimpleNamespace(
        routing=SimpleNamespace(prompt=prompt, arrived_at=time.monotonic()),
        model=SimpleNamespace(chain=SimpleNamespace(block_size=16)),
    )
    plan = SimpleNamespace(leg=SimpleNamespace(prompt=prompt))
    return SimpleNamespace(request=request, plan=plan, usage=None, tenant=None)


@either_kind
@pytest.mark.parametrize("before", [(), (0,)], ids=["first", "later"])
@pytest.mark.parametrize("after", [(), (3, 4)], ids=["last", "added to"])
def test_write_torn_at_any_byte_loses_only_its_torn_line(
    tmp_path, monkeypatch, name, before, after
):
    monkeypatch.setattr(recordings, "_READ_BYTES", 37)
    path, write = tmp_path / name, written(name, 1, 2)
    for end in range(1, len(write)):
        torn = write[:end]
        start, rest = (written(name, *each) if each else b"" for each in (before, after))
        path.write_bytes(start + torn + rest)
        kept = [1, 2][: whole_lines(name, torn)]
        is_between_lines = torn.rstrip(b"\n") in (line(1)[:-1], (line(1) + line(2))[:-1])
        assert read(path) == ([*before, *kept, *after], not is_between_lines), end


@either_kind
def test_two_tears_in_a_row_lose_no_whole_line(tmp_path, name):
    path, first, second = tmp_path / name, written(name, 1), written(name, 2)
    for one, other in itertools.product(range(1, len(first), 3), [*range(1, 12), 24, 25, 26, 60]):
        path.write_bytes(first[:one] + second[:other] + written(name, 3))
        assert read(path) == ([1] * whole_lines(name, first[:one]) + [3], True), (one, other)


@either_kind
@pytest.mark.parametrize("before", [(), (0,)], ids=["first", "later"])
def test_restart_on_a_file_torn_at_any_byte_keeps_the_old_lines_and_the_new(tmp_path, name, before):
    path, write = tmp_path / name, written(name, 1, 2)
    for end in range(len(write) + 1):
        path.write_bytes((written(name, *before) if before else b"") + write[:end])
        old, _ = read(path)
        file = LogFile(str(path))
        file.append(line(3))
        file.close()
        assert read(path)[0] == [*old, 3], end
        text = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
        assert text.splitlines(keepends=True)[-1] == line(3)


def test_restart_leaves_alone_a_file_that_another_program_compressed(tmp_path):
    with gzip.open(path := tmp_path / "traffic.jsonl.gz", "wb") as other:
        other.write(line(0))
    old, file = path.read_bytes(), LogFile(str(path))
    file.append(line(1))
    file.close()
    assert path.read_bytes().startswith(old) and read(path) == ([0, 1], False)


@either_kind
def test_commands_warn_of_a_tear(tmp_path, name):
    (path := tmp_path / name).write_bytes(written(name, 1)[:-70] + written(name, 2, 3) + bytes(9))
    found = found_by("analyze", path)
    assert found["requests"] == 2 and "a crash has torn" in notes_of(found)
    for command in ("analyze", "simulate"):
        assert "Warning: a crash has torn" in invoke(command, path).output


def test_damage_that_is_no_tear_is_an_error(tmp_path):
    path, other_format = tmp_path / "trace", json.dumps(hashed(0, [1])).encode() + b"\n"
    bad_checksum = written(".gz", 1)[:-8] + bytes(8)
    for data, cause in [
        (line(0) + line(1).replace(b",", b"", 1) + line(2), "line 2: column 13 is not valid JSON"),
        (line(0) + b"INFO: started\n" + line(2), "line 2: column 1 is not valid JSON"),
        (line(0) + line(1).replace(b"\xc3", b""), "line 2: it is not UTF-8"),
        (written(".gz", *range(5000)) + bad_checksum, "cut off or damaged"),
        (other_format + other_format[:30] + b"\n" + other_format, "line 2: the line ends before"),
        (b"{\n" + other_format, "is not valid JSON"),
        (line(0)[:60], "has no requests. Warning: a crash has torn"),
    ]:
        path.write_bytes(data)
        assert cause in refusal("analyze", path)


def rename_and_create(path, old):
    path.rename(old)
    path.touch()


def copy_and_truncate(path, old):
    shutil.copy(path, old)
    os.truncate(path, 0)


def copy_and_delete(path, old):
    shutil.copy(path, old)
    path.unlink()


@either_kind
@pytest.mark.parametrize(
    "rotate", [os.rename, rename_and_create, copy_and_truncate, copy_and_delete]
)
async def test_rotation_loses_no_request(tmp_path, name, rotate):
    writer = recording.Recording(str(path := tmp_path / name), "secret")
    for suffix in (".1", "-20260131"):
        recording.PromptReporter(writer.add).on_served(served([1]))
        await writer.flush()
        rotate(path, tmp_path / (name + suffix))
    recording.PromptReporter(writer.add).on_served(served([1]))
    await writer.close()
    assert found_by("analyze", path)["requests"] == 1
    assert found_by("analyze", tmp_path)["requests"] == 3


def test_lines_go_to_the_rotated_file_until_a_new_one_can_be_made(tmp_path, caplog):
    (folder := tmp_path / "logs").mkdir()
    file = LogFile(str(folder / "traffic"))
    moved = folder.rename(tmp_path / "moved") / "traffic"
    file.append(line(0))
    file.append(line(1))
    assert read(moved)[0] == [0, 1] and caplog.text.count("Adding to the rotated") == 1
    moved.unlink()
    with pytest.raises(FileNotFoundError):
        file.append(line(2))
    folder.mkdir()
    file.append(line(3))
    file.close()
    assert read(folder / "traffic")[0] == [3]


async def test_backlog_is_bounded_and_is_written_in_short_turns(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recording, "_MAX_UNWRITTEN_BYTES", 2**20)
    writer, turns, sizes = recording.Recording(str(tmp_path / "traffic"), None), [], []
    monkeypatch.setattr(recording.time, "sleep", turns.append)
    monkeypatch.setattr(LogFile, "append", lambda _, lines: sizes.append(len(lines)))
    for _ in range(100):
        recording.PromptReporter(writer.add).on_served(served([], length=16 * 4096))
    await writer.close()
    assert "lacks 68 requests" in caplog.text
    assert len(turns) >= 32 * 4096 / 256 and max(sizes) < 2**19 < sum(sizes) / 4


_WRITE_FOR_EVER = """
import itertools, sys
from warmroute_gateway.monitoring.log_file import LogFile
file, line = LogFile(sys.argv[1]), sys.argv[2].encode()
for number in itertools.count(int(sys.argv[3])):
    file.append(line % number * 500)
    print(number, flush=True)
"""


@either_kind
@pytest.mark.slow
def test_writer_that_is_killed_again_and_again_loses_no_finished_write(tmp_path, name):
    path, finished = tmp_path / name, []
    template = line(123456).decode().replace("123456", "%d", 1)
    for run in range(4):
        command = [sys.executable, "-c", _WRITE_FOR_EVER, path, template, str(run * 10**6)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            finished += [int(child.stdout.readline()) for _ in range(3)]
            child.kill()
            finished += map(int, child.stdout)
    numbers = read(path)[0]
    assert [numbers.count(each) for each in finished] == [500] * len(finished)


@pytest.mark.usefixtures("no_tokenizer")
async def test_running_gateway_follows_a_rotation_unasked(servers, llama, tmp_path):
    path = tmp_path / "traffic.jsonl"
    gateway = await servers.gateway([await servers.replica(llama)], record=str(path))
    path.unlink()
    await gateway.complete([5] * 40)
    await eventually(lambda: path.exists() and path.read_bytes().endswith(b"\n"))

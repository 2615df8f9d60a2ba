import json

import pytest
from click.testing import CliRunner

from warmroute_loadtest.benchmarks import cold_start, rollout, split

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]


def report_of(benchmark, *arguments):
    line = [*arguments, "tiny", "--load-format=dummy"]
    return json.loads(CliRunner().invoke(benchmark.main, line, catch_exceptions=False).stdout)


def test_restarting_every_replica_keeps_the_hit_rate():
    assert report_of(rollout, "--replicas=2", "--chats=4")["kept"] > 0.9


def test_split_prompt_has_the_same_text():
    assert report_of(split, "--tokens=900")["is_text_the_same"]


def test_new_replica_reads_what_another_wrote(tmp_path):
    report = report_of(cold_start, "--tokens=500", str(tmp_path))
    assert (report["computed"]["cached_tokens"], report["read"]["cached_tokens"]) == (0, 496)

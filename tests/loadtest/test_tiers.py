import json

import pytest
from click.testing import CliRunner

from warmroute_loadtest.benchmarks.tiers import main


@pytest.mark.slow
@pytest.mark.lengthy
def test_benchmark_hits_in_each_tier():
    arguments = ["tiny", "--load-format=dummy", "--threads=1", "--rounds=1", "--tokens=500"]
    report = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert [row["cached_tokens"] for row in report.values()] == [0, 496, 496, 0, 496, 496]
    for row in report.values():
        assert row["speed_up"] == report["computed"]["ttft_s"] / row["ttft_s"]

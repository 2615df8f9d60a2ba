import json

import pytest
from click.testing import CliRunner

from warmroute_loadtest.benchmarks.first_token import main


@pytest.mark.slow
@pytest.mark.lengthy
def test_benchmark_hits_the_shares_that_it_names():
    arguments = ["tiny", "--load-format=dummy", "--threads=1", "--rounds=1"]
    report = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    cached = [row["cached_tokens"] for row in report["by_cached_share"]]
    assert cached == [0, 496, 992, 1488, 1792, 1888]
    cold_s = report["by_cached_share"][0]["ttft_s"]
    for row in report["by_cached_share"]:
        assert row["bound"] == 2000 / (2000 - row["cached_tokens"])
        assert row["speed_up"] == cold_s / row["ttft_s"]
    assert report["during_prefill"]["fewest_tokens_meanwhile"] > 0

import json

from click.testing import CliRunner

from warmroute_loadtest.benchmarks.first_token import main


def test_benchmark_hits_the_shares_that_it_names():
    arguments = ["tiny", "--load-format=dummy", "--threads=1", "--rounds=1"]
    report = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    cached = [row["cached_tokens"] for row in report["by_cached_share"]]
    assert cached == [0, 496, 992, 1488, 1792, 1888]
    assert report["during_prefill"]["fewest_tokens_meanwhile"] > 0

import json

import pytest
from click.testing import CliRunner

from warmroute_loadtest.benchmarks.follow_ups import main


@pytest.mark.slow
@pytest.mark.lengthy
def test_benchmark_runs_and_auto_hits_where_round_robin_misses():
    arguments = ["tiny", "--load-format=dummy", "--tokens=2000", "--turns=3"]
    report = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert report["auto"]["hit_rate"] > 0.85
    assert report["round-robin"]["hit_rate"] < 0.6
    for figure in ("mean", "median"):
        ours, theirs = (report[each][f"{figure}_ttft_s"] for each in ("auto", "round-robin"))
        assert report[f"{figure}_speed_up"] == theirs / ours

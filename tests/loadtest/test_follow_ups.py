import json

from click.testing import CliRunner

from warmroute_loadtest.follow_ups import main


def test_benchmark_runs_and_auto_hits_where_round_robin_misses(llama):
    result = CliRunner().invoke(main, [llama, "--tokens=400", "--turns=3"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["auto"]["hit_rate"] > 0.85
    assert report["round-robin"]["hit_rate"] < 0.5

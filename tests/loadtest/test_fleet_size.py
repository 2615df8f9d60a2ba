import json

import pytest
from click.testing import CliRunner

from warmroute_loadtest.benchmarks.fleet_size import main


@pytest.mark.slow
def test_benchmark_runs_with_every_replica_in_service(llama):
    arguments = [f"--tokenizer={llama}", "--replicas=60", "--seconds=0.3"]
    figures = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)["60"]
    assert figures["serving"] == 60
    assert min(figures["requests_per_s"], figures["request_cpu_ms"]) > 0

import json

import pytest
from click.testing import CliRunner
from transformers import AutoTokenizer

from tests.support import tiny
from warmroute_loadtest.follow_ups import main


@pytest.mark.real_model
def test_benchmark_runs_and_auto_hits_where_round_robin_misses(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny.save_model(tmp_path, "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    result = CliRunner().invoke(main, [model, "--tokens=600", "--turns=3"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["auto"]["hit_rate"] > 0.85
    assert report["round-robin"]["hit_rate"] < 0.6

from pathlib import Path

from warmroute_core.events import Tier
from warmroute_gateway.catalog.model import Counts
from warmroute_gateway.fleet.scrape import Scrape, ScrapeReader
from warmroute_gateway.routing.endpoint import Gauges

CAPTURES = Path(__file__).with_name("captures")


def test_recorded_vllm_page():
    [scrape] = ScrapeReader().read((CAPTURES / "vllm-metrics.txt").read_text()).values()
    by_tier = {Tier.DEVICE: 48, Tier.HOST: 0, Tier.DISK: 0}
    assert (scrape.counts, scrape.gauges) == (Counts(3, 150, 48, by_tier), Gauges(0, 0, 0))
    assert (scrape.block_size, scrape.pool_tokens) == (16, 1024)


def test_llama_cpp_counts_cached_tokens_apart_or_not_at_all():
    page = (CAPTURES / "llama-metrics.txt").read_text()
    assert ScrapeReader().read(page) == {0: Scrape(gauges=Gauges(0, 0, None))}
    newer = ScrapeReader().read(page + "llamacpp:prompt_tokens_cached_total 36")
    assert newer[0].counts == Counts(None, 74, 36)


def test_each_data_parallel_rank_is_read_apart_and_what_is_missing_is_unknown():
    page = """\
vllm:prefix_cache_queries_total{engine="0",model_name="a \\"b\\""} 150.0
vllm:prefix_cache_queries_total{engine="1",model_name="a \\"b\\""} 5e1
vllm:prefix_cache_queries_created{engine="0"} 1.7e9
vllm:prefix_cache_hits_total{engine="0"} 48.0
vllm:num_requests_running{engine="1"} NaN
vllm:cache_config_info{block_size="64",engine="0",num_gpu_blocks="None"} 1.0
"""
    assert ScrapeReader().read(page) == {
        0: Scrape(Counts(None, 150, 48), block_size=64),
        1: Scrape(Counts(None, 50, 0)),
    }
    assert ScrapeReader().read("<html>") == {0: Scrape()}


def test_old_vllm_names_count_blocks_unless_the_new_ones_are_there():
    old = """\
vllm:gpu_prefix_cache_queries_total{engine="0"} 10
vllm:gpu_prefix_cache_hits_total{engine="0"} 4
vllm:cache_config_info{block_size="16"} 1
"""
    assert ScrapeReader().read(old)[0].counts == Counts(None, 160, 64)
    assert ScrapeReader().read(old + old.replace("gpu_", ""))[0].counts == Counts(None, 10, 4)


def test_sglang_gauges_are_not_added_up_over_tensor_parallel_ranks():
    page = """\
sglang:num_running_reqs{tp_rank="0"} 3
sglang:num_running_reqs{tp_rank="1"} 3
sglang:token_usage{tp_rank="0"} 0.5
sglang:page_size{tp_rank="0"} 1
sglang:max_total_num_tokens{tp_rank="0"} 9000
sglang:prompt_tokens_total{is_streaming="true"} 70
sglang:prompt_tokens_total{is_streaming="false"} 30
sglang:cached_tokens_total{cache_source="device"} 40
"""
    counts = Counts(None, 100, 40, {Tier.DEVICE: 40})
    assert ScrapeReader().read(page) == {0: Scrape(counts, Gauges(3, 0, 0.5), 1, 9000)}


def test_restart_is_seen_by_a_fall_or_by_the_start_time():
    before = Scrape(Counts(5, 100, 50), started_s=1000)
    assert Scrape(Counts(6, 130, 60), started_s=1001).counts_since(before) == Counts(1, 30, 10)
    assert Scrape(Counts(1, 20, 0), started_s=1000).counts_since(before) == Counts(1, 20, 0)
    assert Scrape(Counts(9, 900, 90), started_s=2000).counts_since(before) == Counts(9, 900, 90)

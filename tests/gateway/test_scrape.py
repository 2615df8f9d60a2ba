from warmroute_gateway.fleet.scrape import Counts, Scrape, parse_scrape

PAGE = """\
# TYPE vllm:prefix_cache_queries_total counter
vllm:prefix_cache_queries_total{engine="0",model_name="a \\"b\\""} 150.0
vllm:prefix_cache_queries_total{engine="1",model_name="a \\"b\\""} 5e1
vllm:prefix_cache_queries_created{engine="0"} 1.7e9
vllm:prefix_cache_hits_total{engine="0"} 48.0
vllm:request_success_total{engine="0",finished_reason="stop"} 1.0
vllm:request_success_total{engine="0",finished_reason="length"} 2.0
vllm:prompt_tokens_total{engine="0"} 210.0
vllm:cache_config_info{block_size="64",enable_prefix_caching="True",num_gpu_blocks="None"} 1.0
"""


def test_counts_are_summed_and_what_is_missing_is_unknown():
    assert parse_scrape(PAGE) == Scrape(Counts(3, 200, 48), block_size=64)
    assert parse_scrape("<html>") == Scrape()


def test_pair_that_counts_every_tier_is_preferred():
    page = PAGE + 'vllm:prompt_tokens_cached_total{engine="0"} 64.0'
    assert parse_scrape(page).counts == Counts(3, 210, 64)


def test_restart_is_seen_by_a_fall_or_by_the_start_time():
    before = Scrape(Counts(5, 100, 50), started_s=1000)
    assert Scrape(Counts(6, 130, 60), started_s=1001).counts_since(before) == Counts(1, 30, 10)
    assert Scrape(Counts(1, 20, 0), started_s=1000).counts_since(before) == Counts(1, 20, 0)
    assert Scrape(Counts(9, 900, 90), started_s=2000).counts_since(before) == Counts(9, 900, 90)

from warmroute_loadtest.benchmarks.decisions import Fleet, measure_size, measure_stall


def test_benchmark_routes_turns_to_their_caches_and_reports_its_figures():
    fleet = Fleet(replicas=3, prompt_tokens=12_000, pool_tokens=40_000)
    assert fleet.router.route(fleet.next_turn(), 0).leg.cached_tokens == 12_000
    assert measure_size(2, 12_000, 40_000)["index_mib"] > 0
    assert measure_stall(2, 20, 40_000).keys() == {"replicas", "held", "longest_stall_ms"}

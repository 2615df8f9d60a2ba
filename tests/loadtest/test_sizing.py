"""What `simulate --ttft-target` recommends."""

import pytest

from tests.support.traces import found_by, invoke
from warmroute_loadtest.simulation.fleet import Scenario, cut_into_blocks
from warmroute_loadtest.simulation.hardware import Hardware
from warmroute_loadtest.simulation.sizing import TtftTarget, _least, figures_if_met
from warmroute_loadtest.traces.load import TraceConfig, load_samples, load_trace
from warmroute_loadtest.traces.workloads import DEFAULT_REQUESTS, WORKLOADS

BUSY_RAG = "simulate", "rag", "--requests=150", "--speed=4", "--policy=auto", "--host-tokens=0"


def p90_s(*arguments):
    [run] = found_by(*arguments)["runs"][:1]
    return run["ttft_s"]["p90"]


def test_search_finds_any_size_from_any_start():
    for fewest in range(1, 20):
        for least in range(1, min(fewest, 17) + 1):
            found = _least(lambda size, fewest=fewest: size >= fewest, least, 17)
            assert found == (fewest if fewest <= 17 else None)


@pytest.mark.slow
def test_size_meets_the_target_under_each_of_its_seeds_and_one_fewer_does_not():
    found = found_by(*BUSY_RAG, "--ttft-target=0.2")
    size, [run] = found["recommendation"]["replicas"], found["runs"]
    assert size == run["replicas"] == run["fewest_replicas"] > 1
    assert run["at_fewest"]["ttft_s"] == run["ttft_s"]
    enough, too_few = (
        max(p90_s(*BUSY_RAG, f"--replicas={n}", f"--seed={at * 10**6}") for at in range(3))
        for n in (size, size - 1)
    )
    assert enough <= 0.2 < too_few
    given = found_by(*BUSY_RAG, "--ttft-target=0.2", "--replicas=12")
    assert (given["recommendation"], given["runs"][0]["replicas"]) == (found["recommendation"], 12)
    assert found["recommendation"]["round_robin_replicas"] >= size


@pytest.mark.slow
def test_no_gpu_is_named_for_other_speeds_and_no_fleet_for_a_target_out_of_reach():
    short = "simulate", "rag", "--requests=40", "--policy=auto"
    text = invoke(*short, "--ttft-target=1", "--token-s=2e-5", "--host-tokens=9000").stdout
    assert text.splitlines()[2].split()[:7] == [
        "Recommended",
        "1",
        "replica",
        "each",
        "with",
        "9k",
        "tokens",
    ]
    text = invoke(*short, "--ttft-target=0.001").stdout
    assert "of up to 16 replicas will do" in text
    assert "misses the target" not in text, "no split is held to what its fleet cannot meet"


def test_requests_that_no_pool_can_hold_are_named_first_and_have_no_times():
    asked = "simulate", "rag", "--requests=20", "--ttft-target=1", "--pool-tokens=100"
    assert "larger than a replica's KV pool" in " ".join(invoke(*asked).stdout.split()[:60])
    assert {run["mean_total_s"] for run in found_by(*asked)["runs"]} == {None}


def test_headline_is_at_the_targets_percentile():
    asked = "simulate", "rag", "--requests=40", "--policy=auto", "--ttft-target=1"
    p50_s = found_by(*asked)["runs"][0]["ttft_s"]["p50"]
    assert f"{1000 * p50_s:.3g} ms at p50" in invoke(*asked, "--percentile=50").stdout


def test_recommended_policy_is_tried_with_tiers_even_if_it_is_not_the_first():
    policies = "--policy=round-robin", "--policy=auto"
    found = found_by("simulate", "rag", "--requests=20", "--ttft-target=1", *policies)
    assert found["runs"][found["recommendation"]["run"]]["policy"] == "auto"
    assert [run["policy"] for run in found["runs"] if run["host_tokens"]].count("auto") == 2


@pytest.mark.parametrize("workload", WORKLOADS)
def test_workload_is_sized_at_a_length_at_which_its_load_has_settled(workload):
    samples = load_samples(TraceConfig(workload))
    assert len({each.summary()["prompt_tokens"] for each in samples}) == 3
    requests = samples[0].requests
    openings = {each.session: each.time_s for each in reversed(requests)}
    last_s = max(openings.values())
    assert len(requests) > DEFAULT_REQUESTS
    assert sum(each.time_s > last_s for each in requests) < 0.1 * len(requests)


@pytest.mark.lengthy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("workload", "speed", "target_s"),
    [
        ("coding-agent", 1, 1),
        ("single-turn", 4, 0.05),
        ("multi-turn", 3, 0.03),
        ("rag", 2, 0.3),
        ("support", 3, 0.025),
        ("many-tenants", 3, 0.03),
    ],
)
@pytest.mark.parametrize("lengths", [1, 2])
def test_recommendation_holds_under_three_other_seeds(workload, speed, target_s, lengths):
    asked = f"--speed={speed}", f"--ttft-target={target_s}", "--policy=auto"
    found = found_by("simulate", workload, *asked)
    advice, target = found["recommendation"], TtftTarget(target_s, 90, 0)
    requests = lengths * found["requests"]
    traces = [load_trace(TraceConfig(workload, requests, speed, n)) for n in (1, 2, 3)]
    others = [cut_into_blocks(each, found["block_size"]) for each in traces]

    def is_met(replicas):
        fleet = Scenario("auto", replicas, advice["host_tokens"], advice["disk_tokens"])
        return all(figures_if_met(e, Hardware(**found["hardware"]), fleet, target) for e in others)

    assert advice["replicas"] > 1
    assert (is_met(advice["replicas"]), is_met(advice["replicas"] - 1)) == (True, False)

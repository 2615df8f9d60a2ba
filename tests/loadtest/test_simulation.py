import pytest

from tests.support.traces import found_by, hashed, invoke, write
from warmroute_loadtest.simulation import parallel

ROUND = ["--step-s=0.01", "--token-s=0.001", "--depth-s=0", "--context-s=0", "--step-tokens=512"]
ALONE = ["--replicas=1", "--policy=auto", "--host-tokens=0"]


def simulated(tmp_path, rows, *options):
    return found_by("simulate", write(tmp_path / "trace", rows), *ROUND, *ALONE, *options)["runs"][
        0
    ]


def test_one_request_and_its_repeat_take_what_the_speeds_say(tmp_path):
    run = simulated(tmp_path, [hashed(time_s, [1, 2], output=101) for time_s in (0, 10)])
    assert run["ttft_quantiles_s"][::200] == pytest.approx([0.01, 1.024 + 0.01])
    assert run["time_per_output_token_s"]["mean"] == pytest.approx(0.01)
    assert run["hit_rate"] == 1024 / 2050


def test_percentile_agrees_with_the_search_for_replicas(tmp_path):
    rows = [hashed(10 * at, [at, 100 + at] if at == 5 else []) for at in range(10)]
    run = simulated(tmp_path, rows, "--ttft-target=0.5")
    assert run["fewest_replicas"] == 1
    assert run["ttft_s"]["p90"] < 0.5 < run["ttft_s"]["p99"]


def test_tier_that_is_too_slow_to_read_is_pointed_out():
    found = found_by("simulate", "rag", "--requests=20", "--replicas=1", "--token-s=1e-5")
    assert [note.partition(":")[0] for note in found["notes"]] == ["The disk tier is never read"]


def test_workload_that_ends_before_its_load_settles_is_pointed_out():
    def is_short(*options):
        return "short beside" in " ".join(found_by("simulate", *options, *ALONE)["notes"])

    assert is_short("multi-turn", "--requests=100")
    assert not is_short("rag", "--requests=100")
    assert found_by("analyze", "multi-turn", "--speed=3")["requests"] == 6000


def test_servers_variables_do_not_change_a_plan(monkeypatch):
    monkeypatch.setenv("WARMROUTE_SCHEDULING_POLICY", "lpm")
    monkeypatch.setenv("WARMROUTE_PLAN_REPLICAS", "3")
    found = found_by("simulate", "rag", "--requests=20")
    assert (found["hardware"]["scheduling_policy"], found["runs"][0]["replicas"]) == ("cheapest", 3)


def test_arrival_interrupts_a_long_answer_after_one_step(tmp_path):
    run = simulated(tmp_path, [hashed(0, [], output=10_000), hashed(50.001, [], output=1)])
    assert run["ttft_quantiles_s"][-1] == pytest.approx(0.019)
    assert run["duration_s"] == pytest.approx(100)


@pytest.mark.parametrize(("policy", "short_s"), [("fcfs", 10.15), ("cheapest", 0.93)])
def test_short_prompt_overtakes_only_under_cheapest(tmp_path, policy, short_s):
    rows = [hashed(0, range(20), output=1), hashed(0.1, [], output=1)]
    run = simulated(tmp_path, rows, f"--scheduling-policy={policy}")
    assert run["by_prompt_size"][0]["ttft_s"]["mean"] == pytest.approx(short_s, abs=0.01)


def test_siblings_compute_their_prefix_once_and_wait_for_it(tmp_path):
    run = simulated(tmp_path, [hashed(0, range(8), output=1)] * 4)
    assert run["hit_rate"] == pytest.approx(0.75, abs=0.001)
    assert run["ttft_quantiles_s"][::200] == pytest.approx([4.106] * 2)


def test_turn_waits_for_the_answer_before_it(tmp_path):
    rows = [hashed(0, [], output=1000, session=session) for session in (0, 0, 0, 1)]
    assert simulated(tmp_path, rows)["duration_s"] == pytest.approx(30, abs=0.02)


@pytest.mark.parametrize(
    ("options", "hit_rate", "warm_s"),
    [
        ([], 0, 2.058),
        (["--host-tokens=9000", "--host-token-s=1e-4"], 0.5, 0.2148),
        (["--host-tokens=512", "--disk-tokens=9000", "--disk-token-s=5e-4"], 0.5, 1.034),
        (["--host-tokens=9000", "--host-token-s=2e-3"], 0, 2.058),
    ],
)
def test_tier_gives_hits_at_its_copy_time_unless_it_is_slow(tmp_path, options, hit_rate, warm_s):
    rows = [hashed(10 * n, range(4 * (n % 4), 4 * (n % 4) + 4), output=1) for n in range(8)]
    run = simulated(tmp_path, rows, "--pool-tokens=2560", *options)
    assert run["hit_rate"] == pytest.approx(hit_rate, abs=0.001)
    assert run["ttft_quantiles_s"][0] == pytest.approx(warm_s)


def test_what_cannot_be_served_is_counted_with_its_cause(tmp_path):
    """One answer fills the pool for 170 s, so the fifth would be held for over ten minutes."""
    rows = [hashed(0, range(9)), *(hashed(0, [n], output=1500) for n in range(100, 110))]
    run = simulated(tmp_path, rows, "--pool-tokens=2048", "--step-s=0.113")
    errors = [(each["error"][:12], each["requests"]) for each in run["errors"]]
    assert (run["answered"], run["failed"]) == (4, 7)
    assert errors == [("429 after a ", 6), ("The request ", 1)]


def test_policies_and_tiers_are_compared_and_no_run_beats_the_analysis(monkeypatch):
    arguments = "multi-turn", "--requests=400"
    options = "--replicas=4", "--pool-tokens=15000"
    found, best = found_by("simulate", *arguments, *options), found_by("analyze", *arguments)
    auto, _, _, round_robin, host, _ = [run["hit_rate"] for run in found["runs"]]
    assert round_robin + 0.1 < auto < host <= best["max_hit_rate"]
    monkeypatch.setattr(parallel, "_WORTH_A_PROCESS", 0)
    assert found_by("simulate", *arguments, *options) == found


def test_follow_up_is_pulled_past_a_busy_holder_only_with_pulls(tmp_path):
    rows = [hashed(10 * at, range(100 * at, 100 * at + 1 + at % 3)) for at in range(1, 12)]
    chat = list(range(8))
    rows += [hashed(200, chat), hashed(210, [*chat, *range(20, 28)]), hashed(210.1, [*chat, 9])]
    options = "--replicas=2", "--scheduling-policy=fcfs"
    pulled, held = (simulated(tmp_path, rows, *options, e) for e in ("--pulls", "--no-pulls"))
    assert pulled["hit_rate"] == held["hit_rate"]
    assert pulled["ttft_s"]["mean"] < held["ttft_s"]["mean"] - 3 / len(rows)


@pytest.mark.parametrize(("output", "advised"), [(1, 0), (300, 1)])
def test_split_is_advised_only_where_prompts_stall_answers(tmp_path, output, advised):
    rows = [hashed(at / 1.5, [at], output=output) for at in range(200)]
    trace = write(tmp_path / "trace", rows)
    split = found_by("simulate", trace, *ROUND, *ALONE, "--replicas=2")["split"]
    assert ([each["prefill_replicas"] for each in split["runs"]], split["prefill_replicas"]) == (
        [1],
        advised,
    )
    assert split["runs"][0]["answered"] == 200


@pytest.mark.parametrize(("target_s", "too_slow", "advised"), [(0.54, [1], 0), (60, [], 1)])
def test_split_that_misses_the_target_is_named_and_not_advised(
    tmp_path, target_s, too_slow, advised
):
    trace = write(tmp_path / "trace", [hashed(at / 1.5, [at], output=300) for at in range(200)])
    asked = "simulate", trace, *ROUND, *ALONE, "--replicas=2", f"--ttft-target={target_s}"
    split = found_by(*asked)["split"]
    assert (split["too_slow"], split["prefill_replicas"]) == (too_slow, advised)
    assert len(split["runs"]) == 1 - len(too_slow)
    assert ("misses the target" in invoke(*asked).stdout) == bool(too_slow)

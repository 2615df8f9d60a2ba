import pytest

from warmroute_loadtest.benchmarks.decisions import WarmFleet, measure_size, measure_stall


def test_benchmark_routes_turns_to_their_caches():
    fleet = WarmFleet(replicas=3, prompt_tokens=12_000, pool_tokens=40_000)
    assert fleet.router.route(fleet.next_turn(), 0).leg.cached_tokens == 12_000


class Clock:
    """Each timed call takes a millisecond, but for the one numbered `slow`, which takes 500."""

    def __init__(self, monkeypatch, slow=None):
        self.calls, self._slow, self._is_timing = 0, slow, False
        monkeypatch.setattr("warmroute_loadtest.benchmarks.decisions.time", self)

    def perf_counter(self):
        self._is_timing = not self._is_timing
        if self._is_timing:
            return 7.0
        self.calls += 1
        return 7.5 if self.calls == self._slow else 7.001


def test_decision_time_is_the_median_and_memory_is_that_of_the_whole_index(monkeypatch):
    Clock(monkeypatch, slow=5)
    small, large = (measure_size(replicas, 4000, 80_000) for replicas in (1, 3))
    mib = small.pop("index_mib")
    assert small.pop("mean_decision_ms") == pytest.approx((199 + 500) / 200)
    assert small == {"replicas": 1, "prompt_tokens": 4000, "decision_ms": 1.0}
    assert 32 < mib * 2**20 / (80_000 / 16) < 512  # bytes for each block
    assert large["index_mib"] == pytest.approx(3 * mib, rel=0.2)


def test_stall_is_the_longest_call_whether_it_routes_or_releases(monkeypatch):
    clock = Clock(monkeypatch)
    assert measure_stall(2, 5, 24_000) == {"replicas": 2, "held": 5, "longest_stall_ms": 1.0}
    assert clock.calls > 5 + 300  # the queue is filled, and filled again as requests are released
    for first_or_last in (1, clock.calls):
        Clock(monkeypatch, slow=first_or_last)
        assert measure_stall(2, 5, 24_000)["longest_stall_ms"] == 500

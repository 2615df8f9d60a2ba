"""The rules, under `promtool test rules`. Each story is a list of minutes of one fleet's life."""

import itertools
import json
import random
import subprocess

import pytest
from ruamel.yaml import YAML

from deploy.generate import ROOT

RULES = ROOT / "deploy/prometheus/rules.yaml"
MODEL, REPLICA = 'namespace="n",model="m"', 'namespace="n",model="m",replica="r"'
USUAL = {
    "hit_rate": 0.8,
    "requests": 100,
    "mispredicted": 0.01,
    "losses": 0,
    "events_lost": 0,
    "hold_s": 2,
    "late_s": 2,
    "refused": 0,
    "healthy": 2,
    "config_valid": 1,
    "discovery_current": 1,
    "state_up": 1,
    "routers": 1,
    "worker_restarts": 0,
    "usage_log_up": 1,
    "lost_lines": 0,
}


def minutes(count, **unusual):
    return [USUAL | unusual] * count


def series_of(story):
    """As two gateways would report it."""

    def counter(amount):
        return itertools.accumulate(map(amount, story))

    def gauge(key):
        return ["_" if minute[key] is None else minute[key] for minute in story]

    def tokens(share):
        return counter(lambda minute: round(1000 * minute["requests"] * share(minute)))

    outcome = f"prompt_tokens_total{{{MODEL},outcome="
    series = {
        f"prefix_cache_queries_total{{{REPLICA}": tokens(lambda _: 1),
        f"prefix_cache_hits_total{{{REPLICA}": tokens(lambda minute: minute["hit_rate"]),
        f'{outcome}"mispredicted"': tokens(lambda minute: minute["mispredicted"] / 2),
        f'{outcome}"new"': tokens(lambda minute: (1 - minute["mispredicted"]) / 2),
        f'requests_total{{{MODEL},status="200"': counter(lambda minute: minute["requests"] // 2),
        f'cache_losses_total{{{MODEL},kind="restart"': counter(lambda minute: minute["losses"]),
        f'replica_degraded{{{REPLICA},mode="events_lost"': gauge("events_lost"),
        f'replica_degraded{{{REPLICA},mode="no_cached_tokens"': [1] * len(story),
        f"longest_hold_seconds{{{MODEL}": gauge("hold_s"),
        'event_loop_late_seconds_total{namespace="n"': counter(lambda minute: minute["late_s"]),
        'overload_actions_total{namespace="n",action="no_memory"': counter(
            lambda minute: minute["refused"]
        ),
        f"healthy_replicas{{{MODEL}": gauge("healthy"),
        'ready{namespace="n"': [int(bool(minute["healthy"])) for minute in story],
        'config_valid{namespace="n"': gauge("config_valid"),
        'discovery_current{namespace="n",service="s"': gauge("discovery_current"),
        'usage_log_up{namespace="n"': gauge("usage_log_up"),
        'usage_log_lost_lines_total{namespace="n"': counter(lambda minute: minute["lost_lines"]),
        'state_up{namespace="n"': gauge("state_up"),
        f'routing_role{{{MODEL},role="alone"': [minute["routers"] / 2 for minute in story],
        f'routing_role{{{MODEL},role="follower"': [1 - minute["routers"] / 2 for minute in story],
        'worker_restarts_total{namespace="n"': counter(lambda each: each["worker_restarts"] / 2),
    }
    return [
        {"series": f'warmroute_{name},pod="{pod}"}}', "values": values}
        for name, values in ((name, " ".join(map(str, each))) for name, each in series.items())
        for pod in "ab"
    ]


def check(tool, folder, series, expression, minute, samples):
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    question = {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [question]}
    file = folder / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    result = subprocess.run(
        [tool("promtool"), "test", "rules", file], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


WELL = minutes(40)
DIP = minutes(7, hit_rate=0.35) + minutes(8)
NOISE = random.Random(0)
STORIES = {
    "warm-up": ([USUAL | {"hit_rate": min(0.8, at / 80)} for at in range(100)], None),
    "noise": ([USUAL | {"hit_rate": NOISE.uniform(0.5, 0.8)} for _ in range(180)], None),
    "a quiet night": (WELL + minutes(60, requests=0) + WELL, None),
    "a trickle of new prompts": (WELL + minutes(60, requests=4, hit_rate=0), None),
    "little shared": (minutes(45, hit_rate=0.1), "HitRateLow"),
    "cold for a while": (minutes(20, hit_rate=0) + WELL, None),
    "thrashing": (WELL + DIP * 3, "HitRateSwinging"),
    "chance in light traffic": ([each | {"requests": 30} for each in WELL + DIP * 3], None),
    "two dips": (WELL + DIP * 2 + WELL, None),
    "a slow rollout": (WELL + (minutes(1, losses=1) + DIP) * 3 + WELL * 2, None),
    "a load test": (WELL + minutes(8, hit_rate=0), "HitRateSuddenlyZero"),
    "a reset that refills": (WELL + minutes(2, hit_rate=0) + WELL, None),
    "dead events": (WELL + minutes(8, events_lost=1), "EventsLost"),
    "events reconnect": (WELL + minutes(3, events_lost=1) + WELL, None),
    "a wrong template": (WELL + minutes(25, mispredicted=0.3), "Mispredictions"),
    "a few wrong guesses": (WELL + minutes(5, mispredicted=0.3) + WELL, None),
    "overload": (WELL + minutes(8, hold_s=45), "LongHold"),
    "a burst": (WELL + minutes(3, hold_s=45) + WELL, None),
    "a throttled gateway": (WELL + minutes(9, late_s=30), "EventLoopLate"),
    "a busy moment": (WELL + minutes(3, late_s=30, refused=500) + WELL, None),
    "too little memory": (WELL + minutes(14, refused=5), "Overloaded"),
    "an outage": (WELL + minutes(30, healthy=0, requests=0), "NoHealthyReplica"),
    "a restart": (WELL + minutes(1, healthy=0) + WELL, None),
    "no replica ever": (minutes(25, healthy=None, requests=0), "NeverReady"),
    "a first download": (minutes(15, healthy=None, requests=0) + WELL, None),
    "a bad config": (WELL + minutes(8, config_valid=0), "ConfigStale"),
    "a typo mended": (WELL + minutes(3, config_valid=0) + WELL, None),
    "lost rights": (WELL + minutes(8, discovery_current=0), "DiscoveryStale"),
    "the API server restarts": (WELL + minutes(3, discovery_current=0) + WELL, None),
    "no store": (WELL + minutes(5, state_up=0, routers=2), "StoreDown"),
    "the store restarts": (WELL + minutes(1, state_up=0, routers=2) + WELL, None),
    "a blocked admin port": (WELL + minutes(5, routers=2), "RoutingApart"),
    "the router restarts": (WELL + minutes(1, routers=2) + WELL, None),
    "workers out of memory": (WELL + minutes(4, worker_restarts=1), "WorkerRestarting"),
    "a full disk": (WELL + minutes(3, usage_log_up=0), "UsageLogFailing"),
    "a stuck disk": (WELL + minutes(3, lost_lines=9), "UsageLogFailing"),
    "one worker dies": (WELL + minutes(1, worker_restarts=1) + WELL, None),
}


@pytest.mark.parametrize(("story", "alert"), STORIES.values(), ids=STORIES)
def test_only_the_right_alert_ever_fires(tool, tmp_path, story, alert):
    ever = 'max by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1d]))'
    expected = {f'{{alertname="Warmroute{alert}"}}': 1} if alert else {}
    check(tool, tmp_path, series_of(story), ever, len(story) - 1, expected)


def test_every_alert_has_a_story_a_runbook_and_a_line_in_the_manual():
    rules = [rule for group in YAML().load(RULES)["groups"] for rule in group["rules"]]
    alerts = {rule["alert"]: rule["annotations"] for rule in rules if "alert" in rule}
    assert set(alerts) == {f"Warmroute{alert}" for _, alert in STORIES.values() if alert}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert all(name in manual and notes["runbook"] for name, notes in alerts.items())


@pytest.mark.parametrize(("waiting", "queued"), [({}, 7), ({"r0": 5, "r1": 1}, 13)])
def test_queue_counts_each_gateways_held_and_each_replicas_waiting_once(
    tool, tmp_path, waiting, queued
):
    values = {f'warmroute_held_requests{{{MODEL},pod="{p}"}}': n for p, n in (("a", 3), ("b", 9))}
    values[f'warmroute_held_batch_requests{{{MODEL},pod="b"}}'] = 5
    for (replica, count), pod in itertools.product(waiting.items(), "ab"):
        name = f'warmroute_replica_waiting_requests{{{MODEL},replica="{replica}",pod="{pod}"}}'
        values[name] = count
    series = [{"series": name, "values": str(value)} for name, value in values.items()]
    check(tool, tmp_path, series, "sum(model:warmroute_queued_requests:sum)", 0, {"{}": queued})


def test_sudden_zero_goes_on_firing_while_it_lasts(tool, tmp_path):
    story = minutes(40, hit_rate=0.25) + minutes(28, hit_rate=0)
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = {'{alertname="WarmrouteHitRateSuddenlyZero"}': 1}
    check(tool, tmp_path, series_of(story), firing, len(story) - 1, expected)

"""Each term of the cost, against figures worked out by hand from `docs/routing.md`.

A token takes 1 ms and a block has 16, unless a test says otherwise.
"""

import re
from pathlib import Path

import pytest
from pytest import approx

from tests.support.bench import Bench
from tests.support.tiny import tokens
from warmroute_gateway.routing.endpoint import Gauges

CHAT, NEW = tokens(1280, "chat"), tokens(1000, "new")


def term(name, bench, ids, **fields):
    """Its seconds on each replica."""
    by_endpoint = {each.endpoint: each.terms_s for each in bench.preview(ids, **fields).estimates}
    return [by_endpoint[endpoint][name] for endpoint in bench.endpoints]


def worked_example(other_tokens):
    bench, turn = Bench(replicas=2, capacity=100_000).set_speed(1e-4), tokens(10_000, "turn")
    first, second = bench.endpoints
    bench.ask(turn[:2000], pinned_to=second)
    bench.ask(turn[:9600], pinned_to=first)
    bench.send(tokens(other_tokens, "other"), pinned_to=first)
    return bench.preview(turn)


def test_manuals_example_has_the_routers_own_figures():
    manual = (Path(__file__).parents[2] / "docs/routing.md").read_text()
    example = manual.partition("## An example")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (?:`(\w+)`|Cost).*?\|(.*)\|(.*)\|$", example, re.MULTILINE)
    assert [name for name, *_ in rows] == ["wait", "prefill", "decode", "fill", ""]

    preview = worked_example(other_tokens=20_000)
    assert (preview.endpoint.name, preview.is_held) == ("r0", True)
    for column, estimate in enumerate(preview.estimates, start=1):
        stated = {row[0]: float(re.findall(r"[\d.]+", row[column])[-1]) for row in rows}
        assert round(estimate.total_s, 2) == stated.pop("") == (2.29, 3.22)[column - 1]
        rounded = {name: round(seconds, 2) for name, seconds in estimate.terms_s.items()}
        assert rounded == dict.fromkeys(rounded, 0) | stated

    preview = worked_example(other_tokens=50_000)
    assert (preview.endpoint.name, preview.is_held) == ("r1", False)
    assert f"would cost {preview.estimates[1].total_s:.2f} s" in example


def test_decode_counts_both_contexts_and_a_stall_that_grows_with_reuse():
    bench = Bench(replicas=1).set_speed()
    bench.ask(CHAT)
    bench.decode(CHAT)  # so reuse is a half
    stall_s, steps_s = 0.08 * 0.5**2 * 1.0, (0.04 * (1280 + 1000) + 16) / 1000
    assert term("decode", bench, NEW) == approx([stall_s + steps_s])


def test_decode_counts_other_senders_requests_too():
    bench = Bench(replicas=2, capacity=100_000).set_speed()
    bench.endpoints[0].take_gauges(Gauges(running=2, waiting=0, kv_share=0.1))
    assert term("decode", bench, NEW) == approx([(0.04 * (10_000 + 2 * 1000) + 2 * 16) / 1000, 0])


def test_overflow_is_what_would_not_fit_and_a_prefix_in_use_takes_no_more_room():
    bench = Bench(replicas=2, capacity=2000).set_speed()
    bench.decode(CHAT)
    over_tokens = (1280 + 16) + (1000 + 16) - 2000  # each has a partly filled block
    for ids in (NEW, CHAT[:640] + NEW):
        assert term("overflow", bench, ids) == approx([0.6 * over_tokens / 1000, 0])


def test_impatience_is_half_the_wait_for_room_and_only_beside_an_idle_replica():
    bench = Bench(replicas=2, capacity=2000).set_speed()
    bench.decode(CHAT)
    assert term("impatience", bench, NEW, waited_s=10) == approx([5, 0])
    bench.decode([5], pinned_to=bench.endpoints[1])
    assert term("impatience", bench, NEW, waited_s=10) == [0, 0]


def test_salt_pays_its_prefill_again_away_from_home_and_neither_fill_nor_eviction():
    bench = Bench(replicas=2, capacity=1280).set_speed()
    for seed, endpoint in enumerate(bench.endpoints):
        bench.ask(tokens(1280, seed), pinned_to=endpoint)
    assert sorted(term("affinity", bench, NEW, salt="s")) == approx([0, 1.016])
    assert term("affinity", bench, NEW) == [0, 0]
    for name in ("fill", "eviction"):
        assert term(name, bench, NEW) == approx([0.3, 0.3])
        assert term(name, bench, NEW, salt="s") == [0, 0]


@pytest.mark.parametrize(("idle_s", "worth"), [(0, 1), (3, 1 / 4), (27, 1 / 100)])
def test_eviction_grows_with_reuse_and_fades_with_the_square_of_age(idle_s, worth):
    bench = Bench(replicas=1, capacity=1280 + 400).set_speed()
    bench.ask(CHAT)
    bench.now_s += 10
    bench.ask(CHAT)  # so reuse is a half, and blocks come back after 10 s
    bench.now_s += idle_s
    assert term("eviction", bench, NEW) == approx([70 * 0.5**2 * 0.6 * worth], rel=1e-3)


def test_history_costs_nothing_to_evict_while_its_chat_is_elsewhere():
    bench = Bench(replicas=2, capacity=1280).set_speed()
    first, second = bench.endpoints
    for here in (first, second, first):
        bench.ask(CHAT, pinned_to=here)
        is_free = [seconds == 0 for seconds in term("eviction", bench, NEW)]
        assert is_free == [here is second, here is first]


def test_chat_that_was_crowded_out_pays_twelve_more_to_crowd_out_another():
    bench = Bench(replicas=2, capacity=1280).set_speed()
    first, second = bench.endpoints
    bench.ask(CHAT, pinned_to=first)
    bench.ask(tokens(1280, "rival"), pinned_to=first)
    assert term("eviction", bench, CHAT) == approx([(0.3 + 12) * 1.28, 0])
    bench.ask(tokens(1280, "another"), pinned_to=second)  # now no cache has room
    assert term("eviction", bench, CHAT) == approx([0.3 * 1.28] * 2)


def has_home(bench, ids=NEW):
    return any(term("affinity", bench, ids, salt="s"))


def test_salt_that_outgrew_its_home_is_back_after_a_hundred_requests_and_previews_do_not_count():
    bench = Bench(replicas=2, capacity=1280)
    for ids in (CHAT, tokens(1280, "rival"), CHAT):
        assert has_home(bench)
        bench.ask(ids, salt="s")
    for _ in range(100):
        bench.now_s += 1
        assert not has_home(bench)
        bench.ask([5], salt="s")
    assert has_home(bench)


def test_salt_keeps_a_home_that_lost_its_prompt_but_has_room_for_it():
    bench = Bench(replicas=2, capacity=1280)
    bench.ask(CHAT, salt="s").endpoint.index.clear()
    assert has_home(bench, CHAT)


@pytest.mark.parametrize(("has_events", "away_s"), [(False, 1.016), (True, 0)])
def test_session_is_hashed_to_a_replica_only_if_no_events_tell_of_other_senders(has_events, away_s):
    bench = Bench(replicas=2).set_speed()
    for endpoint in bench.endpoints:
        endpoint.index.is_subscribed = has_events
        endpoint.take_gauges(Gauges(running=1, waiting=0, kv_share=0))
    assert sorted(term("affinity", bench, NEW, session="x")) == approx([0, away_s])

import functools

import pytest

from warmroute_loadtest.benchmarks import floods, stalls


@pytest.mark.slow
async def test_flood_is_sent_beside_a_bystander_and_its_outcomes_are_counted(llama, monkeypatch):
    monkeypatch.setattr(stalls, "_ALONE_S", 1.0)
    monkeypatch.setitem(floods.FLOODS, "small", functools.partial(floods.images, count=2))
    figures = await stalls.beside_one_flood(str(llama), "small")
    assert (figures["outcomes"], figures["ejected"]) == ({"200": 2}, 0)
    assert min(figures["longest_gap_s"], figures["longest_prompt_s"]) > 0

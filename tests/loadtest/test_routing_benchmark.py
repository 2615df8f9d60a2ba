"""The benchmarks that compare routers, and the trace and the fleet that they use."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.support.servers import cached, eventually
from tests.support.traces import found_by, hashed, write
from warmroute_loadtest.benchmarks import agent_trace, gateway_cpu
from warmroute_loadtest.benchmarks.processes import running_module
from warmroute_loadtest.benchmarks.routing import __main__ as routing
from warmroute_loadtest.words import text_of
from warmroute_replica.config import DEMO_MODEL


def table_of(command, *arguments):
    result = CliRunner().invoke(
        command, [*map(str, arguments), "--rounds=1"], catch_exceptions=False
    )
    rows = result.stdout.partition("--\n")[2].splitlines()
    return {name: float(value) for name, value in (row.rsplit(None, 1) for row in rows)}


def recording(folder, name, tool_tokens, turns):
    requests = [
        {"t": t, "in": tokens, "out": 5000, "hash_ids": [*range(tokens // 64)]}
        for t, tokens in turns
    ]
    fields = {"id": name, "block_size": 64, "tool_tokens": tool_tokens}
    subagent = {"t": 1, "type": "subagent", "requests": requests}
    (folder / f"{name}.json").write_text(json.dumps(fields | {"requests": [*requests, subagent]}))


def test_agent_trace_shares_tools_caps_pauses_and_ends_before_the_context_does(tmp_path):
    recording(tmp_path, "a", 1100, [(0, 2048), (9000, 4100), (9001, 127_000), (9002, 100)])
    recording(tmp_path, "b", 1100, [(0, 2048)])
    recording(tmp_path, "c", 1200, [(0, 2048)])
    trace = CliRunner().invoke(agent_trace.main, [str(tmp_path), "--minutes=9999"]).stdout
    lines = sorted(map(json.loads, trace.splitlines()), key=lambda line: line["session"])
    first, second, alike, other = (each["hash_ids"] for each in lines)
    assert (second[:4], len(second)) == (first, 9)
    assert (set(alike) & set(first), set(other) & set(first)) == (set(first[:2]), set())
    assert (lines[1]["timestamp"] - lines[0]["timestamp"], lines[0]["output_length"]) == (
        300_000,
        2000,
    )
    (path := tmp_path / "trace.jsonl").write_text(trace)
    assert found_by("analyze", path)["max_hit_rate"] == (2048 + 1024) / (3 * 2048 + 4100)

    (tmp_path / "d.json").write_text("{}")
    assert (
        "d.json is not one of WEKA's"
        in CliRunner().invoke(agent_trace.main, [str(tmp_path)]).stderr
    )


@pytest.mark.real_model
@pytest.mark.usefixtures("hurried")
async def test_modelled_fleets_events_tell_the_gateway_what_each_tier_holds(servers):
    options = DEMO_MODEL, "--replicas=1", "--warp=500", "--host-pools=2"
    async with running_module(f"{routing.__package__}.fleet", *options) as fleet:
        gateway = await servers.gateway([SimpleNamespace(url=each) for each in await fleet.urls()])
        [endpoint], rng = gateway.endpoints, random.Random(0)

        async def send(prompt):
            body = {"prompt": prompt, "stream_options": {"include_usage": True}}
            return cached((await gateway.stream("/v1/completions", body))[-1])

        async def is_followed():  # ZMQ drops what is published before a subscriber has joined
            await send(f" {text_of(17, rng)}")
            return endpoint.index.is_subscribed

        await eventually(is_followed)
        prompts = [f" {text_of(4001, rng)}" for _ in range(8)]
        assert [await send(each) for each in prompts] == [0] * 8
        await asyncio.sleep(0.2)
        explained = [
            await gateway.admin.ask("/explain", {"prompt": e, "model": "mock"}) for e in prompts
        ]
        predicted = [each["replicas"][0]["cached_tokens"] for each in explained]
        assert (predicted[0], predicted[2:]) == (0, [4000] * 6)  # the tier holds 26,880
        assert await send(prompts[2]) == 4000
        async with fleet.http.get(f"{(await fleet.urls())[0]}/metrics") as page:
            assert re.search(r"external_prefix_cache_hits_total\S+ 4000", await page.text())
        await gateway.stop()


@pytest.mark.real_model
def test_routing_benchmark_gives_the_hit_rate_that_the_trace_allows(tmp_path):
    rows = [hashed(n, [*range(100 * (n % 2), 100 * (n % 2) + 8)], session=n % 2) for n in range(8)]
    figures = table_of(routing.main, write(tmp_path / "trace", rows), "warmroute", "--replicas=2")
    hit_rate = 6 * 112 / (8 * 128 + 2)  # the fleet also counts two trial prompts of one token
    assert (figures["hit rate"], figures["failed"]) == (pytest.approx(hit_rate, abs=0.0001), 0)
    assert 0 < figures["p50 TTFT, s"] <= figures["p99 TTFT, s"]


@pytest.mark.lengthy
def test_gateway_cpu_benchmark_gives_every_figure():
    figures = table_of(gateway_cpu.main, "warmroute", "--share=0.1")
    assert (len(figures), min(figures.values()) > 0) == (4, True)

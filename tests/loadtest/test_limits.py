import asyncio
import contextlib
import itertools
import json
from collections import Counter, defaultdict
from statistics import median
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from click.testing import CliRunner

from warmroute_loadtest.benchmarks import fairness, limits
from warmroute_loadtest.benchmarks.client import ChatResult
from warmroute_loadtest.benchmarks.processes import ServerProcess


@pytest.mark.slow
async def test_input_past_each_limit_is_refused_with_its_cause_under_a_memory_cap(llama):
    refusals = await limits.refusals(llama)
    too_large = 413, "The request body is over 64 MiB."
    assert [(each["status"], each["message"]) for each in refusals.values()] == [
        *[too_large] * 3,
        (400, "The request body is nested more than 128 levels deep."),
        (413, "The request body has over 4,000,000 commas and opening brackets."),
        (400, "The prompt must have from 1 to 65,536 tokens."),
        (431, "A header or the URL is over 32,768 bytes."),
        (431, "The request has over 128 headers."),
    ]


async def test_memory_is_read_after_each_share_of_unique_prompts(servers, monkeypatch):
    """The gateway here gains a MiB with each prompt."""
    prompts = []

    async def answer(request):
        prompts.append((await request.json())["prompt"])
        return web.Response(text='data: {"token_ids": [1]}\n\n')

    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=(50 + len(prompts)) * 2**20))
    server = await servers.stand_in(answer)
    async with aiohttp.ClientSession(server.url) as http:
        gateway = contextlib.nullcontext(ServerProcess(server.port, process, http))
        monkeypatch.setattr(limits, "capped_gateway", lambda _: gateway)
        figures = await limits.memory_over_time("unused", 160, readings=2)
    assert figures == {"0": 50, "80": 130, "160": 210}
    assert (len(set(prompts)), {len(each.split()) for each in prompts}) == (160, {128})


async def test_fairness_compares_the_quiet_tenants_median_alone_and_in_a_flood(monkeypatch):
    """The first tokens come when the script says, and the flood is what is open meanwhile."""
    script = {
        ("flooder", 30): itertools.chain([0.002, 0.009, 0.001], itertools.repeat(0.7)),
        ("quiet", 10): iter([0.3, 0.1, 0.09, 0.5, 9, 0.4]),
    }
    open_requests, floods = Counter(), []

    async def chat(_, messages, key, **fields):
        if key == "quiet":
            floods.append(open_requests["flooder"])
        open_requests[key] += 1
        await asyncio.sleep(0)
        open_requests[key] -= 1
        return ChatResult(next(script[key, len(messages[0]["content"].split())]), 0, 0, "")

    monkeypatch.setattr(fairness, "chat", chat)
    assert await fairness.measure(None, tokens=10, flood_tokens=30, flood=4, samples=3) == {
        "alone_s": 0.1,
        "flooded_s": 0.5,
        "flooders_prefill_s": 0.002,
        "flooders_own_s": 0.7,
        "share_of_twice_alone_plus_a_prefill": pytest.approx(0.5 / 0.202),
        "share_of_one_and_a_half_alone_plus_a_prefill": pytest.approx(0.5 / 0.152),
    }
    assert floods == [0, 0, 0, 4, 4, 4]


@pytest.mark.slow
@pytest.mark.lengthy
def test_fairness_benchmark_runs_two_tenants_on_real_replicas(llama, monkeypatch):
    results, chat = defaultdict(list), fairness.chat

    async def noted_chat(http, messages, key, **fields):
        results[key].append(result := await chat(http, messages, key, **fields))
        return result

    monkeypatch.setattr(fairness, "chat", noted_chat)
    arguments = [llama, "--tokens=20", "--flood-tokens=100", "--flood=4", "--samples=3"]
    report = json.loads(CliRunner().invoke(fairness.main, arguments, catch_exceptions=False).stdout)
    quiet_s = [each.ttft_s for each in results["quiet"]]
    assert (report["alone_s"], report["flooded_s"]) == (median(quiet_s[:3]), median(quiet_s[3:]))
    assert report["flooders_prefill_s"] == median(each.ttft_s for each in results["flooder"][:3])
    quiet, flooder = ([each.prompt_tokens for each in results[k]] for k in ("quiet", "flooder"))
    assert len(quiet) == 6 and max(quiet) < min(flooder)

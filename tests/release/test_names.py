"""No name that a release had has gone. Everything here is seen from outside the servers."""

import asyncio
import contextlib
import gzip
import json
import logging
import re
import runpy
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.release.tour import (
    CHAT,
    COMPLETION,
    STREAMED,
    Tour,
    chat_that_changes_early,
    fill_every_tier,
    generate_in_every_form,
)
from tests.support import tiny
from tests.support.commands import operate
from tests.support.config_file import tenants
from tests.support.servers import eventually
from tests.support.tools import template
from tests.support.traces import found_by, invoke, write
from warmroute_cli.logs import FORMATS
from warmroute_cli.main import main
from warmroute_core.errors import StartupError

ROOT = Path(__file__).parents[2]
FOR_OTHER_ENGINES = "/v1/responses", "/detokenize", "/v1/embeddings", "/v1/rerank", "/v1/score"


def test_commands_flags_and_variables(assert_kept):
    flags, variables = [], []
    for name, command in {"warmroute": main, **main.commands}.items():
        flags.append(name)
        flags += [f"{name} {each}" for each in main.context_settings["help_option_names"]]
        for param in command.params:
            if getattr(param, "hidden", False):
                continue
            flags += [f"{name} {each}" for each in param.opts + param.secondary_opts]
            flags += [f"{name} {param.opts[0]}={c}" for c in getattr(param.type, "choices", ())]
            variables += [f"{name} {param.envvar}"] if param.envvar else []
    workloads = invoke("analyze", "no-such-workload").stderr.partition("workloads: ")[2]
    flags += [f"analyze trace={each}" for each in re.findall(r"[\w-]+", workloads)]
    assert_kept(commands=flags, variables=variables)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_documented_benchmarks_and_their_flags(assert_kept, monkeypatch, capsys):
    pages = (ROOT / "docs/benchmarks.md").read_text() + (ROOT / "scripts/gpu-check").read_text()
    monkeypatch.setattr(sys, "argv", ["benchmark", "--help"])
    names = []
    for module in set(re.findall(r"warmroute_\w+\.benchmarks\.\w+", pages)):
        with contextlib.suppress(SystemExit, ImportError):
            runpy.run_module(module, run_name="__main__")
        flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
        names += [f"python -m {module} {flag}" for flag in flags]
    assert_kept(benchmarks=names)


async def test_config_keys(assert_kept, servers, config):
    """The error for an unknown key lists the known ones."""
    keys, unknown = [], {"zzz": 1}
    for where, content in {
        "": unknown,
        "limits.": {"limits": unknown},
        "adapters.*.": {"adapters": {"a": unknown}},
        "tenants.*.": {"tenants": {"a": unknown}},
    }.items():
        with pytest.raises(StartupError) as refusal:
            await servers.gateway([], **config.write(**content))
        keys += [where + key for key in re.findall(r"\w+", str(refusal.value).split("Use: ")[1])]
    assert_kept(config_keys=keys)


@pytest.mark.usefixtures("hurried", "compute_speed")
async def test_routes_headers_json_keys_and_metrics(
    assert_kept, servers, llama, adapters, config, tmp_path, caplog, monkeypatch
):
    tour, recording = Tour(), tmp_path / "recording.jsonl.gz"
    shared = {"chat_template": "{{ documents or '' }}" + template("hermes"), "secret": "the-secret"}
    tiers = {"kv_blocks": 40, "host_cache_gib": 0.0005, "disk_cache": str(tmp_path / "disk")}
    replica = await servers.replica(llama, **shared, **tiers)
    file = config.write(
        tenants=tenants(a={}, poor={"tokens_per_minute": 1}), adapters=dict(adapters[:1])
    )
    options = {"admin_token": "the-token", "record": str(recording), "enable_log_requests": True}
    gateway = await servers.gateway([replica], **file | shared | options)
    engine, admin = tour.at("replica", replica), tour.at("admin", gateway.admin)
    front = tour.at("gateway", gateway.with_key("a-key"))
    caplog.set_level(logging.INFO, "warmroute_gateway")
    monkeypatch.setattr(caplog.handler, "formatter", FORMATS["json"]("gateway"))
    caplog.clear()

    events = asyncio.create_task(engine.follow_events("/v1/kv_events"))
    await fill_every_tier(front, "red")
    for port in (engine, front):
        await generate_in_every_form(port)
        await port.get("/v1/models")
        await port.get("/health")
    await front.get("/v1/models/red", "/v1/models/{name}")
    await front.get("/ready")
    resume = {"warmroute_resume": {"id": "a", "created": 1, "token_ids": [5]}}
    await engine.post("/v1/completions", COMPLETION | STREAMED | resume)
    await engine.post("/v1/chat/completions", CHAT | STREAMED | resume)
    await engine.provoke(404, "/v1/responses", {"input": "a"})
    poor = tour.at("gateway", gateway.with_key("poor-key"))
    for _ in range(2):
        await poor.provoke(429, "/v1/completions", COMPLETION)
    await tour.at("gateway", gateway).provoke(401, "/v1/completions", COMPLETION)
    await front.try_credentials("/v1/models", "a-key")
    await admin.try_credentials("/stats", "the-token")
    await engine.try_credentials("/v1/kv_events", "the-secret")

    await explain_both_ways(tour, gateway)
    await read_reports(tour, gateway)
    await engine.read_metrics()
    await plan(tour, replica, tmp_path)
    await operate_fleet(tour, gateway, replica, adapters[1][1])
    await engine.post("/reset_prefix_cache")
    await asyncio.wait([events], timeout=10)
    events.cancel()
    await gateway.stop()
    await use_another_engine(tour, servers, llama)

    for line in gzip.decompress(recording.read_bytes()).splitlines():
        tour.note_json("recording", json.loads(line))
    assert "Ignoring the unknown field" not in caplog.text
    for line in caplog.text.splitlines():
        tour.note_json("--log-format=json", json.loads(line))
    assert_kept(**tour.names)


async def explain_both_ways(tour, gateway):
    admin, headers = tour.at("admin", gateway.admin), {"x-api-key": "a-key", "x-request-id": "mine"}
    for number in range(3):
        await gateway.post("/v1/chat/completions", chat_that_changes_early(number), headers=headers)
    await admin.get("/explain/mine", "/explain/{id}")
    evicted = COMPLETION | {"model": "red", "prompt": tiny.tokens(290, seed=9)}
    await admin.post("/explain?tenant=a", evicted, "/explain")
    await admin.post("/explain?tenant=a&path=/v1/messages", CHAT, "/explain")


async def read_reports(tour, gateway):
    admin = tour.at("admin", gateway.admin)

    async def has_history():
        """Of every prompt so far. If a key has gone, the comparison is left to name it."""
        try:
            [model] = (await admin.get("/stats"))["models"]
            tokens = sum(sum(period["outcomes"].values()) for period in model["history"])
            return tokens == model["recent"]["prompt_tokens"] and model["cumulative_hit_rate"]
        except (KeyError, TypeError):
            return True

    await eventually(has_history)
    await admin.get("/")
    await admin.read_metrics()
    for command in ("status", "why"):
        await note_output(tour, gateway, command)


async def note_output(tour, gateway, command, *arguments):
    result = await operate(gateway, command, *arguments, "--json")
    tour.note_json(f"{command} --json", json.loads(result.stdout or "{}"))


async def operate_fleet(tour, gateway, replica, adapter):
    admin, engine = tour.at("admin", gateway.admin), tour.at("replica", replica)
    load = {"lora_name": "new", "lora_path": adapter, "load_inplace": True}
    for port, more in ((engine, {}), (admin, {"model": "tiny", "copies": 1, "revision": "1"})):
        await port.post("/v1/load_lora_adapter", load | more)
        await port.post("/v1/unload_lora_adapter", {"lora_name": "new"})
    await admin.post("/doctor")
    await note_output(tour, gateway, "doctor")
    await admin.post("/drain", {"replica": "r0"})
    await admin.get("/drain?replica=r0", "/drain")
    await note_output(tour, gateway, "drain", "r0")
    await tour.at("gateway", gateway.with_key("a-key")).provoke(503, "/v1/completions", COMPLETION)
    await admin.post("/undrain", {"replica": "r0"})
    await admin.post("/reset_prefix_cache")
    await admin.post("/reset_prefix_cache?reset_external=true")
    await engine.post("/reset_prefix_cache?reset_external=true")


async def plan(tour, replica, folder):
    """The last request is too long for anything, so that the reports have an error."""
    rows = [*map(chat_that_changes_early, range(3)), COMPLETION | {"prompt": [5] * 5000}]
    trace = write(folder / "requests.jsonl", rows)
    for command, *options in (
        ["analyze"],
        ["simulate", "--pool-tokens=2000", "--ttft-target=1", "--percentile=50"],
        ["replay", f"--url={replica.url}", "--concurrency=1"],
    ):
        found = await asyncio.to_thread(found_by, command, trace, *options)
        tour.note_json(f"{command} --json", found)


async def use_another_engine(tour, servers, llama):
    """For the routes that our replica lacks, and for the headers that an engine is sent."""

    @web.middleware
    async def note_headers(request, handler):
        ours = [name for name in request.headers if re.match("x-|auth", name.lower())]
        tour.note_headers(f"{sender} sends", ours)
        return await handler(request)

    async def answer(_):
        return web.Response(text="data: {}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    sender, engine = "gateway", await servers.stand_in(answer, llama, middlewares=[note_headers])
    gateway = await servers.gateway([engine], secret="the-secret", upstream_key="the-key")
    for path in FOR_OTHER_ENGINES:
        await tour.at("gateway", gateway).post(path, {"model": "tiny", "input": "a"})
    await gateway.stop()
    sender = "replay"
    options = "--requests=1", "--api-key=the-key", f"--url={engine.url}"
    await asyncio.to_thread(invoke, "replay", "multi-turn", *options)

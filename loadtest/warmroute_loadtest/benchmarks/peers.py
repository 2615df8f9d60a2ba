"""The routers that a benchmark can name. A peer is installed from PyPI when first named."""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import venv
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click

from warmroute_core.bodies import Json
from warmroute_loadtest.benchmarks import scale
from warmroute_loadtest.benchmarks.processes import OWN_COMMAND, ServerProcess, running_command
from warmroute_loadtest.benchmarks.stand_in import MODEL

_FIRST_ANSWER_TRIES, _SETTLE_S = 200, 3.0
_PORTS = "--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {port2}"
_PROGRAMS = {
    "program_scheduling_enable_key": "auto",
    "global_queue": True,
    "binding_strategy": "least_program_count",
    "token_capacity_per_dp_rank": 19_900,
    "decode_buffer_tokens": 4,
    "metrics_interval_seconds": 0.1,
    "max_acting_ttl_seconds": 1.0,
    "force_resume_timeout_seconds": 30.0,
    "shared_prefix_freshness_warmup_seconds": 10.0,
    "prefill_cost_model": {
        "intercept_seconds": 0.0006,
        "linear_seconds_per_1k_tokens": 0.1024,
        "quadratic_seconds_per_1k_tokens_squared": 0.0666,
        "decode_throughput_alpha": 0.15,
    },
    "decode_throughput_model": {
        "fixed_step_seconds": 0.0192,
        "batch_step_seconds_per_request": 1e-5,
        "context_step_seconds_per_token": 4.8e-6,
    },
}
"""The modelled fleet's speeds. The rest, and Dynamo's, is tuned for agent traffic.

It counts a token for each 4 bytes of a prompt, and our words take 5.6. So its capacity stands for
1.05 pools, and must be tuned again if the words change: a few per cent either way slows it.
"""
_DYNAMO = (
    "DYN_LOG=error DYN_ROUTER_QUEUE_THRESHOLD=0 DYN_ROUTER_QUEUE_POLICY=wspt "
    "DYN_ROUTER_PREFILL_LOAD_SCALE=16 DYN_ROUTER_KV_OVERLAP_SCORE_CREDIT=3"
)
_DYNAMO_RELAY = shlex.quote(str(Path(__file__).with_name("routing") / "dynamo_relay.py"))
_DYNAMO_WORKER = {
    "model_name": MODEL,
    "block_size": scale.BLOCK_SIZE,
    "max_num_batched_tokens": scale.STOCK_VLLM.step_tokens // scale.SHRINK,
    "total_kv_blocks": scale.POOL_BLOCKS,
}


class _PeerRouter(NamedTuple):
    installs: list[str]
    """The arguments of each `pip install`."""
    command: str


_PEERS = {
    "vllm-router": _PeerRouter(
        ["vllm-router==0.1.17"],
        f"{{bin}}/vllm-router {_PORTS} --worker-urls {{urls}} --log-level error "
        "--policy cache_aware --enable-program-scheduling "
        f"--program-scheduling-config-json '{json.dumps(_PROGRAMS)}'",
    ),
    "dynamo": _PeerRouter(
        ["pydantic<=2.13.5 uvloop aiohttp", "--no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1"],
        f"env {_DYNAMO} {{bin}}/python -I {_DYNAMO_RELAY} {{port}} "
        f"'{json.dumps(_DYNAMO_WORKER)}' {{urls}}",
    ),
    "sglang-router": _PeerRouter(
        ["sglang-router==0.3.2"],
        f"{{bin}}/python -m sglang_router.launch_router {_PORTS} --worker-urls {{urls}} "
        "--log-level warn --policy cache_aware",
    ),
}
_OWN = f"{OWN_COMMAND} gateway {{urls}} --port {{port}} --admin-port {{port2}} --shutdown-delay 0"
HELP = (
    f"A ROUTER is warmroute, {', '.join(_PEERS)}, or a command line with {{port}} and {{urls}}, "
    "and {port2} if it needs another. It must serve /health. Ratios are to the first."
)


def commands_of(routers: Iterable[str]) -> dict[str, str]:
    return {each: _command_of(each) for each in routers}


def _command_of(router: str) -> str:
    if router in _PEERS:
        return _installed(router)
    if router != "warmroute" and "{port}" not in router:
        raise click.UsageError(f"`{router}` is not a router. {HELP}")
    return _OWN if router == "warmroute" else router


def _installed(name: str) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    peer, folder = _PEERS[name], cache / "warmroute-benchmarks" / name
    if not (folder / "installed").exists():
        click.echo(f"Installing {name} in {folder}", err=True)
        venv.create(folder, with_pip=True)
        for arguments in peer.installs:
            if subprocess.call([folder / "bin/pip", "install", "--quiet", *arguments.split()]):
                raise click.ClickException(f"pip could not install {name}.")
        (folder / "installed").touch()
    return peer.command.replace("{bin}", shlex.quote(str(folder / "bin")))


@contextlib.asynccontextmanager
async def running_router(
    command: str, fleet: ServerProcess, first_request: Json
) -> AsyncIterator[ServerProcess]:
    """Opens once it has answered that, and has had time to meet every replica."""
    path = "/v1/chat/completions" if "messages" in first_request else "/v1/completions"
    async with running_command(command.replace("{urls}", " ".join(await fleet.urls()))) as router:
        for _ in range(_FIRST_ANSWER_TRIES):
            with contextlib.suppress(aiohttp.ClientError):
                async with router.http.post(path, json={"model": MODEL} | first_request) as answer:
                    await answer.read()
                break
            await asyncio.sleep(0.3)
        else:
            raise click.ClickException(f"`{command}` started, and answers no request.")
        await asyncio.sleep(_SETTLE_S)
        yield router

"""Many stand-ins for vLLM in one process, each on a port of its own. `--port` lists their URLs.

They keep no cache and answer a chat at once. What they share with vLLM is what a probe meets: a
metrics page of its size and shape, a listing that is never the same twice, and its keep-alive.
"""

import asyncio
import functools
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

import click
import uvloop
from aiohttp import web

from warmroute_core.web import json_response
from warmroute_loadtest.benchmarks.mock import BLOCK_SIZE, MODEL

_KEEP_ALIVE_S = 5.0
_POOL_BLOCKS = 30_000
_MESSAGE_TOKENS, _REPLY_TOKENS = 5, 4
"""What ChatML adds. A gateway sets its tokenizer aside if the engine's counts differ from it."""
_LABELS = f'engine="0",model_name="{MODEL}"'
_HISTOGRAMS, _BUCKETS, _OTHER_COUNTERS, _OTHER_SETTINGS = 20, 18, 23, 36
"""So many that the page has about the 57 kB and 660 lines of vLLM 0.35's."""


@dataclass(slots=True)
class _Tally:
    requests: int = 0
    prompt_tokens: int = 0


def _family(name: str, kind: str, samples: list[str]) -> Iterator[str]:
    yield f"# HELP vllm:{name} What this one of the engine's many metrics stands for."
    yield f"# TYPE vllm:{name} {kind}"
    yield from (f"vllm:{name}{sample}" for sample in samples)


def _counter(name: str, value: str, label: str = "", kinds: str = "") -> Iterator[str]:
    """With a label, its first kind has the value, and the others stay at zero."""
    series = [f'{{{_LABELS},{label}="{kind}"}}' for kind in kinds.split()] or [f"{{{_LABELS}}}"]
    samples = [f"{each} {'0.0' if place else value}" for place, each in enumerate(series)]
    yield from _family(f"{name}_total", "counter", samples)
    yield from _family(f"{name}_created", "gauge", [f"{each} 1.7e+09" for each in series])


@functools.cache
def _page_template() -> str:
    lines = ["process_start_time_seconds 1.7e+09", "process_cpu_seconds_total %(cpu_s)f"]
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        lines += _family(name, "gauge", [f"{{{_LABELS}}} 0.0"])
    for name in ("prefix_cache_queries", "prompt_tokens"):
        lines += _counter(name, "%(prompt_tokens)d.0")
    for name in ("prefix_cache_hits", "prompt_tokens_cached"):
        lines += _counter(name, "0.0")
    lines += _counter("prompt_tokens_cached_by_source", "0.0", "source", "device host p2p disk any")
    reasons = "length stop abort error repetition"
    lines += _counter("request_success", "%(requests)d.0", "finished_reason", reasons)
    for number in range(_OTHER_COUNTERS):
        lines += _counter(f"other_things_{number}", "0.0")
    for number in range(_HISTOGRAMS):
        buckets = [f'_bucket{{{_LABELS},le="{2.0**power}"}} 1.0' for power in range(_BUCKETS)]
        totals = [f"_{each}{{{_LABELS}}} 1.0" for each in ("count", "sum", "created")]
        lines += _family(
            f"request_time_in_phase_{number}_in_seconds", "histogram", buckets + totals
        )
    settings = "".join(f'another_cache_setting_{n}="None",' for n in range(_OTHER_SETTINGS))
    sizes = f'block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="{_POOL_BLOCKS}"'
    lines += _family("cache_config_info", "gauge", [f"{{{settings}{sizes}}} 1.0"])
    return "\n".join(lines) + "\n"


class MockFleet:
    def __init__(self, tokenizer: str, replicas: int) -> None:
        self._root = tokenizer
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(replicas)]
        self._served = {each.getsockname()[1]: _Tally() for each in self.sockets}

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/urls", self._urls)
        return app

    def _served_at(self, request: web.Request) -> _Tally:
        return self._served[request.get_extra_info("sockname")[1]]

    async def _chat(self, request: web.Request) -> web.Response:
        served, messages = self._served_at(request), (await request.json())["messages"]
        words = sum(each["content"].count(" ") + 1 for each in messages)
        tokens = words + _MESSAGE_TOKENS * len(messages) + _REPLY_TOKENS
        served.requests += 1
        served.prompt_tokens += tokens
        choice = {"message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 2}
        return json_response({"choices": [choice], "usage": usage})

    async def _models(self, _: web.Request) -> web.Response:
        stamps = {"created": int(time.time()), "permission": [{"id": os.urandom(8).hex()}]}
        card = {"id": MODEL, "root": self._root, "owned_by": "vllm", "max_model_len": 32768}
        return json_response({"data": [card | stamps]})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        served = self._served_at(request)
        values = {"requests": served.requests, "prompt_tokens": served.prompt_tokens}
        return web.Response(text=_page_template() % (values | {"cpu_s": time.process_time()}))

    async def _urls(self, _: web.Request) -> web.Response:
        return json_response([f"http://127.0.0.1:{port}" for port in self._served])


async def _serve(fleet: MockFleet, port: int) -> None:
    runner = web.AppRunner(fleet.application(), keepalive_timeout=_KEEP_ALIVE_S, access_log=None)
    await runner.setup()
    for each in (*fleet.sockets, socket.create_server(("127.0.0.1", port))):
        await web.SockSite(runner, each).start()
    await asyncio.Event().wait()


@click.command(help=__doc__)
@click.argument("tokenizer")
@click.option("--replicas", type=click.IntRange(min=1), required=True)
@click.option("--port", type=int, required=True)
def main(tokenizer: str, replicas: int, port: int) -> None:
    uvloop.run(_serve(MockFleet(tokenizer, replicas), port))


if __name__ == "__main__":
    main()

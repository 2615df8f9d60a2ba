"""How much sooner follow-up turns start under `auto` than under round robin, on real replicas.

Run `python -m warmroute_loadtest.follow_ups` with nothing else running.
"""

import asyncio
import contextlib
import json
import random
import socket
import statistics
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import click

_WORDS = (  # noqa: SIM905
    "the of and to in time year people way day man thing woman life child world school state "
    "family group country problem hand part place case week company system program question work"
).split()
"""Each is one token in common vocabularies."""
_QUESTION_TOKENS = 20
_ANSWER_TOKENS = 8
_BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class Turn:
    ttft_s: float
    prompt_tokens: int
    cached_tokens: int
    answer: str


@contextlib.asynccontextmanager
async def running_fleet(arguments: list[str]) -> AsyncIterator[aiohttp.ClientSession]:
    """Start `warmroute up`, and give a session that is aimed at it."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, admin_port = a.getsockname()[1], b.getsockname()[1]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "warmroute_cli", "up", *arguments),
        *(f"--port={port}", f"--admin-port={admin_port}", "--host=127.0.0.1"),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout is not None
        async for line in process.stdout:
            if b"is ready" in line:
                break
        else:
            raise click.ClickException("`warmroute up` did not start.")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
            yield http
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def ask(http: aiohttp.ClientSession, messages: list[dict[str, str]]) -> Turn:
    body = {
        "messages": messages,
        "max_tokens": _ANSWER_TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start_s, times_s, events = time.perf_counter(), [], []
    async with http.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                times_s.append(time.perf_counter() - start_s)
                events.append(json.loads(line.removeprefix(b"data: ")))
    *pieces, last = events
    choices = [piece["choices"][0] for piece in pieces]
    return Turn(
        ttft_s=next(at for at, each in zip(times_s, choices, strict=False) if each["token_ids"]),
        prompt_tokens=last["usage"]["prompt_tokens"],
        cached_tokens=last["usage"]["prompt_tokens_details"]["cached_tokens"],
        answer="".join(choice["delta"]["content"] for choice in choices),
    )


async def measure(arguments: list[str], chats: int, turns: int, tokens: int) -> dict[str, float]:
    """One request at a time. Each round visits every chat, in a new order."""
    rng = random.Random(0)
    histories: list[list[dict[str, str]]] = [[] for _ in range(chats)]
    follow_ups: list[Turn] = []
    async with running_fleet(arguments) as http:
        for turn in range(turns):
            for history in rng.sample(histories, chats):
                words = rng.choices(_WORDS, k=_QUESTION_TOKENS if turn else tokens)
                history.append({"role": "user", "content": " ".join(words)})
                result = await ask(http, history)
                history.append({"role": "assistant", "content": result.answer})
                if turn:
                    follow_ups.append(result)
    prompt_tokens = sum(each.prompt_tokens for each in follow_ups)
    return {
        "mean_ttft_s": statistics.mean(each.ttft_s for each in follow_ups),
        "median_ttft_s": statistics.median(each.ttft_s for each in follow_ups),
        "hit_rate": sum(each.cached_tokens for each in follow_ups) / prompt_tokens,
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--chats", type=click.IntRange(min=3), default=9)
@click.option("--turns", type=click.IntRange(min=2), default=5)
@click.option("--tokens", type=click.IntRange(min=1), default=1500, help="In each first message.")
def main(model: str | None, chats: int, turns: int, tokens: int) -> None:
    chat_tokens = tokens + turns * 2 * (_QUESTION_TOKENS + _ANSWER_TOKENS)
    kv_blocks = chats * chat_tokens // 2 // _BLOCK_SIZE  # one pool holds half of the chats
    arguments = ["--replicas=3", f"--kv-blocks={kv_blocks}", f"--block-size={_BLOCK_SIZE}"]
    arguments += [model] if model else []
    report: dict[str, Any] = {"kv_blocks": kv_blocks}
    for policy in ("auto", "round-robin"):
        run = measure([*arguments, f"--policy={policy}"], chats, turns, tokens)
        report[policy] = asyncio.run(run)
    for figure in ("mean", "median"):
        name = f"{figure}_ttft_s"
        report[f"{figure}_speed_up"] = report["round-robin"][name] / report["auto"][name]
    click.echo(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

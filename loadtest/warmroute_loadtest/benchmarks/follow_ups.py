"""How much sooner follow-up turns start under `auto` than under round robin, on real replicas.

Run `python -m warmroute_loadtest.benchmarks.follow_ups` with nothing else running.
"""

import asyncio
import json
import random
import statistics
from typing import Any

import click

from warmroute_core.tokenizer import Tokenizer
from warmroute_loadtest.benchmarks.client import ANSWER_TOKENS, ChatResult, chat
from warmroute_loadtest.benchmarks.processes import running_warmroute
from warmroute_loadtest.words import text_of
from warmroute_replica.config import DEMO_MODEL, LOAD_FORMATS, ReplicaConfig

_QUESTION_WORDS = 20
_BLOCK_SIZE = 16


async def measure(arguments: list[str], chats: int, turns: int, words: int) -> dict[str, float]:
    """One request at a time. Each round visits every chat, in a new order."""
    rng = random.Random(0)
    histories: list[list[dict[str, str]]] = [[] for _ in range(chats)]
    follow_ups: list[ChatResult] = []
    async with running_warmroute("up", *arguments) as fleet:
        for turn in range(turns):
            for history in rng.sample(histories, chats):
                question = text_of(_QUESTION_WORDS if turn else words, rng)
                history.append({"role": "user", "content": question})
                result = await chat(fleet.http, history)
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
@click.option("--load-format", type=click.Choice(LOAD_FORMATS), default="auto")
@click.option("--chats", type=click.IntRange(min=3), default=9)
@click.option("--turns", type=click.IntRange(min=2), default=5)
@click.option("--tokens", type=click.IntRange(min=1), default=1500, help="In each first message.")
def main(model: str | None, load_format: str, chats: int, turns: int, tokens: int) -> None:
    source = ReplicaConfig(model or DEMO_MODEL, load_format=load_format).source
    sample = Tokenizer.load(source, None).encode(
        text_of(1000, random.Random(0)), add_special_tokens=False
    )
    word_tokens = len(sample) / 1000
    chat_tokens = tokens + turns * 2 * (round(_QUESTION_WORDS * word_tokens) + ANSWER_TOKENS)
    kv_blocks = chats * chat_tokens // 2 // _BLOCK_SIZE  # one pool holds half of the chats
    arguments = ["--replicas=3", f"--kv-blocks={kv_blocks}", f"--block-size={_BLOCK_SIZE}"]
    arguments += [f"--load-format={load_format}", *([model] if model else [])]
    report: dict[str, Any] = {"kv_blocks": kv_blocks}
    for policy in ("auto", "round-robin"):
        run = measure([*arguments, f"--policy={policy}"], chats, turns, round(tokens / word_tokens))
        report[policy] = asyncio.run(run)
    for figure in ("mean", "median"):
        name = f"{figure}_ttft_s"
        report[f"{figure}_speed_up"] = report["round-robin"][name] / report["auto"][name]
    click.echo(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

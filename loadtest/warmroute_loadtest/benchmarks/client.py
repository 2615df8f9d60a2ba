"""The benchmarks' requests: greedy, streamed and timed."""

import json
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from warmroute_core.bodies import Json

ANSWER_TOKENS = 8
_Events = AsyncIterator[tuple[float, Json]]
"""Each with the time at which it came."""


@dataclass(frozen=True, slots=True)
class ChatResult:
    ttft_s: float
    prompt_tokens: int
    cached_tokens: int
    answer: str


def random_prompt(tokens: int, rng: random.Random) -> list[int]:
    return rng.choices(range(32, 256), k=tokens)


def complete(http: aiohttp.ClientSession, prompt: list[int], max_tokens: int) -> _Events:
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return _stream(http, "/v1/completions", body)


async def first_token(http: aiohttp.ClientSession, prompt: list[int]) -> tuple[float, int]:
    """The seconds that it took, and the cached tokens."""
    start_s = time.perf_counter()
    (first_s, _), (_, last) = [each async for each in complete(http, prompt, 1)]
    return first_s - start_s, last["usage"]["prompt_tokens_details"]["cached_tokens"]


async def chat(
    http: aiohttp.ClientSession, messages: list[Json], key: str = "", **fields: object
) -> ChatResult:
    body, start_s = (
        {"messages": messages, "max_tokens": ANSWER_TOKENS} | fields,
        time.perf_counter(),
    )
    *pieces, (_, last) = [each async for each in _stream(http, "/v1/chat/completions", body, key)]
    choices = [(at_s, piece["choices"][0]) for at_s, piece in pieces]
    return ChatResult(
        ttft_s=next(at_s for at_s, choice in choices if choice["token_ids"]) - start_s,
        prompt_tokens=last["usage"]["prompt_tokens"],
        cached_tokens=last["usage"]["prompt_tokens_details"]["cached_tokens"],
        answer="".join(choice["delta"]["content"] for _, choice in choices),
    )


async def _stream(http: aiohttp.ClientSession, path: str, body: Json, key: str = "") -> _Events:
    body = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with http.post(path, json=body, headers=headers) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))

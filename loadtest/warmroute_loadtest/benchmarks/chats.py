"""One timed chat request."""

import json
import time
from dataclasses import dataclass

import aiohttp

ANSWER_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Turn:
    ttft_s: float
    prompt_tokens: int
    cached_tokens: int
    answer: str


async def ask(
    http: aiohttp.ClientSession, messages: list[dict[str, str]], key: str | None = None
) -> Turn:
    body = {
        "messages": messages,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    start_s, times_s, events = time.perf_counter(), [], []
    async with http.post("/v1/chat/completions", json=body, headers=headers) as response:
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

"""Sends one request's answers to its client, whole or as a stream."""

import os
import time
from collections.abc import AsyncIterable

import msgspec
from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError
from warmroute_core.web import json_response, request_id
from warmroute_replica.api.fields import GenerationFields
from warmroute_replica.api.formats import Format
from warmroute_replica.engine.generation import Generation, TokenOutput


class Reply:
    def __init__(
        self, model: str, fields: GenerationFields, format: Format, generations: list[Generation]
    ) -> None:
        """`generations` are in the order of the choices: each prompt's `n` together."""
        self._fields = fields
        self._format = format
        self._generations = generations
        self._indices = {generation: index for index, generation in enumerate(generations)}
        self._completion_tokens = 0
        self._started: set[Generation] = set()
        self._head: Json = {
            "id": f"{format.id_prefix}-{os.urandom(16).hex()}",
            "object": format.piece_object if fields.stream else format.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if resume := fields.warmroute_resume:
            self._head |= {"id": resume.id, "created": resume.created}
            self._completion_tokens = len(resume.token_ids)
            self._started.update(generations)

    def catch_up(self, tokens: list[int]) -> None:
        """Go through what another replica has sent of a resumed answer."""
        for output in self._generations[0].replay(tokens):
            self._format.piece(output)

    async def send(
        self, request: web.Request, outputs: AsyncIterable[TokenOutput]
    ) -> web.StreamResponse:
        if self._fields.stream:
            return await self._stream(request, outputs)
        answers: dict[Generation, list[TokenOutput]] = {each: [] for each in self._generations}
        async for output in outputs:
            answers[output.generation].append(output)
            self._completion_tokens += 1
        body: Json = {**self._head, "choices": [], "usage": self._usage()}
        for generation, answer in answers.items():
            choice = self._choice(answer) | self._format.whole(answer)
            self._describe_prompt(generation, body, choice)
            body["choices"].append(choice)
        return whole_response(body)

    async def _stream(
        self, request: web.Request, outputs: AsyncIterable[TokenOutput]
    ) -> web.StreamResponse:
        response = await open_stream(request)
        options = self._fields.stream_options
        try:
            async for output in outputs:
                self._completion_tokens += 1
                await response.write(self._events(output))
        except ApiError as error:
            await response.write_eof(error.event())
            return response
        usage = _event({**self._head, "choices": [], "usage": self._usage()})
        await response.write_eof((usage if options.include_usage else b"") + b"data: [DONE]\n\n")
        return response

    def _events(self, output: TokenOutput) -> bytes:
        """Nothing is sent before the first token, so a gateway can take any byte for it."""
        choices = [self._choice([output]) | self._format.piece(output)]
        options, head = self._fields.stream_options, dict(self._head)
        if options.include_usage:
            head["usage"] = self._usage() if options.continuous_usage_stats else None
        if output.generation in self._started:
            return _event(head | {"choices": choices})
        self._started.add(output.generation)
        if opening := self._format.opening:
            empty: Json = {"logprobs": None, "finish_reason": None, "token_ids": []}
            choices.insert(0, {"index": choices[0]["index"], **empty, **opening})
        bodies = [head | {"choices": [choice]} for choice in choices]
        self._describe_prompt(output.generation, bodies[0], choices[0])
        return b"".join(map(_event, bodies))

    def _choice(self, outputs: list[TokenOutput]) -> Json:
        last = outputs[-1]
        choice: Json = {
            "index": self._indices[last.generation],
            "logprobs": self._format.logprobs(outputs) if last.logprobs else None,
            "finish_reason": last.finish_reason,
        }
        if last.stop_reason is not None:
            choice["stop_reason"] = last.stop_reason
        if self._fields.stream or self._fields.return_token_ids:
            choice["token_ids"] = [output.token for output in outputs]
        return choice

    def _describe_prompt(self, generation: Generation, body: Json, choice: Json) -> None:
        target = body if self._format.has_one_prompt else choice
        if self._fields.return_token_ids:
            target["prompt_token_ids"] = generation.request.prompt
        if self._fields.prompt_logprobs is not None and "prompt_logprobs" not in target:
            first = self._generations[self._indices[generation] - generation.choice]
            target["prompt_logprobs"] = self._format.prompt_logprobs(first)

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [generation.sequence for generation in self._generations[:: self._fields.n]]
        prompt_tokens = sum(sequence.prompt_tokens for sequence in firsts)
        cached_tokens = sum(sequence.cached_tokens or 0 for sequence in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def whole_response(body: Json) -> web.Response:
    response = json_response(body)
    response.headers["x-request-id"] = request_id.get()
    return response


async def open_stream(request: web.Request) -> web.StreamResponse:
    headers = {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-cache",
        "x-request-id": request_id.get(),
    }
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    return response


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)

"""Sends one request's answers to its client, whole or as a stream, in whichever API."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable
from typing import ClassVar, NamedTuple

from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.errors import ApiError
from warmroute_core.web import json_response, request_id
from warmroute_replica.api.fields import GenerationFields
from warmroute_replica.engine.engine import Engine
from warmroute_replica.engine.generation import Generation, TokenOutput
from warmroute_replica.output.parser import OutputParser
from warmroute_replica.output.tool_parser import OutputPiece

_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


class Delta(NamedTuple):
    """What some tokens add to one answer: a single token in a stream, or else all of them."""

    outputs: list[TokenOutput]
    pieces: list[OutputPiece]
    has_calls: bool
    """Whether the answer has had a tool call, here or earlier."""


class Responder(ABC):
    """Made for one request. It parses the answers, and a subclass only encodes the pieces.

    Nothing is sent before the first token, so a gateway can take any byte for that.
    """

    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)

    def __init__(self, engine: Engine, fields: GenerationFields, choices: list[Generation]) -> None:
        """`choices` are in their order: each prompt's `n` together."""
        self._engine, self._fields, self._choices = engine, fields, choices
        self._model = fields.model or choices[0].request.scope.model
        self._parsers = {each: OutputParser(each.request.tools) for each in choices}
        self._output_tokens = 0

    @classmethod
    def headers(cls) -> dict[str, str]:
        return dict.fromkeys(cls.id_headers, request_id.get())

    def catch_up(self, tokens: list[int]) -> None:
        """Go through what another replica has sent of a resumed answer."""
        for output in self._choices[0].replay(tokens):
            self._parse([output])

    async def respond(self, outputs: AsyncIterable[TokenOutput]) -> web.Response:
        answers: dict[Generation, list[TokenOutput]] = {each: [] for each in self._choices}
        async for output in outputs:
            answers[output.generation].append(output)
        response = json_response(self._whole([*map(self._parse, answers.values())]))
        response.headers.update(self.headers())
        return response

    async def stream(
        self, request: web.Request, outputs: AsyncIterable[TokenOutput]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS | self.headers())
        await response.prepare(request)
        try:
            async for output in outputs:
                await response.write(self._events(self._parse([output])))
        except ApiError as error:
            await response.write_eof(self._last_events(error))
        else:
            await response.write_eof(self._last_events(None))
        return response

    def _call_id(self, prefix: str) -> str:
        tools, random = self._choices[0].request.tools, os.urandom(12).hex()
        chars = tools.format.id_chars if tools else None
        return random[:chars] if chars else f"{prefix}_{random}"

    def _parse(self, outputs: list[TokenOutput]) -> Delta:
        self._output_tokens += len(outputs)
        parser, text = self._parsers[outputs[-1].generation], "".join(o.text for o in outputs)
        pieces = parser.add(text, is_last=bool(outputs[-1].finish_reason))
        return Delta(outputs, pieces, parser.has_calls)

    @abstractmethod
    def _whole(self, answers: list[Delta]) -> Json: ...

    @abstractmethod
    def _events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def _last_events(self, error: ApiError | None) -> bytes: ...

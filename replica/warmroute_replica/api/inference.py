"""The routes that take a prompt. `_generate` is a request's way through the replica."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from warmroute_core.bodies import Json, read_fields
from warmroute_core.chat import Chat
from warmroute_core.errors import too_busy
from warmroute_core.web import SHUTDOWN, json_response, read_object
from warmroute_replica.api import chat, completions, messages
from warmroute_replica.api.fields import TokenizeFields
from warmroute_replica.api.models import ServingModels
from warmroute_replica.api.processor import DecodedRequest, InputProcessor
from warmroute_replica.api.responder import Responder
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.generation import Generation
from warmroute_replica.engine.loop import EngineLoop

Decode = Callable[[Json, InputProcessor], DecodedRequest]

_APIS: dict[str, tuple[Decode, type[Responder]]] = {
    "/v1/chat/completions": (chat.decode, chat.ChatResponder),
    "/v1/completions": (completions.decode, completions.CompletionResponder),
    "/v1/messages": (messages.decode, messages.MessagesResponder),
}


class InferenceRoutes:
    def __init__(self, config: ReplicaConfig, loop: EngineLoop, models: ServingModels) -> None:
        self._config, self._loop = config, loop
        self._processor = InputProcessor(loop.engine, config, models)

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._generate, *api)) for path, api in _APIS.items()),
            web.post("/v1/messages/count_tokens", self._count_tokens),
            web.post("/tokenize", self._tokenize),
        ]

    async def _generate(
        self, decode: Decode, responder_type: type[Responder], request: web.Request
    ) -> web.StreamResponse:
        body, engine = await self._read_if_room(request), self._loop.engine
        fields, asked = await asyncio.to_thread(decode, body, self._processor)

        def prepare() -> list[Generation]:
            return [engine.prepare(each, choice) for each in asked for choice in range(fields.n)]

        is_slow = asked[0].grammar or any(each.is_shared for each in engine.backends.values())
        choices = await asyncio.to_thread(prepare) if is_slow else prepare()
        responder = responder_type(engine, fields, choices)
        if resume := fields.warmroute_resume:
            await asyncio.to_thread(responder.catch_up, resume.token_ids)
        with self._loop.run([each for each in choices if not each.has_ended]) as outputs:
            if fields.stream:
                return await responder.stream(request, outputs)
            return await responder.respond(outputs)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        body = await read_object(request)
        counted = await asyncio.to_thread(messages.count_tokens, body, self._processor)
        response = json_response(counted)
        response.headers.update(messages.MessagesResponder.headers())
        return response

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, processor = await read_object(request), self._processor
        asked, tokenizer = read_fields(body, TokenizeFields), processor.tokenizer
        processor.models.resolve(asked.model)
        text, special = asked.prompt, asked.add_special_tokens
        if special is None:
            special = text is not None  # a chat template writes its own
        if text is None:
            text = await asyncio.to_thread(tokenizer.render, read_fields(body, Chat))
        tokens = await asyncio.to_thread(processor.encode, text, special, "prompt")
        result: Json = {"count": len(tokens), "max_model_len": self._loop.engine.max_model_len}
        names = [*map(tokenizer.backend.id_to_token, tokens)] if asked.return_token_strs else None
        return json_response(result | {"tokens": tokens, "token_strs": names})

    async def _read_if_room(self, request: web.Request) -> Json:
        """Those that are still being read and tokenised have a place in the queue too."""
        under_way = max(len(self._loop.live), len(request.app[SHUTDOWN].requests) - 1)
        limit = self._config.max_num_queued_reqs
        if under_way - len(self._loop.engine.scheduler.running) >= limit:
            raise too_busy(f"This replica's queue is full: --max-num-queued-reqs is {limit}.", 1)
        return await read_object(request)

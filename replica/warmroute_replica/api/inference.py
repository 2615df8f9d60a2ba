"""The routes that take a prompt."""

import asyncio
from typing import Any

from aiohttp import web

from warmroute_core.bodies import read_fields
from warmroute_core.chat import Chat
from warmroute_core.errors import too_busy
from warmroute_core.web import SHUTDOWN, json_response, read_object
from warmroute_replica.api import fields
from warmroute_replica.api.formats import ChatFormat, CompletionFormat, Format, ToolChatFormat
from warmroute_replica.api.message_reply import MessageReply
from warmroute_replica.api.messages import read_messages
from warmroute_replica.api.models import ServingModels
from warmroute_replica.api.processor import InputProcessor
from warmroute_replica.api.reply import Reply
from warmroute_replica.api.tool_choice import ToolChooser
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.generation import EngineRequest, Generation
from warmroute_replica.engine.loop import EngineLoop


class InferenceRoutes:
    def __init__(self, config: ReplicaConfig, loop: EngineLoop, models: ServingModels) -> None:
        self._config, self._loop, self._models = config, loop, models
        self._vocabulary = loop.engine.vocabulary
        self._tasks = InputProcessor(loop.engine, config)
        self._tools = ToolChooser(self._vocabulary.tokenizer, config.tool_call_parser)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completion),
            web.post("/v1/messages", self._message),
            web.post("/v1/messages/count_tokens", self._count_tokens),
            web.post("/tokenize", self._tokenize),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read_if_room(request)
        asked, chat = read_fields(body, fields.ChatFields), read_fields(body, Chat)
        adapter = self._models.resolve(asked.model)
        fields.refuse_others(body, fields.ChatFields)
        fields.refuse_others_in_messages(body["messages"])
        use = self._tools.read(chat, allows_several=asked.parallel_tool_calls is not False)
        task = await asyncio.to_thread(self._tasks.for_chat, asked, chat, adapter, use)
        format = ToolChatFormat(self._vocabulary, use) if use else ChatFormat(self._vocabulary)
        return await self._answer(request, asked, [task], format)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        body = await self._read_if_room(request)
        asked = read_fields(body, fields.CompletionFields)
        adapter = self._models.resolve(asked.model)
        fields.refuse_others(body, fields.CompletionFields)
        tasks = await asyncio.to_thread(self._tasks.for_completion, asked, adapter)
        return await self._answer(request, asked, tasks, CompletionFormat(self._vocabulary))

    async def _answer(
        self,
        request: web.Request,
        asked: fields.GenerationFields,
        tasks: list[EngineRequest],
        format: Format,
    ) -> web.StreamResponse:
        generations = await self._prepare(tasks, asked.n)
        reply = Reply(asked.model or self._config.name, asked, format, generations)
        if resume := asked.warmroute_resume:
            await asyncio.to_thread(reply.catch_up, resume.token_ids)
        with self._loop.run([each for each in generations if not each.has_ended]) as answers:
            return await reply.send(request, answers)

    async def _message(self, request: web.Request) -> web.StreamResponse:
        asked, chat, marks = read_messages(await self._read_if_room(request), needs_max_tokens=True)
        adapter = self._models.resolve(asked.model)
        use = self._tools.read(chat, allows_several=asked.parallel_tool_calls)
        task = await asyncio.to_thread(self._tasks.for_message, asked, chat, adapter, use, marks)
        [generation] = await self._prepare([task], 1)
        name = asked.model or self._config.name
        reply = MessageReply(name, generation, use, self._config.block_size, asked.max_tokens)
        with self._loop.run([generation]) as answers:
            return await (
                reply.stream(request, answers) if asked.stream else reply.send_whole(answers)
            )

    async def _count_tokens(self, request: web.Request) -> web.Response:
        asked, chat, _ = read_messages(await read_object(request), needs_max_tokens=False)
        self._models.resolve(asked.model)
        text = await asyncio.to_thread(self._vocabulary.tokenizer.render, chat)
        tokens = await asyncio.to_thread(self._tasks.encode, text, False, "messages")
        return json_response({"input_tokens": len(tokens)})

    async def _prepare(self, tasks: list[EngineRequest], choices: int) -> list[Generation]:
        engine = self._loop.engine

        def prepare() -> list[Generation]:
            return [engine.prepare(task, choice) for task in tasks for choice in range(choices)]

        is_slow = tasks[0].grammar or any(each.is_shared for each in engine.backends.values())
        return await asyncio.to_thread(prepare) if is_slow else prepare()

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await read_object(request)
        asked = read_fields(body, fields.TokenizeFields)
        self._models.resolve(asked.model)
        engine = self._loop.engine
        tokenizer = engine.vocabulary.tokenizer
        text, special = asked.prompt, asked.add_special_tokens
        if special is None:
            special = text is not None  # a chat template writes its own
        if text is None:
            text = await asyncio.to_thread(tokenizer.render, read_fields(body, Chat))
        tokens = await asyncio.to_thread(self._tasks.encode, text, special, "prompt")
        result: dict[str, Any] = {"count": len(tokens), "max_model_len": engine.max_model_len}
        names = [*map(tokenizer.backend.id_to_token, tokens)] if asked.return_token_strs else None
        return json_response(result | {"tokens": tokens, "token_strs": names})

    async def _read_if_room(self, request: web.Request) -> dict[str, Any]:
        """Those that are still being read and tokenised have a place in the queue too."""
        under_way = max(len(self._loop.live), len(request.app[SHUTDOWN].requests) - 1)
        limit = self._config.max_num_queued_reqs
        if under_way - len(self._loop.engine.scheduler.running) >= limit:
            raise too_busy(f"This replica's queue is full: --max-num-queued-reqs is {limit}.", 1)
        return await read_object(request)

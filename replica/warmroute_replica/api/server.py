"""The replica's routes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute_core.bodies import read_fields, read_object
from warmroute_core.chat import Chat
from warmroute_core.errors import ApiError, StartupError, too_busy
from warmroute_core.events import EVENTS_PATH
from warmroute_core.web import (
    SHUTDOWN,
    guarded,
    json_response,
    metrics_response,
    new_application,
    refuse_if_stopping,
)
from warmroute_replica.api import fields
from warmroute_replica.api.catalog import Catalog
from warmroute_replica.api.event_stream import EventStream
from warmroute_replica.api.formats import ChatFormat, CompletionFormat, Format
from warmroute_replica.api.metrics import ReplicaMetrics
from warmroute_replica.api.reply import Reply
from warmroute_replica.api.tasks import TaskMaker
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.generation import Task
from warmroute_replica.engine.loop import EngineLoop

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def open_replica(config: ReplicaConfig) -> AsyncIterator[web.Application]:
    """Load the model and its adapters, and give the application that serves them."""
    log.info("Loading %s", config.model)
    loop = await EngineLoop.start(config)
    routes = Routes(config, loop)
    logging_task = asyncio.create_task(routes.metrics.log_while_busy())
    try:
        for name, path in config.lora:
            try:
                await routes.catalog.load(name, path)
            except ApiError as error:
                raise StartupError(str(error)) from error
        engine = loop.engine
        log.info(
            "Loaded on %s as %s. The KV pool is %d blocks of %d tokens; the context limit is %d. "
            "Fast paths: %s.",
            engine.model.device.type,
            str(engine.model.dtype).removeprefix("torch."),
            engine.cache.pool.size,
            config.block_size,
            engine.max_model_len,
            ", ".join(name for name, is_on in engine.fast_paths.items() if is_on) or "none",
        )
        yield routes.application()
    finally:
        logging_task.cancel()
        loop.stop()


class Routes:
    def __init__(self, config: ReplicaConfig, loop: EngineLoop) -> None:
        self._config = config
        self._loop = loop
        self._tasks = TaskMaker(loop.engine, config.name)
        self._events = EventStream(loop)
        self.catalog = Catalog(config, loop)
        self.metrics = ReplicaMetrics(config, loop)

    def application(self) -> web.Application:
        app = new_application()
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._completion),
                web.post("/tokenize", self._tokenize),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get(EVENTS_PATH, self._guarded(self._events.serve), allow_head=False),
                web.post("/reset_prefix_cache", self._guarded(self._reset)),
                web.post("/v1/load_lora_adapter", self._guarded(self._load_adapter)),
                web.post("/v1/unload_lora_adapter", self._guarded(self._unload_adapter)),
            ]
        )
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read_if_room(request)
        asked, chat = read_fields(body, fields.ChatFields), read_fields(body, Chat)
        adapter = self.catalog.resolve(asked.model)
        fields.refuse_others(body, fields.ChatFields)
        fields.refuse_others_in_messages(body["messages"])
        tasks = await asyncio.to_thread(self._tasks.for_chat, asked, chat, adapter)
        return await self._answer(request, asked, tasks, ChatFormat)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        body = await self._read_if_room(request)
        asked = read_fields(body, fields.CompletionFields)
        adapter = self.catalog.resolve(asked.model)
        fields.refuse_others(body, fields.CompletionFields)
        tasks = await asyncio.to_thread(self._tasks.for_completion, asked, adapter)
        return await self._answer(request, asked, tasks, CompletionFormat)

    async def _answer(
        self,
        request: web.Request,
        asked: fields.GenerationFields,
        tasks: list[Task],
        format: type[Format],
    ) -> web.StreamResponse:
        engine = self._loop.engine
        generations = [engine.prepare(task, choice) for task in tasks for choice in range(asked.n)]
        name = asked.model or self._config.name
        reply = Reply(name, asked, format(engine.vocabulary), generations)
        if resume := asked.warmroute_resume:
            await asyncio.to_thread(generations[0].replay, resume.token_ids)
        with self._loop.run([each for each in generations if not each.has_ended]) as answers:
            return await reply.send(request, answers)

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await read_object(request)
        asked = read_fields(body, fields.TokenizeFields)
        self.catalog.resolve(asked.model)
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

    async def _models(self, _: web.Request) -> web.Response:
        return json_response(self.catalog.listing())

    async def _health(self, request: web.Request) -> web.Response:
        refuse_if_stopping(request)
        if not self._loop.alive:
            raise ApiError("The engine has stopped.", status=503)
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        return metrics_response(self.metrics.registry)

    async def _reset(self, _: web.Request) -> web.Response:
        await self._loop.call(self._loop.engine.cache.prefixes.clear)
        self.metrics.clear_window()
        return json_response({"success": True})

    async def _load_adapter(self, request: web.Request) -> web.Response:
        asked = read_fields(await read_object(request), fields.AdapterFields)
        if not asked.lora_path:
            raise ApiError("`lora_path` is missing. Give the adapter's folder.", "lora_path")
        await self.catalog.load(asked.lora_name, asked.lora_path, replace=asked.load_inplace)
        return web.Response(text=f"Loaded adapter {asked.lora_name}.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        asked = read_fields(await read_object(request), fields.AdapterFields)
        self.catalog.unload(asked.lora_name)
        return web.Response(text=f"Unloaded adapter {asked.lora_name}.")

    async def _read_if_room(self, request: web.Request) -> dict[str, Any]:
        """Those that are still being read and tokenised have a place in the queue too."""
        under_way = max(len(self._loop.live), len(request.app[SHUTDOWN].requests) - 1)
        limit = self._config.max_num_queued_reqs
        if under_way - len(self._loop.engine.scheduler.running) >= limit:
            raise too_busy(f"This replica's queue is full: --max-num-queued-reqs is {limit}.", 1)
        return await read_object(request)

    def _guarded(self, handler: Handler) -> Handler:
        return guarded(handler, self._config.secret, "the replica's --secret")

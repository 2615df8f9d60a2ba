"""Dynamo's selector, which opens no port, behind a relay for the modelled fleet.

Its arguments are PORT WORKER URL..., where WORKER is JSON: what every replica is like. It runs in
Dynamo's own environment, and so imports nothing of warmroute's.
"""

import json
import sys
import uuid

import aiohttp
import uvloop
from aiohttp import web
from dynamo.llm import SelectionService


class DynamoRelay:
    def __init__(self, worker: dict[str, object]) -> None:
        self._worker = worker

    async def application(self, urls: list[str]) -> web.Application:
        self._selector = SelectionService(indexer_threads=1)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            headers={"Content-Type": "application/json"},
        )
        self._vocabulary = await (await self._http.get(f"{urls[0]}/vocabulary")).json()
        for number, url in enumerate(urls):
            sources = await (await self._http.get(f"{url}/kv_event_sources")).json()
            events = {0: sources["0"]["endpoint"].replace("*", "127.0.0.1")}
            own = {"worker_id": number, "endpoint": url, "kv_events_endpoints": events}
            await self._selector.upsert_worker(self._worker | own)
        app = web.Application()
        app.router.add_post("/v1/completions", self._relay)
        app.router.add_get("/health", self._health)
        app.on_cleanup.append(lambda _: self._http.close())
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        body, selection = await request.read(), uuid.uuid4().hex
        tokens = [self._vocabulary.get(word, 0) for word in json.loads(body)["prompt"].split()]
        model = self._worker["model_name"]
        asked = {"selection_id": selection, "model_name": model, "token_ids": tokens}
        url = (await self._selector.select_and_reserve(asked))["endpoint"] + request.path
        try:
            async with self._http.post(url, data=body) as answer:
                first = await answer.content.readany()
                await self._selector.prefill_complete(selection)
                response = web.StreamResponse(status=answer.status)
                response.content_type = answer.content_type
                await response.prepare(request)
                await response.write(first)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
                return response
        finally:
            await self._selector.free_reservation(selection)


if __name__ == "__main__":
    web.run_app(
        DynamoRelay(json.loads(sys.argv[2])).application(sys.argv[3:]),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        backlog=4096,
        access_log=None,
        print=None,
        loop=uvloop.new_event_loop(),
    )

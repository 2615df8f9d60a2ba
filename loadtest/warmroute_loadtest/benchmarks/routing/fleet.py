"""Modelled replicas behind vLLM's routes, metrics and KV events. `--port` lists their URLs.

An answer's first token is sent when it is made, and the rest together when the last one is.
"""

import os

import click
import msgspec
import uvloop
from aiohttp import web

from warmroute_core.bodies import Json
from warmroute_core.web import json_response
from warmroute_loadtest.benchmarks import scale, stand_in
from warmroute_loadtest.benchmarks.many_ports import ManyPorts
from warmroute_loadtest.benchmarks.routing.replica import ModelledReplica
from warmroute_loadtest.words import WORDS


class ModelledFleet:
    def __init__(self, tokenizer: str, replicas: list[ModelledReplica]) -> None:
        self._root, self._ports = tokenizer, ManyPorts(replicas)
        encode = stand_in.load_tokenizer(tokenizer).encode
        self._vocabulary = {w: encode(f" {w}", add_special_tokens=False).ids[-1] for w in WORDS}
        """Prompts have no other words, so a look-up stands for the tokenizer."""

    async def serve(self, port: int) -> None:
        app = web.Application()
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/kv_event_sources", self._event_sources)
        app.router.add_get("/vocabulary", self._words)
        await self._ports.serve(app, port)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        tokens = [self._vocabulary.get(word, 0) for word in body["prompt"].split()]
        length = body.get(scale.LENGTH_FIELD, 1)
        answer = self._ports.replica_of(request).submit(tokens, length)
        head = {"id": os.urandom(8).hex(), "object": "text_completion", "model": stand_in.MODEL}

        def piece(words: int, reason: str | None) -> bytes:
            choice = {"index": 0, "text": " the" * words, "finish_reason": reason}
            return stand_in.event(head | {"choices": [choice]})

        response = await stand_in.open_stream(request)
        details = {"cached_tokens": await answer.cached_tokens}
        await response.write(piece(1, None))
        await answer.end
        usage: Json = {"prompt_tokens": len(tokens), "completion_tokens": length}
        usage |= {"total_tokens": len(tokens) + length, "prompt_tokens_details": details}
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
        last = stand_in.event(head | {"choices": [], "usage": usage}) if wants_usage else b""
        await response.write_eof(piece(length - 1, "stop") + last + stand_in.DONE)
        return response

    async def _models(self, _: web.Request) -> web.Response:
        return stand_in.listing(self._root, "vllm", scale.MAX_MODEL_LEN)

    async def _metrics(self, request: web.Request) -> web.Response:
        replica = self._ports.replica_of(request)
        running, waiting = replica.engine.request_counts()
        values = {
            "num_requests_running": running,
            "num_requests_waiting": waiting,
            "kv_cache_usage_perc": 1 - replica.cache.pool.free / scale.POOL_BLOCKS,
            "prefix_cache_queries_total": replica.queries,
            "prefix_cache_hits_total": replica.pool_hits,
        }
        if replica.has_tier:
            values["external_prefix_cache_queries_total"] = replica.queries - replica.pool_hits
            values["external_prefix_cache_hits_total"] = replica.host_hits
        return stand_in.metrics(values, scale.BLOCK_SIZE, scale.POOL_BLOCKS)

    async def _event_sources(self, request: web.Request) -> web.Response:
        endpoint = f"tcp://*:{self._ports.replica_of(request).publisher.port}"
        return json_response({"0": {"publisher": "zmq", "endpoint": endpoint}})

    async def _words(self, _: web.Request) -> web.Response:
        return json_response(self._vocabulary)


@click.command(help=__doc__)
@click.argument("tokenizer")
@click.option("--replicas", type=click.IntRange(min=1), required=True)
@click.option("--warp", type=click.FloatRange(min=0, min_open=True), required=True)
@click.option("--host-pools", type=click.FloatRange(min=0), default=0)
@click.option("--port", type=int, required=True)
def main(tokenizer: str, replicas: int, warp: float, host_pools: float, port: int) -> None:
    fleet = ModelledFleet(tokenizer, [ModelledReplica(warp, host_pools) for _ in range(replicas)])
    uvloop.run(fleet.serve(port))


if __name__ == "__main__":
    main()

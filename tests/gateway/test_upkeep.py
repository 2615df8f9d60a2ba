"""What the gateway knows of its replicas stays true as they come, go, restart and misreport."""

import asyncio
import json
import threading

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.servers import cached, error_of, eventually, has_metric
from tests.support.stand_ins import BODY, PATH, Gate, echo
from warmroute_core.errors import StartupError
from warmroute_core.tokenizer import Tokenizer
from warmroute_gateway.config import replica_name

pytestmark = pytest.mark.usefixtures("hurried")

PROMPT = tiny.tokens(1000, seed=0)


class Engine:
    """A stock engine with no events, whose cache is the prompts that it has seen."""

    def __init__(self, block_size=16, most_cached=10**6):
        self.seen, self.pages = set(), {}
        self._block_size, self._most_cached = block_size, most_cached
        self.restart()

    def restart(self):
        self.seen.clear()
        self._count(0)

    def _count(self, queries):
        self._queries = queries
        self.pages["/metrics"] = (
            f'vllm:cache_config_info{{block_size="{self._block_size}",num_gpu_blocks="2000"}} 1\n'
            f"vllm:prefix_cache_queries_total {queries}\n"
        )

    async def answer(self, request):
        prompt = tuple((await request.json())["prompt"])
        hit = (len(prompt) - 1) // self._block_size * self._block_size * (prompt in self.seen)
        self.seen.add(prompt)
        self._count(self._queries + len(prompt))
        details = {"cached_tokens": min(hit, self._most_cached)}
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": details}
        return web.json_response({"usage": usage})

    async def start(self, servers, llama, **options):
        return await servers.stand_in(self.answer, llama, "vllm", self.pages, **options)


async def test_restart_between_two_probes_drops_its_index_and_no_counter_falls(servers, llama):
    engine = Engine()
    gateway = await servers.gateway([await engine.start(servers, llama)])
    assert [(await gateway.complete(PROMPT))["predicted"] for _ in range(2)] == [0, 992]
    await has_metric(gateway, "prefix_cache_queries_total", 2000)
    engine.restart()
    await eventually(lambda: not len(gateway.endpoints[0].index.tree))
    assert (await gateway.complete(PROMPT))["predicted"] == 0
    await has_metric(gateway, "prefix_cache_queries_total", 3000)


async def test_reset_with_no_event_is_noticed_from_the_answers(servers, llama):
    engine, prompts = Engine(), [tiny.tokens(1000, seed) for seed in range(6)]
    gateway = await servers.gateway([await engine.start(servers, llama)])
    for prompt in prompts:
        await gateway.complete(prompt)
    engine.seen.clear()
    predicted = [(await gateway.complete(prompt))["predicted"] for prompt in prompts[::-1]]
    assert predicted == [992, 992, 0, 0, 0, 0]


async def test_miss_that_the_request_itself_caused_is_not_taken_for_a_reset(servers, llama):
    engine, prompts = Engine(), [tiny.tokens(1000, seed) for seed in range(3)]
    gateway = await servers.gateway([await engine.start(servers, llama)])
    for prompt in prompts:
        await gateway.complete(prompt)
    engine.seen.clear()  # an engine reads no cache for a prompt whose logprobs are wanted
    for prompt in prompts[1:]:
        await gateway.complete(prompt, prompt_logprobs=1)
    assert (await gateway.complete(prompts[0]))["predicted"] == 992


async def test_restarted_gateway_relearns_a_chat_with_no_events(servers, llama):
    replicas = [await Engine().start(servers, llama) for _ in range(3)]
    await (await servers.gateway(replicas)).complete(PROMPT)
    restarted = await servers.gateway(replicas)
    first, second = [await restarted.complete(PROMPT) for _ in range(2)]
    assert (second["replica"], second["predicted"], cached(second)) == (first["replica"], 992, 992)


async def test_hybrid_models_shortfall_shows_as_mispredicted_and_shrinks_nothing(servers, llama):
    gateway = await servers.gateway([await Engine(528, most_cached=528).start(servers, llama)])
    for _ in range(21):
        await gateway.complete(tiny.tokens(2000, seed=0))
    tokens = "warmroute_prompt_tokens_total"
    assert await gateway.admin.metric(tokens, outcome="cached") == [20 * 528]
    assert (await gateway.admin.metric(tokens, outcome="mispredicted"))[0] >= 10 * 1056
    assert gateway.endpoints[0].index.usable_share == 1


async def test_routing_goes_on_when_every_scrape_fails_and_the_staleness_shows(servers, llama):
    is_broken = False

    @web.middleware
    async def break_metrics(request, handler):
        is_refused = is_broken and request.path == "/metrics"
        return web.Response(status=500) if is_refused else await handler(request)

    replicas = [await Engine().start(servers, llama, middlewares=[break_metrics]) for _ in range(2)]
    gateway, is_broken = await servers.gateway(replicas), True

    async def is_stale():
        return min(await gateway.admin.metric("warmroute_replica_metrics_age_seconds")) > 1

    await eventually(is_stale)
    first = [await gateway.complete(tiny.tokens(1000, seed)) for seed in range(4)]
    again = [await gateway.complete(tiny.tokens(1000, seed)) for seed in range(4)]
    assert {answer["replica"] for answer in first} == {"r0", "r1"}
    assert list(map(cached, again)) == [992] * 4


async def test_upstream_key_goes_on_every_path_and_the_clients_on_none(servers, llama):
    seen = set()

    @web.middleware
    async def record(request, handler):
        seen.add((request.path, *request.headers.getall("Authorization", [None])))
        assert "client-key" not in str(request.raw_headers)
        return await handler(request)

    replica = await Engine().start(servers, llama, middlewares=[record])
    gateway = await servers.gateway([replica], upstream_key="k")
    headers = {"Authorization": "Bearer client-key", "x-api-key": "client-key"}
    assert (await gateway.post(PATH, BODY, headers=headers)).status == 200
    paths = PATH, "/health", "/metrics", "/v1/models", "/version", "/kv_event_sources"
    assert seen == {(path, "Bearer k") for path in paths}


async def test_configured_model_with_no_replica_is_503_and_any_other_404(servers, llama, config):
    replica = await servers.stand_in(echo, llama)
    gateway = await servers.gateway([replica], **config.write(models=["later"]))
    waiting = await gateway.post(PATH, BODY | {"model": "later"})
    assert error_of(waiting) == (503, "No replica serves 'later' yet.")
    assert "Retry-After" in waiting.headers
    assert (await gateway.post(PATH, BODY | {"model": "other"})).status == 404


async def test_tool_without_parameters_and_unknown_fields_go_on_untouched(servers, llama):
    gateway = await servers.gateway([await servers.stand_in(echo, llama, "vllm")])
    body = {"messages": [{"role": "user", "content": "a", "x": 1}], "new_field": {"a": None}}
    body["tools"] = [{"type": "function", "function": {"name": "now"}}]
    response = await gateway.post("/v1/chat/completions", data=json.dumps(body, indent=3))
    assert json.loads(response.data)["body"] == json.dumps(body, indent=3)


async def test_huge_cold_prompt_holds_up_no_other_request(servers, llama, monkeypatch):
    gateway = await servers.gateway([await servers.stand_in(echo, llama)])
    began, may_end, encode = threading.Event(), threading.Event(), Tokenizer.encode_each

    def stuck_if_huge(self, texts, **options):
        if sum(map(len, texts)) > 100_000:
            began.set()
            assert may_end.wait(30), "the event loop was stalled"
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_each", stuck_if_huge)
    huge = asyncio.create_task(gateway.complete(tiny.words(50_000, seed=0)))
    await eventually(began.is_set)
    assert (await gateway.get("/health")).status == 200
    await gateway.complete("the river")
    may_end.set()
    await huge


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_replicas_follow_the_file_and_a_removed_one_finishes_and_loses_its_series(
    servers, llama, config, host
):
    gate, pages = Gate(), Engine().pages
    try:
        old = await servers.stand_in(gate.answer, llama, pages=pages, host=host)
    except StartupError:
        pytest.skip("this machine has no IPv6 loopback")
    gateway = await servers.gateway([], **config.write(replicas=[old.url]))
    assert await gateway.admin.metric("warmroute_prefix_cache_queries_total") == [0]
    under_way = asyncio.create_task(gateway.complete("a"))
    await eventually(lambda: gate.waiting)

    new = await servers.stand_in(echo, llama)
    config.write(replicas=[new.url])
    await has_metric(gateway, "replica_healthy", 1, replica=replica_name(new.url))
    assert (await gateway.complete("a"))["replica"] == replica_name(new.url)
    assert replica_name(old.url).encode() not in (await gateway.admin.get("/metrics")).data
    gate.open()
    assert (await under_way)["replica"] == replica_name(old.url)

"""Two real servers of one engine behind the gateway, which has to choose between them."""

import json
import random

import pytest

from tests.conformance.launch import POOL_TOKENS, RealLlamaCpp, RealVllm
from tests.support import tiny
from tests.support.servers import cached, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vllm(request):
    with RealVllm(request) as first, RealVllm(request) as second:
        yield first, second


class Talk:
    """Interleaved chats, some salted, that come and go. Together they overflow the pools."""

    def __init__(self, model, seed):
        self.model, self.random, self.chats, self.pairs = model, random.Random(seed), [], []

    async def go_on(self, gateway, requests):
        rng = self.random
        for _ in range(requests):
            if len(self.chats) < 12:
                system = {"role": "system", "content": tiny.words(200, rng.randrange(3))}
                self.chats.append(([system], rng.choice([None, None, "alice", "bob"])))
            messages, salt = chat = rng.choice(self.chats)
            words = tiny.words(rng.randint(20, 250), rng.random())
            messages.append({"role": "user", "content": words})
            answer = await gateway.chat(messages, model=self.model, cache_salt=salt)
            self.pairs.append((answer["predicted"], cached(answer)))
            reply = answer["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": reply})
            if len(messages) > 10:
                self.chats.remove(chat)


@pytest.mark.parametrize(("publishes_events", "least"), [(True, 0.99), (False, 0.95)])
async def test_predictions_equal_vllms_own_counts(
    servers, vllm, monkeypatch, publishes_events, least
):
    async def discover_nothing(*_):
        return {}

    if not publishes_events:
        monkeypatch.setattr("warmroute_gateway.fleet.zmq_events._find_ports", discover_nothing)
    replicas, model = [each.client(servers) for each in vllm], vllm[0].model
    talk = Talk(model, publishes_events)

    async def start_gateway():
        gateway = await servers.gateway(replicas, chat_template=RealVllm.template)
        indexes = [endpoint.index for endpoint in gateway.endpoints]
        await eventually(lambda: all(each.trusts_events == publishes_events for each in indexes))
        return gateway

    for replica in replicas:
        await replica.post("/reset_prefix_cache")
    await replicas[0].complete("a", model=model)  # vLLM tells of a reset with its next step
    await replicas[1].complete("a", model=model)
    gateway = await start_gateway()
    await talk.go_on(gateway, 250)
    computed = sum(await gateway.admin.metric("warmroute_prefix_cache_queries_total"))
    computed -= sum(await gateway.admin.metric("warmroute_prefix_cache_hits_total"))
    assert computed > 2 * POOL_TOKENS, "nothing had to be evicted"
    assert json.loads((await replicas[0].post("/reset_prefix_cache")).data)["success"]
    await talk.go_on(gateway, 250)
    await gateway.stop()
    await talk.go_on(await start_gateway(), 250)

    exact = sum(predicted == reported for predicted, reported in talk.pairs) / len(talk.pairs)
    print(f"{exact:.1%} exact; the others:", [pair for pair in talk.pairs if len(set(pair)) > 1])
    assert sum(reported > 0 for _, reported in talk.pairs) > len(talk.pairs) / 2
    assert exact >= least


async def test_follow_ups_reach_the_warm_llama_cpp_server(servers, request):
    with RealLlamaCpp(request) as first, RealLlamaCpp(request) as second:
        gateway = await servers.gateway([first.client(servers), second.client(servers)])
        model = first.model
        chats = [[{"role": "user", "content": tiny.words(200, seed)}] for seed in range(5)]
        latest = [await gateway.chat(chat, model=model) for chat in chats]
        assert {answer["replica"] for answer in latest} == {"r0", "r1"}
        for index in random.Random(0).choices(range(5), k=10):
            before, chat = latest[index], chats[index]
            chat += [before["choices"][0]["message"], {"role": "user", "content": "Why?"}]
            latest[index] = answer = await gateway.chat(chat, model=model)
            assert answer["replica"] == before["replica"]
            assert cached(answer) >= before["usage"]["prompt_tokens"] - 1

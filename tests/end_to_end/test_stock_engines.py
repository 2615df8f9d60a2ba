"""The gateway over real vLLM and llama.cpp servers. Each needs its option: see CONTRIBUTING.md."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import urllib.request

import pytest

from tests.support import tiny
from tests.support.commands import wait_until
from tests.support.servers import Client, cached, eventually
from warmroute_core.ports import reserve_ports


@contextlib.contextmanager
def two_servers(command, flags_for):
    """`flags_for` is given two spare ports. Gives the URLs and the model's name."""
    ports, processes = reserve_ports(6), []
    try:
        for port, *spare in (ports[:3], ports[3:]):
            arguments = [*shlex.split(command.replace("{port}", str(port))), *flags_for(*spare)]
            environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
            processes.append(subprocess.Popen(arguments, env=environment, start_new_session=True))
        urls = [f"http://127.0.0.1:{port}" for port in ports[::3]]
        for url, process in zip(urls, processes, strict=True):
            wait_until(lambda url=url, process=process: is_healthy(url, process), timeout_s=500)
        with urllib.request.urlopen(urls[0] + "/v1/models") as response:
            yield urls, json.load(response)["data"][0]["id"]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def is_healthy(url, process):
    assert process.poll() is None, "the engine exited"
    with contextlib.suppress(OSError), urllib.request.urlopen(url + "/health"):
        return True


def command_for(request, option):
    return request.config.getoption(option) or pytest.skip(f"needs {option}")


@pytest.fixture(scope="module")
def vllm(request):
    def flags(events_port, replay_port):
        events = {"enable_kv_cache_events": True, "publisher": "zmq"}
        events |= {"endpoint": f"tcp://*:{events_port}"}
        events |= {"replay_endpoint": f"tcp://127.0.0.1:{replay_port}"}
        pool = ["--block-size=16", "--num-gpu-blocks-override=512", "--max-model-len=2048"]
        return [*pool, "--enable-prompt-tokens-details", f"--kv-events-config={json.dumps(events)}"]

    with two_servers(command_for(request, "--vllm"), flags) as started:
        yield started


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
    urls, model = vllm
    replicas, talk = [Client(servers.http, url) for url in urls], Talk(model, publishes_events)

    async def start_gateway():
        gateway = await servers.gateway(replicas)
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
    assert computed > 2 * 512 * 16, "nothing had to be evicted"
    assert json.loads((await replicas[0].post("/reset_prefix_cache")).data)["success"]
    await talk.go_on(gateway, 250)
    await gateway.stop()
    await talk.go_on(await start_gateway(), 250)

    exact = sum(predicted == reported for predicted, reported in talk.pairs) / len(talk.pairs)
    print(f"{exact:.1%} exact; the others:", [pair for pair in talk.pairs if len(set(pair)) > 1])
    assert sum(reported > 0 for _, reported in talk.pairs) > len(talk.pairs) / 2
    assert exact >= least


async def test_follow_ups_reach_the_warm_llama_cpp_server(servers, request):
    command = command_for(request, "--llama-cpp")
    with two_servers(command, lambda *_: ["--metrics", "--parallel", "4"]) as (urls, model):
        gateway = await servers.gateway([Client(servers.http, url) for url in urls])
        chats = [[{"role": "user", "content": tiny.words(200, seed)}] for seed in range(5)]
        latest = [await gateway.chat(chat, model=model) for chat in chats]
        assert {answer["replica"] for answer in latest} == {"r0", "r1"}
        for index in random.Random(0).choices(range(5), k=10):
            before, chat = latest[index], chats[index]
            chat += [before["choices"][0]["message"], {"role": "user", "content": "Why?"}]
            latest[index] = answer = await gateway.chat(chat, model=model)
            assert answer["replica"] == before["replica"]
            assert cached(answer) >= before["usage"]["prompt_tokens"] - 1

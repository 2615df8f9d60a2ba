"""Real processes that are killed, frozen, restarted, reset and added, under load."""

import asyncio
import contextlib
import itertools
import json
import random
import signal
import sys
from collections import Counter

import aiohttp
import pytest

from tests.support import tiny
from tests.support.commands import Command
from tests.support.config_file import tenants
from tests.support.servers import Client, eventually, has_metric
from warmroute_gateway.config import replica_name
from warmroute_gateway.monitoring.outcomes import HITS
from warmroute_loadtest.benchmarks.mock import answer_to, spell

pytestmark = pytest.mark.slow

MOCK = [sys.executable, "-m", "warmroute_loadtest.benchmarks.mock"]
PATH, ANSWER_TOKENS = "/v1/completions", 8


class Load:
    """Clients that check every answer against `expected`, which takes a prompt."""

    def __init__(self, choose_gateway, prompts, expected, max_tokens=ANSWER_TOKENS):
        self.answered, self.is_over = 0, False
        self.told, self.abandoned = Counter(), 0
        """The usage of the finished answers, and how many streams were left after one token."""
        self.abandons = False
        self.killed = set()
        """Gateways that may cut their requests off."""
        self._choose_gateway, self._prompts, self._expected = choose_gateway, prompts, expected
        self._body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}

    @contextlib.asynccontextmanager
    async def running(self, clients):
        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(self._keep_asking(random.Random(seed)))
            yield
            self.is_over = True

    async def more(self, count):
        goal = self.answered + count
        await eventually(lambda: self.answered >= goal, timeout_s=300)

    async def _keep_asking(self, rng):
        while not self.is_over:
            gateway, prompt = self._choose_gateway(), self._prompts(rng)
            try:
                await self._ask(gateway, prompt, rng)
            except aiohttp.ClientError:
                if gateway not in self.killed:
                    raise

    async def _ask(self, gateway, prompt, rng):
        body = self._body | {"prompt": prompt}
        if self.abandons and rng.random() < 0.05:
            await self._abandon(gateway, body | {"stream": True, "max_tokens": 2000})
            return
        if rng.random() < 0.3:
            events = [await gateway.ask(PATH, body)]
        else:
            events = await gateway.stream(PATH, body | {"stream_options": {"include_usage": True}})
        assert "error" not in events[-1], events[-1]
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        [usage] = filter(None, (event.get("usage") for event in events))
        assert (text, usage["completion_tokens"]) == (
            self._expected(prompt),
            body["max_tokens"],
        )
        assert len({event["id"] for event in events}) == 1
        self.answered += 1
        hits = usage["prompt_tokens_details"]["cached_tokens"]
        self.told[usage["prompt_tokens"], hits, usage["completion_tokens"]] += 1

    async def _abandon(self, gateway, body):
        async with gateway.http.post(
            gateway.url + PATH, json=body, headers=gateway.headers
        ) as answer:
            assert (await answer.content.readline()).startswith(b"data:")
        self.abandoned += 1


def client_of(servers, command, model):
    client = Client(servers.http, command.url, model)
    client.admin = Client(servers.http, command.admin_url)
    return client


async def until_ready(*commands):
    for command in commands:
        await asyncio.to_thread(command.wait_until_ready)


class Chaos:
    def __init__(self, servers, config, start_replica, count):
        self._servers, self._config, self._start_replica = servers, config, start_replica
        self.replicas = [start_replica() for _ in range(count)]
        self._write_config()

    def _write_config(self):
        """A place that a failed request kept would soon use up the tenant's limit."""
        allowed = tenants(a={"max_concurrent_requests": 96})
        self._config.write(replicas=[each.url for each in self.replicas], tenants=allowed)

    async def start_gateway(self, model):
        file = self._config.path
        self._usage_log = file.parent / "usage.jsonl"
        options = f"--config={file}", "--secret=s", f"--usage-log={self._usage_log}"
        command = Command(file.parent, "gateway", *options)
        self.command = self._servers.enter_context(command)
        self.gateway = client_of(self._servers, command, model)
        self.gateway.headers = {"Authorization": "Bearer a-key"}
        await until_ready(*self.replicas, command)
        command.process.send_signal(signal.SIGHUP)  # as operators do, for a reload
        await self.until_whole()
        return self.gateway

    async def until_whole(self):
        await has_metric(self.gateway, "replica_healthy", len(self.replicas))
        await has_metric(self.gateway, "replica_index_source", len(self.replicas), source="events")

    async def _until_out(self, replica):
        await has_metric(self.gateway, "replica_healthy", 0, replica=replica_name(replica.url))

    async def kill(self, replica):
        replica.process.kill()
        await self._until_out(replica)
        await asyncio.to_thread(replica.process.wait)
        replica.start()

    async def freeze(self, replica):
        replica.process.send_signal(signal.SIGSTOP)
        await self._until_out(replica)
        name = replica_name(replica.url)
        await has_metric(self.gateway, "replica_requests_in_flight", 0, replica=name)
        replica.process.send_signal(signal.SIGCONT)

    async def reset(self, replica):
        assert (await Client(self._servers.http, replica.url).post("/reset_prefix_cache")).ok

    async def add(self, _):
        self.replicas.append(self._start_replica())
        self._write_config()

    async def check_usage(self, load):
        """Each request has one line, and they add up to the metrics."""
        await eventually(
            lambda: self._usage_log.read_text().count("\n") >= load.answered + load.abandoned
        )
        lines = [*map(json.loads, self._usage_log.read_text().splitlines())]
        assert len({each["request_id"] for each in lines}) == len(lines)
        assert Counter(e["estimated"] for e in lines) == Counter(
            {False: load.answered, True: load.abandoned}
        )
        names = "prompt_tokens", "cached_tokens", "output_tokens"
        assert Counter(tuple(map(e.get, names)) for e in lines if not e["estimated"]) == load.told
        assert all(each["output_tokens"] for each in lines)
        prompt, cached, output = (sum(each[name] for each in lines) for name in names)
        await has_metric(self.gateway, "requests_total", len(lines))
        await has_metric(self.gateway, "output_tokens_total", output)
        await has_metric(self.gateway, "prompt_tokens_total", prompt)
        total = "warmroute_prompt_tokens_total"
        assert cached == sum([sum(await self.gateway.admin.metric(total, outcome=e)) for e in HITS])

    async def check_at_rest(self, load):
        await self.check_usage(load)
        await has_metric(self.gateway, "replica_requests_in_flight", 0)
        metric = self.gateway.admin.metric
        assert await metric("warmroute_held_requests") == [0]
        assert sum(await metric("warmroute_requests_total", status="200")) == load.answered > 0
        assert sum(await metric("warmroute_failed_attempts_total", kind="broken_stream")) > 0
        assert "Traceback" not in self.command.output
        for replica in self.replicas:
            running = await Client(self._servers.http, replica.url).metric(
                "vllm:num_requests_running"
            )
            assert running == [0]


def mock_prompt(rng):
    return f"{tiny.words(60, rng.randrange(40))} {tiny.words(20, rng.random())}"


def mock_answer(prompt):
    return spell(answer_to(prompt, ANSWER_TOKENS))


async def test_ten_thousand_requests_through_chaos_over_mocks(servers, llama, config, tmp_path):
    def start_mock():
        options = "--kv-blocks=512", "--token-s=0.003"
        return servers.enter_context(Command(tmp_path, llama, *options, program=MOCK))

    chaos, rng = Chaos(servers, config, start_mock, 3), random.Random(0)
    gateway = await chaos.start_gateway("mock")
    load = Load(lambda: gateway, mock_prompt, mock_answer)
    load.abandons = True
    async with load.running(clients=48):
        for faults in [
            [chaos.kill],
            [chaos.reset, chaos.kill],
            [chaos.kill, chaos.freeze],
            [chaos.add],
            [chaos.kill] * 3,
            [chaos.reset] * 4,
        ]:
            await load.more(1000)
            victims = rng.sample(chaos.replicas, len(faults))
            await asyncio.gather(
                *(fault(each) for fault, each in zip(faults, victims, strict=True))
            )
            await chaos.until_whole()
        await load.more(10_000 - load.answered)
    await chaos.check_at_rest(load)


async def test_no_request_to_a_live_gateway_fails_whatever_befalls_the_others_and_the_store(
    servers, llama, config, tmp_path, valkey
):
    options = "--kv-blocks=512", "--token-s=0.003"
    mocks = [servers.enter_context(Command(tmp_path, llama, *options, program=MOCK)) for _ in "abc"]
    allowed = tenants(a={"max_concurrent_requests": 96, "tokens_per_minute": 10**9})
    file = config.write(replicas=[each.url for each in mocks], tenants=allowed)["config"]
    arguments = "gateway", f"--config={file}", "--secret=s", f"--state={valkey.url}"
    commands = [servers.enter_context(Command(tmp_path, *arguments)) for _ in range(3)]
    gateways = {command: client_of(servers, command, "mock") for command in commands}
    for gateway in gateways.values():
        gateway.headers = {"Authorization": "Bearer a-key"}
    live, turns = list(gateways.values()), itertools.count()

    async def with_role(role):
        found = []
        for command, gateway in gateways.items():
            if gateway in live:
                marks = await gateway.admin.metric("warmroute_routing_role", role=role)
                found += [command] * int(sum(marks))
        return found

    async def until_united():
        async def is_united():
            return [len(await with_role(e)) for e in ("router", "follower")] == [1, len(live) - 1]

        for gateway in live:
            await has_metric(gateway, "replica_healthy", 3)
        await eventually(is_united)
        await load.more(150)

    async def kill(role):
        [command, *_] = await with_role(role)
        live.remove(gateways[command])
        load.killed.add(gateways[command])
        command.process.kill()
        await until_united()
        command.start()
        await until_ready(command)
        load.killed.clear()
        live.append(gateways[command])

    async def freeze(role):
        """Its own requests wait for it, and must be answered too."""
        [command, *_] = await with_role(role)
        live.remove(gateways[command])
        command.process.send_signal(signal.SIGSTOP)
        await until_united()
        command.process.send_signal(signal.SIGCONT)
        live.append(gateways[command])

    async def lose_store(fault, recovery):
        fault()
        for gateway in live:
            await has_metric(gateway, "state_up", 0)
        await load.more(150)
        await asyncio.to_thread(recovery)

    async def kill_replica():
        mocks[0].process.kill()
        await load.more(150)
        mocks[0].start()

    await until_ready(*mocks, *commands)
    load = Load(lambda: live[next(turns) % len(live)], mock_prompt, mock_answer)
    async with load.running(clients=36):
        for faults in [
            [kill("router")],
            [lose_store(valkey.kill, valkey.start)],
            [freeze("router")],
            [lose_store(valkey.freeze, valkey.thaw), kill_replica()],
            [kill("follower")],
            [freeze("follower")],
        ]:
            await until_united()
            await asyncio.gather(*faults)
        await until_united()
    await eventually(lambda: valkey.places_taken() == 0)
    for command, gateway in gateways.items():
        await has_metric(gateway, "replica_requests_in_flight", 0)
        await has_metric(gateway, "held_requests", 0)
        await has_metric(gateway, "body_bytes", 0)
        explained = await gateway.admin.post("/explain?tenant=a", {"prompt": "a"})
        routers_view = json.loads(explained.data)["replicas"]
        assert [each["requests_in_flight"] for each in routers_view] == [0, 0, 0]
        assert "Traceback" not in command.output


@pytest.fixture
def start_replica(servers, llama, tmp_path):
    options = "--served-model-name=tiny", "--dtype=float32", "--threads=1", "--kv-blocks=256"
    return lambda *more: servers.enter_context(Command(tmp_path, "replica", llama, *options, *more))


async def greedy_load(servers, replica, choose_gateway):
    """The expected answers are one replica's, undisturbed."""
    direct, prompts = Client(servers.http, replica.url), [tiny.words(40, n) for n in range(8)]
    answers = {each: await direct.complete(each, max_tokens=40) for each in prompts}
    texts = {prompt: answer["choices"][0]["text"] for prompt, answer in answers.items()}
    return Load(choose_gateway, lambda rng: rng.choice(prompts), texts.get, max_tokens=40)


async def test_greedy_text_is_unchanged_through_chaos_over_real_replicas(
    servers, config, start_replica
):
    chaos = Chaos(servers, config, start_replica, 2)
    gateway = await chaos.start_gateway("tiny")
    load = await greedy_load(servers, chaos.replicas[0], lambda: gateway)
    async with load.running(clients=12):
        await load.more(20)
        await chaos.reset(chaos.replicas[1])
        await chaos.add(None)
        await chaos.kill(chaos.replicas[0])
        await chaos.until_whole()
        await load.more(20)
        await chaos.freeze(chaos.replicas[1])
        await chaos.until_whole()
    await chaos.check_at_rest(load)


@pytest.mark.lengthy
async def test_restarting_every_replica_and_both_gateways_fails_no_request(
    servers, tmp_path, start_replica
):
    replicas = [start_replica("--shutdown-delay=2") for _ in range(2)]
    arguments = "gateway", *(each.url for each in replicas), "--shutdown-delay=2"
    commands = [servers.enter_context(Command(tmp_path, *arguments)) for _ in range(2)]
    await until_ready(*replicas, *commands)
    gateways = {command: client_of(servers, command, "tiny") for command in commands}
    ready, turns = list(commands), itertools.count()

    async def balance():
        """As a Service does: a gateway gets requests while its readiness probe passes."""
        while True:
            for command, gateway in gateways.items():
                is_ready = False
                with contextlib.suppress(OSError, aiohttp.ClientError):
                    is_ready = (await gateway.get("/ready")).ok
                ready[:] = [each for each in ready if each is not command] + [command] * is_ready
            await asyncio.sleep(0.1)

    async def restart(command):
        command.process.terminate()
        assert await asyncio.to_thread(command.process.wait) == 0
        command.start()
        await until_ready(command)

    servers.callback(asyncio.create_task(balance()).cancel)
    load = await greedy_load(
        servers, replicas[0], lambda: gateways[ready[next(turns) % len(ready)]]
    )
    async with load.running(clients=8):
        for pair in zip(replicas, commands, strict=True):
            for gateway in gateways.values():
                await has_metric(gateway, "replica_healthy", 2)
            await load.more(20)
            await asyncio.gather(*map(restart, pair))
        await load.more(20)
    assert not any("failed this request" in command.output for command in commands)
    for command in (*commands, *replicas):
        command.process.send_signal(signal.SIGINT)  # which does not wait out the delay

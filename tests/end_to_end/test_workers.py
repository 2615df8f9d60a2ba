"""`--workers`, with real processes that are killed and stopped."""

import asyncio
import json
import signal

import aiohttp
import psutil
import pytest

from tests.support import tiny
from tests.support.commands import Command, has_ended
from tests.support.config_file import tenants
from tests.support.servers import Client, eventually, has_metric
from tests.support.stand_ins import BODY, PATH, Gate, echo

pytestmark = pytest.mark.slow


@pytest.fixture
def start(servers, llama, tmp_path):
    async def start(answer, *options):
        replica = await servers.stand_in(answer, root=str(llama))
        command = Command(tmp_path, "gateway", replica.url, "--workers=2", *options)
        servers.enter_context(command)
        await eventually(lambda: "Serving at" in command.output)
        gateway = Client(servers.http, command.url, headers={"Authorization": "Bearer a-key"})
        gateway.admin = Client(servers.http, command.admin_url)
        return command, gateway

    return start


def clients_of(worker, command):
    port = int(command.url.rpartition(":")[2])
    return sum(each.laddr.port == port and bool(each.raddr) for each in worker.net_connections())


async def test_dead_worker_is_replaced_and_gives_back_all_that_it_held(start, config):
    gate, file = Gate(), config.write(tenants=tenants(a={"max_concurrent_requests": 40}))["config"]
    command, gateway = await start(gate.answer, f"--config={file}", "--secret=s")
    asking = asyncio.gather(*(gateway.post(PATH, BODY) for _ in range(40)), return_exceptions=True)
    await eventually(lambda: gate.waiting == 40)
    victim, survivor = command.children()
    lost, kept = clients_of(victim, command), clients_of(survivor, command)
    assert min(lost, kept) > 0
    victim.kill()
    await has_metric(gateway, "replica_requests_in_flight", kept)
    more = asyncio.gather(*(gateway.post(PATH, BODY) for _ in range(lost)))
    await has_metric(gateway, "replica_requests_in_flight", 40)
    gate.open()
    assert sum(isinstance(each, aiohttp.ClientError) for each in await asking) == lost
    assert {each.status for each in await more} == {200}

    async def has_two():
        return len(await gateway.admin.metric("warmroute_worker_resident_bytes")) == 2

    await eventually(has_two)
    assert sum(await gateway.admin.metric("warmroute_worker_restarts_total")) == 1
    survivor.send_signal(signal.SIGSTOP)
    async with aiohttp.ClientSession() as http:
        assert (await Client(http, command.url).with_key("a-key").post(PATH, BODY)).status == 200
    survivor.send_signal(signal.SIGCONT)
    assert "was ended by SIGKILL" in command.output
    assert "Traceback" not in command.output


async def test_sigterm_lets_answers_finish_and_records_them(start, tmp_path):
    gate, recording = Gate(), tmp_path / "recording.jsonl"
    command, gateway = await start(gate.answer, f"--record={recording}")
    workers, body = command.children(), {"prompt": tiny.words(40, 0)}
    asking = asyncio.gather(*(gateway.post(PATH, body) for _ in range(10)))
    await eventually(lambda: gate.waiting == 10)
    command.process.terminate()
    await eventually(lambda: command.output.count("Stopping, once") == 2)
    gate.open()
    assert {each.status for each in await asking} == {200}
    assert await asyncio.to_thread(command.process.wait) == 0
    assert all(map(has_ended, workers))
    lines = [json.loads(line) for line in recording.read_text().splitlines()]
    assert len(lines) == 10
    assert len({each["hash_ids"][0] for each in lines}) == 1


async def test_gateway_is_unready_while_its_main_process_is_frozen(start):
    command, gateway = await start(echo)
    for number, status in ((signal.SIGSTOP, 503), (signal.SIGCONT, 200)):
        command.process.send_signal(number)

        async def has_status(status=status):
            return (await gateway.get("/ready")).status == status

        await eventually(has_status)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_worker_outlives_the_main_process(start, number):
    command, _ = await start(echo, "--secret=not-in-a-command-line")
    workers = command.children()
    assert len(workers) == 2
    assert not any("not-in" in " ".join(psutil.Process(each.pid).cmdline()) for each in workers)
    command.process.send_signal(number)
    await eventually(lambda: all(map(has_ended, workers)))
    assert "Traceback" not in command.output

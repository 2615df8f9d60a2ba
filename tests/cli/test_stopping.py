"""Draining a replica, and winding a server down."""

import asyncio

import pytest
from click.testing import CliRunner

from tests.support import tiny
from tests.support.servers import eventually, has_metric
from tests.support.stand_ins import BODY, EVENTS, PATH, Gate, echo, gateway_for
from warmroute_cli.main import main
from warmroute_core.ports import reserve_ports

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


def drain(port, *arguments):
    line = ["drain", *arguments, f"--admin-port={port}"]
    return asyncio.create_task(asyncio.to_thread(CliRunner().invoke, main, line))


async def test_drain_waits_until_the_replica_is_empty_and_can_be_undone(servers):
    gate = Gate()
    gateway = await gateway_for(servers, gate.answer, echo)
    port = gateway.admin.url.rpartition(":")[2]
    under_way = asyncio.create_task(gateway.complete("a"))
    await eventually(lambda: gate.waiting)
    draining = drain(port, gateway.replicas[0].url)
    await has_metric(gateway, "replica_healthy", 1)
    await gateway.replicas[0].probe_soon()
    assert {(await gateway.complete("a"))["replica"] for _ in range(4)} == {"r1"}
    assert not draining.done()
    gate.open()
    assert (await under_way)["replica"] == "r0"
    assert "r0 is empty" in (await draining).output
    assert (await drain(port, "r0", "--undo")).exit_code == 0
    assert {(await gateway.complete("a"))["replica"] for _ in range(4)} == {"r0", "r1"}

    assert "There are: r0 (http" in (await drain(port, "r7")).output
    assert "Check --host and --admin-port" in (await drain(*reserve_ports(1), "r0")).output


async def test_drain_ends_when_its_replica_restarts(servers):
    replica = await servers.stand_in(echo)
    gateway = await servers.gateway([replica])
    assert "get a 503" in (await drain(gateway.admin.url.rpartition(":")[2], "r0")).output
    await replica.stop()
    await eventually(lambda: not gateway.replicas[0].health.answers_probes)
    await servers.stand_in(echo, port=replica.port)
    await has_metric(gateway, "replica_healthy", 1)


async def test_stopping_gateway_turns_unready_sends_what_it_holds_and_finishes(servers):
    gate, page = Gate(EVENTS), 'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1'
    gateway = await servers.gateway([await servers.stand_in(gate.answer, pages={"/metrics": page})])
    bodies = [{"prompt": tiny.tokens(900, seed), "stream": True} for seed in range(3)]
    streams = asyncio.gather(*(gateway.post(PATH, body) for body in bodies))
    await has_metric(gateway, "held_requests", 2)
    stopping = asyncio.create_task(gateway.listener.wind_down(delay_s=2, timeout_s=60))
    await eventually(lambda: gate.waiting == 3)
    assert [(await gateway.get(path)).status for path in ("/ready", "/health")] == [503, 200]
    await eventually(lambda: not gateway.listener.server.is_serving)
    assert not stopping.done()
    gate.open()
    assert {response.data for response in await streams} == {EVENTS}
    await stopping


async def test_answer_that_outlasts_the_timeout_does_not_keep_it_running(servers, caplog):
    gate = Gate()
    gateway = await gateway_for(servers, gate.answer)
    stuck = asyncio.create_task(gateway.post(PATH, BODY))
    await eventually(lambda: gate.waiting)
    await gateway.listener.wind_down(delay_s=0, timeout_s=0.1)
    assert "Cutting off 1 request" in caplog.text
    stuck.cancel()

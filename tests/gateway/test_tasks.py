"""Background work that fails is logged and started again."""

import asyncio
import pkgutil

import pytest

from tests.support.servers import eventually
from tests.support.stand_ins import echo
from warmroute_gateway.tasks import Supervisor

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


async def test_work_runs_again_until_it_returns_and_closing_cancels_the_rest(caplog):
    tasks, outcomes = Supervisor(), [KeyError("first"), OSError("second"), None, None]

    async def work():
        if error := outcomes.pop(0):
            raise error

    endless = tasks.start("Waiting", asyncio.Event().wait)
    await tasks.start("Counting", work)
    assert outcomes == [None]
    assert [(each.message, each.exc_info[0]) for each in caplog.records] == [
        ("Counting failed, and starts again", kind) for kind in (KeyError, OSError)
    ]
    await tasks.close()
    assert endless.cancelled()


async def test_tokenizer_search_that_crashes_is_not_repeated(servers, monkeypatch, caplog):
    async def crash(*_):
        raise RuntimeError("a fault")

    monkeypatch.setattr("warmroute_gateway.catalog.tokenizers.TokenizerFinder._search", crash)
    gateway = await servers.gateway([await servers.stand_in(echo)])
    for _ in range(3):
        await gateway.replicas[0].probe_soon()
    assert [each for each in caplog.messages if "tokenizer" in each] == [
        "Finding a tokenizer failed"
    ]
    assert (await gateway.post("/v1/completions", {"prompt": "a"})).status == 200


@pytest.mark.parametrize(
    ("function", "task"),
    [
        ("fleet.prober.Prober._scrape", "Probing r0"),
        ("fleet.zmq_events.follow", "Following the events of r0"),
        ("relay.relay.Upstreams.sweep", "Timing out silent replicas"),
        ("catalog.catalog.Catalog.fit_caches", "Sizing the prompt caches"),
        ("fleet.adapters.Adapters.reconcile_soon", "Reconciling adapters"),
        ("monitoring.model_stats.ModelStats.end_period", "Keeping the live page's history"),
    ],
)
async def test_each_background_task_outlives_a_fault(servers, monkeypatch, caplog, function, task):
    original = pkgutil.resolve_name(path := f"warmroute_gateway.{function}")
    monkeypatch.setattr("warmroute_gateway.monitoring.model_stats.PERIOD_S", 0.02)
    calls = []

    def fails_once_in_its_task(*arguments):
        if asyncio.current_task().get_name() == task:
            calls.append(arguments)
            if len(calls) == 1:
                raise RuntimeError("a fault")
        return original(*arguments)

    monkeypatch.setattr(path, fails_once_in_its_task)
    gateway = await servers.gateway([await servers.stand_in(echo)])
    await eventually(lambda: len(calls) > 1 and gateway.fleet.ready)
    assert f"{task} failed, and starts again" in caplog.text
    assert (await gateway.post("/v1/completions", {"prompt": "a"})).status == 200

"""Adapters that the gateway loads on its replicas."""

import asyncio
import json
import shutil

import pytest

from tests.support import tiny
from tests.support.servers import cached, error_of, eventually, token_ids
from tests.support.stand_ins import BODY, PATH, echo

pytestmark = pytest.mark.usefixtures("hurried")

PROMPT = tiny.tokens(100, seed=0)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def pefts_answer(llama, folder):
    return tiny.stock_greedy(tiny.stock_model(llama, folder), PROMPT, 4)


async def adapters_on(replica):
    return [entry["id"] for entry in json.loads((await replica.get("/v1/models")).data)["data"][1:]]


async def test_declared_adapter_is_on_its_homes_and_comes_back_after_a_restart(
    servers, llama, adapters, config
):
    replicas = [await servers.replica(llama) for _ in range(3)]
    gateway = await servers.gateway(replicas, **config.write(adapters=dict(adapters[:1])))
    homes = [replica for replica in replicas if await adapters_on(replica) == ["red"]]
    assert len(homes) == 2
    for home in homes:
        await home.stop()
    expected = pefts_answer(llama, adapters[0][1])
    assert token_ids(await gateway.complete(PROMPT, model="red")) == expected
    restarted = await servers.replica(llama, port=homes[0].port)
    await eventually(lambda: adapters_on(restarted))

    config.write()

    async def has_gone():
        return "red" not in gateway.fleet.entries() and not await adapters_on(restarted)

    await eventually(has_gone)


async def test_adapter_that_another_loaded_and_a_restart_lost_is_served_elsewhere(
    servers, llama, adapters
):
    replicas = [await servers.replica(llama, lora=adapters[:1]) for _ in range(2)]
    gateway = await servers.gateway(replicas, policy="round-robin")
    await replicas[0].stop()
    await servers.replica(llama, port=replicas[0].port)
    assert {(await gateway.complete(PROMPT, model="red"))["replica"] for _ in range(4)} == {"r1"}


async def test_new_weights_under_an_old_name_and_path_get_no_credit(
    servers, llama, adapters, tmp_path
):
    gateway = await servers.gateway([await servers.replica(llama) for _ in range(2)])
    asked = {"lora_name": "x", "lora_path": str(tmp_path), "load_inplace": True}
    for _, folder in adapters[:2]:
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        loaded = await gateway.admin.post(LOAD, asked)
        assert json.loads(loaded.data)["replicas"] == ["r0", "r1"]
        answers = [await gateway.complete(PROMPT, model="x") for _ in range(2)]
        assert [(each["predicted"], cached(each)) for each in answers] == [(0, 0), (96, 96)]
        assert token_ids(answers[1]) == pefts_answer(llama, folder)
    assert (await gateway.admin.post(UNLOAD, {"lora_name": "x"})).status == 200
    assert (await gateway.post(PATH, BODY | {"model": "x"})).status == 404


async def test_engine_that_knows_only_the_name_gets_a_new_salt_for_new_weights(
    servers, llama, config
):
    models, loads = [{"id": "tiny", "root": llama, "owned_by": "vllm"}], []

    async def engine(request):
        if request.path == LOAD:
            loads.append(await request.json())
            models[1:] = [{"id": "x", "parent": "tiny"}]
        return await echo(request)

    async def salt():
        return json.loads((await gateway.complete(PROMPT, model="x"))["body"])["cache_salt"]

    replica = await servers.stand_in(engine, pages={"/v1/models": {"data": models}})
    gateway = await servers.gateway([replica], **config.write(adapters={"x": "/x"}))
    before = {await salt() for _ in range(2)}
    config.write(adapters={"x": {"path": "/x", "revision": 2}})
    await eventually(lambda: len(loads) == 2 and not gateway.replicas[0].slots.lock.locked())
    after = {await salt() for _ in range(2)}
    assert (len(before), len(after), before & after) == (1, 1, set())


async def test_more_adapters_than_slots_take_turns(servers, llama, adapters, config):
    replica = await servers.replica(llama, max_loras=2)
    gateway = await servers.gateway([replica], **config.write(adapters=dict(adapters)))
    assert {"red", "green", "blue"} < gateway.fleet.entries().keys()
    expected = {name: pefts_answer(llama, folder) for name, folder in adapters}

    async def ask(name):
        assert token_ids(await gateway.complete(PROMPT, model=name)) == expected[name]
        assert len(await adapters_on(replica)) <= 2

    await asyncio.gather(*map(ask, [*expected] * 4))


async def test_mistakes_in_the_file_spare_what_works_and_show(
    servers, llama, adapters, config, caplog
):
    replica = await servers.replica(llama)
    gateway = await servers.gateway([replica], **config.write(adapters=dict(adapters[:1])))
    assert await gateway.admin.metric("warmroute_adapter_replicas", adapter="red") == [1]
    config.write(adapters={"red": "/nowhere", "tiny": adapters[1][1]})
    await eventually(lambda: caplog.text.count("Cannot load adapter") >= 2)
    assert await gateway.admin.metric("warmroute_adapter_replicas") == [0, 0]
    for model, folder in (("tiny", None), adapters[0]):
        assert token_ids(await gateway.complete(PROMPT, model=model)) == pefts_answer(llama, folder)


async def test_undeclared_adapters_that_take_every_slot_are_named(
    servers, llama, adapters, config, caplog
):
    replica = await servers.replica(llama, max_loras=1, lora=adapters[:1])
    gateway = await servers.gateway([replica], **config.write(adapters=dict(adapters[1:2])))
    assert "undeclared adapters" in error_of(await gateway.post(PATH, BODY | {"model": "green"}))[1]
    assert "['red']" in caplog.text
    await gateway.admin.post(UNLOAD, {"lora_name": "red"})
    await gateway.complete(PROMPT, model="green")


async def test_bad_loads_name_the_cause_and_change_nothing(servers, llama, adapters, config):
    replica, folder = await servers.replica(llama), adapters[1][1]
    gateway = await servers.gateway([replica], **config.write(adapters=dict(adapters[:1])))
    await gateway.admin.post(LOAD, {"lora_name": "x", "lora_path": folder})
    for path, body, status, cause in [
        (LOAD, {"lora_name": "y"}, 400, "lora_path"),
        (LOAD, {"lora_name": "y", "lora_path": "/nowhere"}, 400, "/nowhere"),
        (LOAD, {"lora_name": "x", "lora_path": "/nowhere", "load_inplace": True}, 400, "/nowhere"),
        (LOAD, {"lora_name": "x", "lora_path": folder}, 400, "already loaded"),
        (LOAD, {"lora_name": "tiny", "lora_path": folder}, 400, "base model"),
        (UNLOAD, {"lora_name": "red"}, 409, "config file"),
        (UNLOAD, {"lora_name": "y"}, 404, "not loaded"),
    ]:
        got, message = error_of(await gateway.admin.post(path, body))
        assert (got, cause in message) == (status, True), message
    assert list(gateway.fleet.entries()) == ["tiny", "red", "x"]
    assert token_ids(await gateway.complete(PROMPT, model="x")) == pefts_answer(llama, folder)


@pytest.mark.parametrize("path", [LOAD, UNLOAD, "/drain", "/undrain"])
async def test_untrusted_caller_needs_the_admin_token(servers, path):
    admin, headers = (await servers.gateway([], admin_token="t")).admin, {"Origin": "null"}
    assert (await admin.post(path, {}, headers=headers)).status == 401
    assert (
        await admin.post(path, {}, headers=headers | {"Authorization": "Bearer t"})
    ).status == 400


async def test_adapter_with_a_base_models_name_is_not_loaded(servers, config):
    loads = []

    async def answer(request):
        loads.extend([request] * (request.path == LOAD))
        return await echo(request)

    cards = [{"id": name, "root": "tiny", "owned_by": "vllm"} for name in ("tiny", "short")]
    replica = await servers.stand_in(answer, pages={"/v1/models": {"data": cards}})
    gateway = await servers.gateway([replica], **config.write(adapters={"short": "/red"}))
    await gateway.fleet.adapters.reconcile(gateway.replicas[0])
    assert len(loads) == 0

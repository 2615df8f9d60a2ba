"""An operator's slips are pointed out."""

import json
from collections import Counter

import pytest

from tests.support import tiny
from tests.support.commands import operate
from tests.support.config_file import tenants
from tests.support.servers import eventually, has_metric
from tests.support.stand_ins import echo

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")


async def serving(servers, *names, engine="vllm", **fields):
    cards = [{"id": name, "root": names[0], "owned_by": engine} | fields for name in names]
    return await servers.stand_in(echo, pages={"/v1/models": {"data": cards}})


async def warnings_of(gateway):
    found = json.loads((await gateway.admin.get("/stats")).data)["warnings"]
    return " ".join(each for each in found if "routed by text" not in each)


@pytest.mark.parametrize(
    "adapters",
    [{"red": {"path": "/red", "revision": 2}}, {"red": "/other"}, {"red": "/red", "blue": "/blue"}],
)
async def test_change_to_an_adapter_with_no_clear_base_model_is_refused(
    servers, config, caplog, adapters
):
    replicas = [await serving(servers, name) for name in ("qwen", "llama")]
    gateway = await servers.gateway(replicas, **config.write(adapters={"red": "/red"}))
    assert "it needs a `model`" in await warnings_of(gateway)
    config.write(adapters=adapters, models=["new"])
    await has_metric(gateway, "config_valid", 0)
    assert "it needs a `model`, since there are several: llama, qwen" in caplog.text
    assert gateway.file.settings.models == {}
    config.write(adapters={"red": "/red"}, models=["new"])
    await eventually(lambda: gateway.file.settings.models.keys() == {"new"})


@pytest.mark.parametrize(
    ("engine", "keys", "warning"),
    [
        ("vllm", {"adapters": {"red": {"path": "/r", "model": "typo"}}}, "There are: qwen"),
        ("vllm", {"adapters": {"qwen": "/r"}}, "a base model has that name"),
        ("llamacpp", {"adapters": {"red": "/r"}}, "cannot load adapters"),
        ("vllm", {"tenants": tenants(a={"weight": 3}, b={})}, "`weight` has no effect"),
        ("vllm", {"load_routed_paths": ["/v1/completions"]}, "always routed by prefix"),
    ],
)
async def test_setting_that_has_no_effect_is_shown_and_logged_once(
    servers, config, caplog, engine, keys, warning
):
    replica = await serving(servers, "qwen", engine=engine)
    gateway = await servers.gateway([replica], policy="round-robin", **config.write())
    assert await warnings_of(gateway) == ""
    config.write(**keys)
    await eventually(lambda: warning in caplog.text)
    assert warning in await warnings_of(gateway)
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(
    ("others", "down"),
    [
        ([], "'m', 'short' are"),
        ([["other"]], "'m', 'short' are"),
        ([["m"]], "'short' is"),
        ([["short", "m"]], None),
    ],
)
async def test_draining_the_last_replica_of_a_name_says_that_it_is_down(
    servers, caplog, others, down
):
    replicas = [await serving(servers, *names) for names in (["m", "short"], *others)]
    gateway = await servers.gateway(replicas)
    printed = (await operate(gateway, "drain", "r0")).output
    answer = json.loads((await gateway.admin.get("/drain?replica=r0")).data)
    assert answer["others_in_service"] == (down is None)
    for shown in (printed, caplog.text, answer["warning"] or "", await warnings_of(gateway)):
        assert (f"{down} down" in shown) if down else (" down" not in shown)


async def joined(servers, config, newcomer, warm_up, **keys):
    """A gateway of two replicas that a third has joined, and that one's name."""
    urls = [(await serving(servers, "tiny", "short", max_model_len=9000)).url for _ in range(2)]
    gateway = await servers.gateway([], **config.write(replicas=urls, **keys))
    before = set(gateway.fleet.replicas)
    for seed in range(warm_up):
        await gateway.with_key("a-key").chat(tiny.words(50, f"old {seed}"))
    config.write(replicas=[*urls, newcomer.url], **keys)
    await has_metric(gateway, "replica_healthy", 3)
    return gateway, (set(gateway.fleet.replicas) - before).pop()


@pytest.mark.parametrize("warm_up", [0, 10])
@pytest.mark.parametrize(
    ("keys", "fields", "system"),
    [
        ({"tenants": tenants(a={})}, {}, 0),
        ({"tenants": tenants(a={})}, {}, 300),
        ({}, {"cache_salt": "s"}, 300),
    ],
)
async def test_new_replica_gets_a_share_of_one_tenants_new_chats(
    servers, config, warm_up, keys, fields, system
):
    gateway, name = await joined(servers, config, await serving(servers, "tiny"), warm_up, **keys)
    client, used = gateway.with_key("a-key"), Counter()
    for seed in range(30):
        chat = [{"role": "system", "content": tiny.words(system, "system")}]
        chat.append({"role": "user", "content": tiny.words(50, seed)})
        used[(await client.chat(chat, **fields))["replica"]] += 1
    assert used[name] >= 4


@pytest.mark.parametrize(
    ("names", "card", "keys", "asked", "cause"),
    [
        (["tiny"], {}, {}, {"model": "short"}, "it does not serve 'short'"),
        (["tiny"], {"engine": "llamacpp"}, {"tenants": tenants(a={})}, {}, "ignores `cache_salt`"),
        (["tiny", "short"], {"max_model_len": 64}, {}, {"max_tokens": 99}, "context of 64 tokens"),
    ],
)
async def test_new_replica_that_gets_nothing_is_named_with_the_cause(
    servers, config, monkeypatch, names, card, keys, asked, cause
):
    monkeypatch.setattr("warmroute_gateway.routing.slow_start.SLOW_START_REQUESTS", 3)
    gateway, name = await joined(servers, config, await serving(servers, *names, **card), 0, **keys)
    assert await warnings_of(gateway) == ""
    for seed in range(12):
        await gateway.with_key("a-key").chat(tiny.words(20, seed), **asked)
    warning = await warnings_of(gateway)
    assert warning.startswith(f"{name} has had no request since it joined")
    assert cause in warning

"""Stored responses, in a process and in a real Valkey."""

import random

import pytest

from warmroute_core.overload.loop_lag import LoopLag
from warmroute_gateway.responses.store import ResponseStore, StoredResponse
from warmroute_gateway.state.shared_responses import SharedResponseStore
from warmroute_gateway.state.store import Store

BUDGET_BYTES = 200_000


async def shared(servers, valkey, secret="secret"):
    store = Store(valkey.url, LoopLag(), lambda: None)
    servers.push_async_callback(store.close)
    store.mark_up()
    return SharedResponseStore(lambda: BUDGET_BYTES, store, secret)


@pytest.fixture(params=["here", "shared"])
def new_store(request, servers):
    valkey = request.getfixturevalue("valkey") if request.param == "shared" else None

    async def make():
        return await shared(servers, valkey) if valkey else ResponseStore(lambda: BUDGET_BYTES)

    return make


def response(name, conversation):
    output = {f"item of {name}": conversation[-1]}
    return StoredResponse(name, False, f"body of {name}".encode(), output, conversation)


async def has(store, tenant, name):
    return bool(await store.find(tenant, [name], "body"))


async def test_whatever_is_still_there_is_whole_through_branches_deletions_and_evictions(new_store):
    store, rng, made = await new_store(), random.Random(0), {}
    for number in range(400):
        tenant = rng.choice(["a", "b", None])
        own = [each for (owner, _), each in made.items() if owner == tenant][-10:]
        before = rng.choice(own).conversation if own and rng.random() < 0.8 else []
        new = response(f"r{number}", [*before, rng.randbytes(rng.randrange(1, 2000))])
        if own and rng.random() < 0.1:
            new = StoredResponse(rng.choice(own).id, is_deleted=True)
        await store.put(tenant, new)
        made[tenant, new.id] = new
    kept = 0
    for (tenant, name), stored in made.items():
        for found in await store.find(tenant, [name], "conversation"):
            assert (found.conversation, found.is_deleted) == (
                stored.conversation,
                stored.is_deleted,
            )
            assert [e.body for e in await store.find(tenant, [name], "body")] == [stored.body]
            by_item = await store.find(tenant, [f"item of {name}"], "output")
            assert [each.output for each in by_item] == [stored.output] * (not stored.is_deleted)
            kept += 1
        assert not await has(store, "stranger", name)
    assert 30 < kept < 200


async def test_conversation_that_is_sent_whole_each_time_is_stored_once(new_store):
    store, items = await new_store(), [b"a" * 50_000]
    for number in range(40):
        await store.put(None, response(f"r{number}", items := [*items, b"%d" % number]))
    assert await has(store, None, "r0")


async def test_flood_pushes_out_only_its_own_tenants_least_used(new_store):
    store = await new_store()
    for tenant, name in (("quiet", "old"), ("loud", "used"), ("loud", "unused")):
        await store.put(tenant, response(name, [name.encode()]))
    for number in range(100):
        await store.put("loud", response(f"r{number}", [b"%9999d" % number]))
        assert await has(store, "loud", "used")
    assert await has(store, "quiet", "old") and not await has(store, "loud", "unused")


async def test_valkey_holds_no_text_or_id_and_nothing_of_what_is_deleted(servers, valkey):
    store = await shared(servers, valkey)
    await store.put("the tenant", response("resp_1", [b"the question " * 500, b"the answer"]))
    held = str(valkey.contents())
    assert len(held) > 6000 and "the " not in held and "resp_1" not in held and "dGhl" not in held
    assert await has(await shared(servers, valkey), "the tenant", "resp_1")
    assert not await has(await shared(servers, valkey, "another secret"), "the tenant", "resp_1")
    await store.put("the tenant", StoredResponse("resp_1", is_deleted=True))
    assert len(str(valkey.contents())) < 1000


async def test_what_is_made_while_valkey_is_down_stays_with_its_gateway(servers, valkey):
    store = await shared(servers, valkey)
    valkey.kill()
    await store.put(None, response("r", [b"a"]))
    assert await has(store, None, "r")

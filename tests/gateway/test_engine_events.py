"""Stock engines' KV events, in each release's encoding."""

import json
import random
from pathlib import Path

import msgspec
import pytest

from tests.support.bench import Bench
from warmroute_core.events import AllBlocksCleared, BlockRemoved, BlockStored
from warmroute_gateway.engines.kv_events import EngineEventDecoder

BIG = 2**63 + 5
STORE = {
    "type": "BlockStored",
    "block_hashes": [BIG, 7],
    "parent_block_hash": None,
    "token_ids": [1, 2, 3, 4],
    "block_size": 2,
    "lora_id": None,
    "medium": "GPU",
}
REMOVE = {"type": "BlockRemoved", "block_hashes": [7], "medium": "GPU"}
OLD, SALTED = list(STORE.values()), [["s"], None]
GROUP = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
ENCODINGS = {
    "vllm 0.9": (OLD[:-1], ["BlockRemoved", [7]], None),
    "vllm 0.19": ([*OLD, None, SALTED], ["BlockRemoved", [7], "GPU"], "s"),
    "vllm 0.23": ([*OLD, None, SALTED, *GROUP.values(), None], [*REMOVE.values(), 0], "s"),
    "vllm 0.35": (STORE | GROUP | {"extra_keys": SALTED}, REMOVE | {"group_idx": 0}, "s"),
    "sglang 0.5.12": (OLD, list(REMOVE.values()), None),
    "sglang 0.5.19": ([*OLD, {"cache_salt": "s"}], list(REMOVE.values()), "s"),
    "sglang 1.0": (STORE | {"cache_salt": "s"}, REMOVE, "s"),
}


def decode(*events):
    return EngineEventDecoder().decode(msgspec.msgpack.encode([1.5, events, 0]))


@pytest.mark.parametrize("release", ENCODINGS)
def test_each_release_decodes_to_the_same_events(release):
    store, remove, salt = ENCODINGS[release]
    clear = {"type": "AllBlocksCleared"} if isinstance(store, dict) else ["AllBlocksCleared"]
    assert decode(store, remove, clear) == [
        BlockStored([BIG, 7], None, [1, 2, 3, 4], 2, None, salt),
        BlockRemoved([7]),
        AllBlocksCleared(),
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"lora_name": "a", "extra_keys": [["a"], ["a"]]}, {"lora_name": "a", "cache_salt": None}),
        ({"lora_name": "a", "extra_keys": [["a", "a"], ["a"]]}, {"cache_salt": "a"}),
        ({"cache_salt": "mixed", "request_cache_salt": None}, {"cache_salt": None}),
        ({"block_hashes": [b"\1\0", -5]}, {"block_hashes": [256, -5]}),
        ({"token_ids": [[1, 2], [2, 3], [3, 4], [4, 5]]}, {"token_ids": [1, 2, 3, 4]}),
        ({"extra_keys": [None, [["image", 0]]]}, {"token_ids": [1, 2], "block_hashes": [BIG]}),
        ({"token_ids": [1, 2, 3, 1_000_007]}, {"token_ids": [1, 2]}),
    ],
)
def test_salts_adapters_digests_pairs_and_media(fields, expected):
    [event] = decode(STORE | fields)
    assert {name: getattr(event, name) for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_cache_spec_kind": "sliding_window"},
        {"block_hashes": [7]},
        {"token_ids": []},
        {"medium": "TAPE"},
        {"locality": "REMOTE"},
        {"lora_id": 3},
        {"extra_keys": [[["image", 0], "s"], None]},
        {"type": "SomethingNew"},
    ],
)
def test_store_that_no_prompt_could_be_matched_to_is_left_out(fields):
    assert decode(STORE | fields) == []


def test_hybrid_model_is_followed_through_its_full_attention_group_alone():
    mamba, full = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}, GROUP | {"group_idx": 1}
    events = decode(STORE | mamba, STORE | full, REMOVE | {"group_idx": 0}, REMOVE | full)
    assert [type(event) for event in events] == [BlockStored, BlockRemoved]


def test_block_is_held_until_its_last_copy_is_removed():
    bench, ids = Bench(replicas=1), list(range(17))
    [endpoint] = bench.endpoints
    endpoint.index.is_subscribed = True
    for event in [BlockStored([1], None, ids[:16], 16)] * 2 + [BlockRemoved([1])]:
        endpoint.apply(event, 0)
    assert bench.predicted(ids) == 16
    endpoint.apply(BlockRemoved([1]), 0)
    assert bench.predicted(ids) == 0


@pytest.mark.parametrize(("engine_size", "hit"), [(1, 1056), (64, 1024), (528, 1056)])
def test_any_block_size_is_cut_again_to_the_gateways(engine_size, hit):
    bench, ids = Bench(replicas=1), list(range(1060))
    [endpoint] = bench.endpoints
    endpoint.index.engine_block_size, blocks = engine_size, 1060 // engine_size
    endpoint.apply(
        BlockStored(list(range(blocks)), None, ids[: blocks * engine_size], engine_size), 0
    )
    assert bench.predicted([*ids, 5]) == hit


def test_recorded_vllm_events_predict_its_recorded_hits():
    capture = json.loads(
        Path(__file__).with_name("captures").joinpath("vllm-events.json").read_text()
    )
    bench, decoder, predicted = Bench(replicas=1), EngineEventDecoder(), []
    [endpoint] = bench.endpoints
    endpoint.index.is_subscribed = True
    for step in capture["steps"]:
        events = [
            event for data in step["payloads"] for event in decoder.decode(bytes.fromhex(data))
        ]
        if events[0] == AllBlocksCleared():  # vLLM tells of a reset with its next step
            endpoint.apply(events.pop(0), 0)
        prompt = bench.prompt(capture["prompt"], salt=step["cache_salt"])
        predicted.append(endpoint.index.cached_tokens(prompt, 0))
        for event in events:
            endpoint.apply(event, 0)
        assert endpoint.index.cached_tokens(prompt, 0) == 48
    usages = [step["usage"]["prompt_tokens_details"] for step in capture["steps"]]
    assert predicted == [usage["cached_tokens"] for usage in usages] == [0, 48, 0, 0]


def test_damaged_batch_is_refused_or_applied_and_never_crashes():
    rng, refused = random.Random(0), 0
    [endpoint] = Bench(replicas=1).endpoints
    for _ in range(20_000):
        payload = bytearray(msgspec.msgpack.encode([1.5, rng.choice([*ENCODINGS.values()])[:2], 0]))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        try:
            events = EngineEventDecoder().decode(bytes(payload))
        except ValueError:
            refused += 1
            continue
        for event in events:
            endpoint.apply(event, 0)
    assert 0 < refused < 20_000

"""A replica says which weights it has, and goes on with a stream only on the same ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.servers import token_ids
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.model.weights_digest import checkpoint_digest


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def digest_of(folder, **settings):
    return checkpoint_digest(ReplicaConfig(str(folder), **settings), torch.device("cpu"))


async def listed(replica):
    entries = json.loads((await replica.get("/v1/models")).data)["data"]
    return [each["weights_digest"] for each in entries]


def nudge_one_weight(folder):
    weights = load_file(folder / "model.safetensors")
    row = weights["model.layers.1.mlp.up_proj.weight"][37]
    row[5] = torch.nextafter(row[5], torch.tensor(9.0))
    save_file(weights, folder / "nudged", {"format": "pt"})
    (folder / "nudged").replace(folder / "model.safetensors")


def test_smallest_change_to_a_weight_or_a_setting_changes_the_digest(llama, copy):
    digests = [digest_of(llama), digest_of(llama, load_format="dummy")]
    nudge_one_weight(copy)
    digests.append(digest_of(copy))
    file = copy / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    assert len({*digests, digest_of(copy)}) == 4


def test_sharding_and_files_that_are_not_loaded_make_no_difference(llama, tmp_path):
    tiny.stock_model(llama).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    save_file({"a": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert digest_of(tmp_path) == digest_of(llama)


def test_pickled_weights_are_told_apart_too(llama, copy):
    (copy / "model.safetensors").unlink()
    digests = []
    for value in (1.0, 1.0, 2.0):
        torch.save({"weight": torch.tensor(value)}, copy / "pytorch_model.bin")
        digests.append(digest_of(copy))
    assert digests[0] == digests[1] != digests[2]


async def test_digest_follows_content_and_not_names_paths_or_dtype(servers, llama, adapters, copy):
    (_, red), (_, green) = adapters[:2]
    base, one, other = await listed(await servers.replica(llama, lora=adapters[:2]))
    assert len({base, one, other}) == 3
    swapped = {"served_model_name": "b", "lora": (("red", green), ("green", red))}
    elsewhere = await servers.replica(str(copy), dtype="bfloat16", **swapped)
    assert await listed(elsewhere) == [base, other, one]


@pytest.mark.parametrize("change", ["weight", "tokenizer", "template"])
async def test_stream_is_resumed_on_the_same_weights_alone(servers, llama, adapters, copy, change):
    if change == "weight":
        nudge_one_weight(copy)
    elif change == "tokenizer":
        tiny.sentencepiece_tokenizer().save_pretrained(copy)
    template = "Hello. " + tiny.CHAT_TEMPLATE if change == "template" else None
    same = await servers.replica(llama, lora=adapters[:1])
    changed = await servers.replica(str(copy), lora=adapters[:1], chat_template=template)
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for model, digest in zip(("tiny", "red"), await listed(same), strict=True):
        for path, prompt in (("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", chat)):
            asked = prompt | {"model": model, "temperature": 0, "max_tokens": 4, "ignore_eos": True}
            whole = token_ids(await same.ask(path, asked | {"return_token_ids": True}))
            resume = {"id": "a", "created": 1, "token_ids": whole[:2], "weights_digest": digest}
            asked |= {"stream": True, "warmroute_resume": resume}
            assert [token_ids(each)[0] for each in await same.stream(path, asked)] == whole[2:]
            refused = await changed.post(path, asked)
            assert (refused.status, refused.content_type) == (409, "application/json")

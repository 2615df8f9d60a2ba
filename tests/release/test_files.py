"""The files that each release wrote or accepted still open, and mean what they did."""

import gzip
import json
import shutil

import pytest
from ruamel.yaml import YAML

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.releases import RELEASES, key_paths, listed
from tests.support.servers import cached, has_metric, token_ids
from tests.support.traces import found_by

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

FIGURES = (
    *("requests", "duration_s", "prompt_tokens", "output_tokens", "distinct_tokens"),
    *("block_size", "max_hit_rate", "recorded_hit_rate"),
)


def test_config_file_has_every_key_of_its_release(release):
    content = YAML(typ="safe").load(release / "config.yaml")
    for section in ("adapters", "tenants"):
        content[section] = {"*": next(iter(content[section].values()))}
    assert listed(release, "config_keys") - set(key_paths(content)) == set()


@pytest.mark.usefixtures("hurried")
async def test_config_file_takes_effect(release, servers, llama, adapters, config):
    replica, settings = await servers.replica(llama), config.write()
    text = (release / "config.yaml").read_text().replace("http://gpu-a:8100", replica.url)
    config.path.write_text(text.replace("/adapters/support", adapters[0][1]))
    gateway = await servers.gateway([], **settings)
    for adapter in ("support", "short"):
        await has_metric(gateway, "adapter_replicas", 1, adapter=adapter)

    async def status(path="/v1/completions", key="secret", **fields):
        body = {"model": "tiny", "max_tokens": 1} | (fields or {"prompt": "a"})
        return (await gateway.with_key(key).post(path, body)).status

    assert await status(key="other") == 401
    models = {"tiny": 200, "support": 200, "short": 403, "planned": 503}
    assert {name: await status(model=name, prompt="a") for name in models} == models
    messages = [{"role": "user", "content": "a"}]
    assert await status("/v1/messages/count_tokens", messages=messages) == 200
    assert await status("/tokenize") == 404
    assert [await status(prompt=tiny.tokens(200, seed=0)) for _ in range(2)][1] == 429


@pytest.fixture
async def recording(release, new_release, servers, llama, adapters, config):
    """A new release writes it here, in two runs of a gateway, and with its analysis."""
    path = release / "recording.jsonl.gz"
    if release == new_release and not path.exists():
        replica = await servers.replica(llama, lora=adapters)
        settings = config.write(tenants=tenants(a={}, b={}))
        for _ in range(2):
            gateway = await servers.gateway([replica], record=str(path), **settings)
            for key, model in (("a-key", "tiny"), ("b-key", "tiny"), ("b-key", "red")):
                await gateway.with_key(key).complete(tiny.tokens(40, seed=0), model=model)
            await gateway.stop()
        found = found_by("analyze", path)
        figures = {name: found[name] for name in FIGURES}
        (release / "analysis.json").write_text(json.dumps(figures, indent=2) + "\n")
    return path.read_bytes()


@pytest.mark.parametrize("unpack", [bytes, gzip.decompress], ids=["gzipped", "plain"])
def test_recording_gives_the_analysis_that_it_gave(release, recording, unpack, tmp_path):
    (path := tmp_path / "recording").write_bytes(unpack(recording))
    found, expected = found_by("analyze", path), json.loads((release / "analysis.json").read_text())
    assert {name: found[name] for name in expected} == expected


@pytest.mark.usefixtures("compute_speed")
async def test_disk_cache_hits_and_gives_the_same_answer(release, new_release, servers, tmp_path):
    model, prompt = tiny.save_fixed_model(tmp_path / "model"), list(range(10, 19))
    kept = release / "disk_cache"
    if release == new_release and not kept.exists():
        writer = await servers.replica(model, block_size=4, disk_cache=str(kept))
        await writer.complete(prompt, max_tokens=1)
        await writer.stop()
    folder = shutil.copytree(kept, tmp_path / "cache")
    replica = await servers.replica(model, block_size=4, disk_cache=str(folder))
    answer = await replica.complete(prompt)
    expected = tiny.stock_greedy(tiny.stock_model(model), prompt, 4)
    assert (cached(answer), token_ids(answer)) == (8, expected)

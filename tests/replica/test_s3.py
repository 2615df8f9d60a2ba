"""The disk cache in a bucket, on a real MinIO."""

import contextlib
import itertools
import os
import signal
import subprocess
import urllib.request

import boto3
import pytest

from tests.support.commands import wait_until
from tests.support.peers import hold_no_blocks, prompt_of
from tests.support.servers import cached, eventually, token_ids
from warmroute_core.errors import StartupError
from warmroute_core.ports import reserve_ports

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compute_speed")]
PROMPT = prompt_of(200)
_numbers = itertools.count()


@pytest.fixture(scope="module")
def minio(tool, tmp_path_factory):
    [port], folder = reserve_ports(1), tmp_path_factory.mktemp("minio")
    quiet = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(folder)}
    line = [tool("minio"), "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(line, env=os.environ | quiet) as process:
        process.url = f"http://127.0.0.1:{port}"

        def is_ready():
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"{process.url}/minio/health/cluster").status == 200

        try:
            wait_until(is_ready)
            yield process
        finally:
            process.kill()


class Bucket:
    def __init__(self):
        self.name, self.client = f"bucket-{next(_numbers)}", boto3.session.Session().client("s3")
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}/kv"

    def objects(self):
        return self.client.list_objects_v2(Bucket=self.name).get("Contents", [])

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)


@pytest.fixture
def bucket(minio, monkeypatch):
    settings = {
        "ENDPOINT_URL": minio.url,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (
        settings | dict.fromkeys(("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"), "minioadmin")
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return Bucket()


@pytest.fixture
async def text(servers, llama, bucket):
    """Of a replica that has written the prompt and gone."""
    writer = await servers.replica(llama, disk_cache=bucket.url)
    answer = await writer.complete(PROMPT)
    await eventually(lambda: len(bucket.objects()) == 12)
    await writer.stop()
    return token_ids(answer)


async def test_new_replica_serves_what_another_wrote(servers, llama, bucket, text):
    reader = await servers.replica(llama, disk_cache=bucket.url)
    assert cached(await reader.complete(PROMPT, cache_salt="another")) == 0
    answer = await reader.complete(PROMPT)
    assert (cached(answer), token_ids(answer)) == (192, text)
    bucket.put("kv/v1/notes.txt", b"not ours")
    assert (await reader.post("/reset_prefix_cache?reset_external=true")).status == 200
    assert [each["Key"] for each in bucket.objects()] == ["kv/v1/notes.txt"]


async def test_damaged_objects_are_computed_and_written_again(servers, llama, bucket, text):
    for each in bucket.objects():
        bucket.put(each["Key"], bytes(each["Size"]))
    for hit in (0, 192):
        reader = await servers.replica(llama, disk_cache=bucket.url)
        answer = await reader.complete(PROMPT)
        assert (cached(answer), token_ids(answer)) == (hit, text)
        await hold_no_blocks(reader)
        await reader.stop()


async def test_frozen_store_costs_only_hits(servers, llama, minio, bucket, text, monkeypatch):
    reader = await servers.replica(llama, disk_cache=bucket.url)
    monkeypatch.setattr("warmroute_replica.transfer.disk._PATIENCE_S", 0.2)
    minio.send_signal(signal.SIGSTOP)
    try:
        answer = await reader.complete(PROMPT)
        await hold_no_blocks(reader)
    finally:
        minio.send_signal(signal.SIGCONT)
    assert (cached(answer), token_ids(answer)) == (0, text)
    assert await reader.metric("warmroute_engine_disk_faults_total", kind="timed_out") == [1]


async def test_absent_store_stops_nothing(servers, llama, bucket, text, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserve_ports(1)[0]}")
    replica = await servers.replica(llama, disk_cache=bucket.url)
    assert token_ids(await replica.complete(PROMPT)) == text
    await hold_no_blocks(replica)


async def test_missing_bucket_or_wrong_key_is_named(servers, llama, bucket, monkeypatch):
    with pytest.raises(StartupError, match="NoSuchBucket"):
        await servers.replica(llama, disk_cache="s3://misspelt/kv")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-key")
    with pytest.raises(StartupError, match="SignatureDoesNotMatch"):
        await servers.replica(llama, disk_cache=bucket.url)


async def test_bucket_is_kept_within_its_limit(servers, llama, bucket, text):
    limit = 20 * bucket.objects()[0]["Size"]
    replica = await servers.replica(llama, disk_cache=bucket.url, disk_cache_gib=limit / 2**30)
    await replica.complete(prompt_of(200, 1))
    await replica.stop()
    assert limit / 2 < sum(each["Size"] for each in bucket.objects()) <= limit
    assert (
        cached(
            await (await servers.replica(llama, disk_cache=bucket.url)).complete(prompt_of(200, 1))
        )
        == 192
    )

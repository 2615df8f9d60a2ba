"""An S3 bucket as the disk cache's home: an object for each block, named and laid out as files are.

It needs the `s3` extra. The endpoint, the region and the credentials are the AWS SDK's usual ones.
"""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as ConnectError
from urllib3.exceptions import HTTPError

from warmroute_core.errors import StartupError
from warmroute_replica.transfer.folder import FORMAT_VERSION, HEADER_BYTES, header_of, model_folder
from warmroute_replica.transfer.shelf import Shelf

log = logging.getLogger(__name__)

_REQUESTS = 16
"""At once. One object is slow to come, and many together are not."""
_CONNECT_S, _SILENCE_S = 1.0, 5.0
OUTAGE_S = 10.0
"""After it has not answered, it is not asked for so long."""
_SWEEP_SHARE, _KEPT_SHARE = 1 / 16, 0.9
_BLOCK_KEY = re.compile(r"[0-9a-f]{16}/[0-9a-f]{2}/([0-9a-f]{64})")


class BucketShelf(Shelf):
    """An object's time cannot be set. So the oldest go first, but for those that are used here."""

    readers = _REQUESTS

    def __init__(self, url: str, identity: int, limit_bytes: int) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._root = f"{prefix.strip('/')}/v{FORMAT_VERSION}/".lstrip("/")
        self._own = f"{self._root}{model_folder(identity)}/"
        self._limit_bytes, self._unswept_bytes = limit_bytes, 0
        self._known: set[int] = set()
        self._used: set[int] = set()
        """Since it last had to delete."""
        self._lost: list[int] = []
        self._down_until_s = 0.0
        self._writers = ThreadPoolExecutor(_REQUESTS, "s3-writer")
        patience = Config(
            connect_timeout=_CONNECT_S,
            read_timeout=_SILENCE_S,
            retries={"total_max_attempts": 2},
            max_pool_connections=2 * _REQUESTS,
            request_checksum_calculation="when_required",  # some stores know only the older kind
        )
        try:
            self._client: Any = boto3.session.Session().client("s3", config=patience)
            with self._asking():
                self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._own, MaxKeys=1)
        except ConnectionError as error:
            log.warning("%s does not answer, and is tried again as it is needed: %s", url, error)
        except (OSError, ValueError, BotoCoreError) as error:
            raise StartupError(f"Cannot keep the disk cache in {url}: {error}") from None

    def has(self, name: int) -> bool:
        with contextlib.suppress(OSError), self._asking():
            return bool(self._client.head_object(Bucket=self._bucket, Key=self._key(name)))
        return False

    def read(self, name: int, block: memoryview) -> bool:
        with self._asking():
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(name))["Body"]
            with contextlib.closing(body):
                data = body.read(HEADER_BYTES + len(block) + 1)
        if len(data) != HEADER_BYTES + len(block):
            return False
        block[:] = memoryview(data)[HEADER_BYTES:]
        return bool(data.startswith(header_of(name, block)))

    def write(
        self,
        prefix: Sequence[int],
        new: range,
        blocks: Mapping[int, memoryview],
        on_written: Callable[[int], None],
    ) -> None:
        def put(name: int) -> int:
            data = header_of(name, blocks[name]) + blocks[name]
            with self._asking():
                self._client.put_object(Bucket=self._bucket, Key=self._key(name), Body=data)
            return len(data)

        names = [prefix[at] for at in new if prefix[at] in blocks]
        self._used.update(prefix[: new.stop])
        for name, size_bytes in zip(names, self._writers.map(put, names), strict=True):
            self._known.add(name)
            self.used_bytes += size_bytes
            self._unswept_bytes += size_bytes
            on_written(name)
        is_due = self._unswept_bytes > _SWEEP_SHARE * self._limit_bytes
        if is_due or self.used_bytes > self._limit_bytes:
            self.sweep()

    def sweep(self) -> None:
        with contextlib.suppress(OSError):
            objects = self._objects(self._root)
            objects.sort(key=lambda each: (each["name"] in self._used, each["LastModified"]))
            used_bytes, doomed = sum(each["Size"] for each in objects), 0
            goal_bytes = (
                _KEPT_SHARE * self._limit_bytes if used_bytes > self._limit_bytes else used_bytes
            )
            while used_bytes > goal_bytes:
                used_bytes -= objects[doomed]["Size"]
                doomed += 1
            self._delete(objects[:doomed])
            present = {each["name"] for each in objects[doomed:]}
            self._lost += self._known - present
            self._known &= present
            self._used = set() if doomed else self._used & present
            self.used_bytes, self._unswept_bytes = used_bytes, 0

    def erase(self) -> None:
        self._delete(self._objects(self._own))
        self.sweep()

    def take_lost(self) -> list[int]:
        lost, self._lost = self._lost, []
        return lost

    def _objects(self, prefix: str) -> list[dict[str, Any]]:
        """Only those named as ours are, so that nothing else is ever counted or deleted."""
        with self._asking():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix
            )
            return [
                each | {"name": int(match[1], 16)}
                for page in pages
                for each in page.get("Contents", ())
                if (match := _BLOCK_KEY.fullmatch(each["Key"].removeprefix(self._root)))
            ]

    def _delete(self, objects: list[dict[str, Any]]) -> None:
        """One by one, since stores disagree on the checksum that deleting many must have."""

        def delete(each: dict[str, Any]) -> None:
            with self._asking():
                self._client.delete_object(Bucket=self._bucket, Key=each["Key"])

        list(self._writers.map(delete, objects))

    def _key(self, name: int) -> str:
        digits = f"{name:064x}"
        return f"{self._own}{digits[:2]}/{digits}"

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Gives every failure as the `OSError` that a folder would."""
        if time.monotonic() < self._down_until_s:
            raise ConnectionError("it did not answer a moment ago")
        try:
            yield
        except ClientError as error:
            if error.response["Error"].get("Code") in ("NoSuchKey", "404"):
                raise FileNotFoundError from None
            is_its_fault = error.response["ResponseMetadata"].get("HTTPStatusCode", 0) >= 500
            raise (ConnectionError if is_its_fault else OSError)(str(error)) from None
        except (ConnectError, HTTPClientError, HTTPError) as error:
            self._down_until_s = time.monotonic() + OUTAGE_S
            raise ConnectionError(str(error)) from None
        except BotoCoreError as error:
            raise OSError(str(error)) from None

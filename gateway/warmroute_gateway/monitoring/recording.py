"""`--record`: a line for each prompt served, with keyed ids in the place of its text."""

import asyncio
import functools
import hashlib
import logging
import os
import secrets
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from warmroute_core.errors import StartupError
from warmroute_gateway.monitoring.log_file import LogFile
from warmroute_gateway.pipeline.events import Listener, Served
from warmroute_gateway.state.channel import WireMessage

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_WRITE_INTERVAL_S = 1.0
_MAX_UNWRITTEN_BYTES = 32 * 2**20
"""A few seconds' work for the writer, which may have as much again in hand."""
_LINE_BYTES = 512
"""What a waiting line takes, besides its keys and its salt."""
_WRITE_BYTES = 2**18
_IDS_PER_TURN = 256
_REMEMBERED_IDS = 2**15
_ID_BITS = 53
"""As many as every reader of JSON keeps exactly."""


class _Line(msgspec.Struct, omit_defaults=True):
    """Readers know a recording by its first three fields, so they keep this order."""

    version: int
    timestamp: int
    input_length: int
    output_length: int
    block_size: int
    hash_ids: list[int]
    model: str
    adapter: str | None = None
    tenant: str | None = None
    salt: str | None = None
    cached_tokens: int | None = None


class PromptReport(WireMessage):
    line: _Line
    """With no ids yet, and with its salt as it was given."""
    keys: bytes


class PromptReporter(Listener):
    """A worker's reports go to its main process, which alone writes the file."""

    def __init__(self, report: Callable[[PromptReport], None]) -> None:
        self._report = report

    def on_served(self, served: Served) -> None:
        request, prompt, usage = served.request, served.plan.leg.prompt, served.usage
        if not request.routing.prompt.length:
            return
        size, scope = request.model.chain.block_size, prompt.scope
        keys = array("Q", prompt.keys)
        # A partial block has no key, nor has a prompt too long to read. These match no others.
        keys.frombytes(os.urandom(keys.itemsize * max(0, -(-prompt.length // size) - len(keys))))
        line = _Line(
            FORMAT_VERSION,
            timestamp=round(1000 * (time.time() - time.monotonic() + request.routing.arrived_at)),
            input_length=prompt.length,
            output_length=usage.output_tokens // request.routing.sequences if usage else 0,
            block_size=size,
            hash_ids=[],
            model=scope.model,
            adapter=scope.adapter,
            tenant=served.tenant,
            salt=scope.salt,
        )
        if (
            usage
            and usage.prompt_tokens
            and usage.cached_tokens is not None
            and request.is_predictable
        ):
            line.cached_tokens = usage.cached_tokens * prompt.length // usage.prompt_tokens
        self._report(PromptReport(line, keys.tobytes()))


class Recording:
    def __init__(self, path: str, secret: str | None) -> None:
        """With no `secret`, its ids match those of no other run."""
        try:
            self._file = LogFile(path)
        except OSError as error:
            raise StartupError(f"Cannot write the recording {path}: {error.strerror}.") from None
        key = hashlib.sha256(f"recording:{secret or secrets.token_hex()}".encode()).digest()
        self._keyed = hashlib.blake2s(key=key, digest_size=8)
        self._unwritten: list[PromptReport] = []
        self._unwritten_bytes = self._lost = 0
        self._is_failing = False
        self._writer = ThreadPoolExecutor(1, "recording")

    def add(self, report: PromptReport) -> None:
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self._lost += 1
            return
        self._unwritten.append(report)
        self._unwritten_bytes += _LINE_BYTES + len(report.keys) + len(report.line.salt or "")

    async def flush(self) -> None:
        unwritten, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
        if lost := self._lost:
            log.warning("%s is written too slowly, and lacks %d requests", self._file.path, lost)
            self._lost = 0
        await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._write, unwritten)))

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_INTERVAL_S)
            await self.flush()

    async def close(self) -> None:
        await self.flush()
        self._file.close()

    # What follows runs on the writer's thread.

    def _write(self, unwritten: list[PromptReport]) -> None:
        try:
            for lines in self._encode(unwritten):
                self._file.append(lines)
                self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                path = self._file.path
                log.warning("Requests go unrecorded until %s can be written: %s", path, error)
            self._is_failing = True

    def _encode(self, unwritten: list[PromptReport]) -> Iterator[bytes]:
        """As many lines at a time as make one write."""
        block_id = functools.lru_cache(_REMEMBERED_IDS)(lambda key: self._id_of(key.to_bytes(8)))
        lines = bytearray()
        for report in unwritten:
            line, keys = report.line, array("Q", report.keys)
            ids: list[int] = []
            for at in range(0, len(keys), _IDS_PER_TURN):
                ids += map(block_id, keys[at : at + _IDS_PER_TURN])
                # Hands over the GIL. Otherwise each of the loop's callbacks would wait 5 ms for it.
                time.sleep(0)
            salt = line.salt and f"{self._id_of(b'salt:' + line.salt.encode()):x}"
            lines += msgspec.json.encode(msgspec.structs.replace(line, hash_ids=ids, salt=salt))
            lines += b"\n"
            if len(lines) >= _WRITE_BYTES:
                yield bytes(lines)
                lines.clear()
        if lines:
            yield bytes(lines)

    def _id_of(self, data: bytes) -> int:
        digest = self._keyed.copy()
        digest.update(data)
        return int.from_bytes(digest.digest()) >> (64 - _ID_BITS)

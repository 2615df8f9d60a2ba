"""`--record`: a line for each prompt served, with keyed ids in the place of its text."""

import asyncio
import gzip
import hashlib
import logging
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from warmroute_core.errors import StartupError
from warmroute_gateway.pipeline.events import Listener, Served

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_WRITE_INTERVAL_S = 1.0
_MAX_UNWRITTEN_IDS = 4_000_000
_ID_BITS = 53
"""As many as every reader of JSON keeps exactly."""


class _Line(msgspec.Struct, omit_defaults=True):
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


class Recording(Listener):
    def __init__(self, path: str, secret: str | None) -> None:
        """With no `secret`, its ids match those of no other run."""
        self._path = Path(path)
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise StartupError(f"Cannot write the recording {path}: {error.strerror}.") from None
        key = hashlib.sha256(f"recording:{secret or secrets.token_hex()}".encode()).digest()
        self._keyed = hashlib.blake2s(key=key, digest_size=8)
        self._lines: list[_Line] = []
        self._unwritten_ids = self._lost = 0
        self._is_failing = False
        self._writer = ThreadPoolExecutor(1, "recording")

    def on_served(self, served: Served) -> None:
        request, prompt, usage = served.request, served.plan.leg.prompt, served.usage
        if not request.routing.prompt.length:
            return
        if self._unwritten_ids > _MAX_UNWRITTEN_IDS:
            self._lost += 1
            return
        size, scope = request.model.chain.block_size, prompt.scope
        # A partial block has no key, nor has a prompt too long to read. These match no others.
        rest = [secrets.randbits(64) for _ in range(-(-prompt.length // size) - len(prompt.keys))]
        line = _Line(
            FORMAT_VERSION,
            timestamp=round(1000 * (time.time() - time.monotonic() + request.routing.arrived_at)),
            input_length=prompt.length,
            output_length=usage.output_tokens // request.routing.sequences if usage else 0,
            block_size=size,
            hash_ids=prompt.keys + rest,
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
        self._lines.append(line)
        self._unwritten_ids += len(line.hash_ids)

    async def flush(self) -> None:
        lines, self._lines, self._unwritten_ids = self._lines, [], 0
        if self._lost:
            log.warning("%s is written too slowly, and lacks %d requests", self._path, self._lost)
            self._lost = 0
        await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._write, lines)))

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_INTERVAL_S)
            await self.flush()

    async def close(self) -> None:
        await self.flush()
        os.close(self._descriptor)

    def _write(self, lines: list[_Line]) -> None:
        """Whole lines, and a whole gzip member, so that the file can be read at any time."""
        if not lines:
            return
        keys = {key for line in lines for key in line.hash_ids}
        ids = {key: self._id_of(key.to_bytes(8)) for key in keys}
        for line in lines:
            line.hash_ids = [ids[key] for key in line.hash_ids]
            line.salt = line.salt and f"{self._id_of(b'salt:' + line.salt.encode()):x}"
        data = msgspec.json.Encoder().encode_lines(lines)
        if self._path.suffix.lower() == ".gz":
            data = gzip.compress(data, 1)
        try:
            if (written := os.write(self._descriptor, data)) < len(data):
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
                raise OSError("the disk is full")
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("Requests go unrecorded until %s can be written: %s", self._path, error)
            self._is_failing = True

    def _id_of(self, data: bytes) -> int:
        digest = self._keyed.copy()
        digest.update(data)
        return int.from_bytes(digest.digest()) >> (64 - _ID_BITS)

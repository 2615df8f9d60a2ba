"""The disk cache's format: one file for each block, in a folder that replicas can share.

A file is `v1/<model>/<first two digits>/<name>`, all in hex. It holds the header below and then
the block: for each layer its keys and then its values, each as `[token, head, size]`.
"""

import contextlib
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

FORMAT_VERSION = 1
_HEADER = struct.Struct("<4sI32s16s")
"""A magic word, the version, the block's name, and the XXH3-128 of the block."""
HEADER_BYTES = _HEADER.size
_MAGIC = b"WRKV"
_FILE_NAME = re.compile(r"([0-9a-f]{64})(\.\w+\.tmp)?")
_PAGE_BYTES = 4096


class BlockFile(NamedTuple):
    used_ns: int
    size_bytes: int
    path: str
    name: int | None
    """None for one that is being written, or whose writer died."""


class BlockFolder:
    """Safe to share between threads. Methods raise `OSError` unless they say otherwise."""

    def __init__(self, path: Path, identity: int) -> None:
        self.root = path / f"v{FORMAT_VERSION}"
        self._own = self.root / model_folder(identity)

    def create(self) -> None:
        self.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.root, self._own):
            folder.mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=self._own).close()

    def has(self, name: int) -> bool:
        """Never raises."""
        return os.access(self._path(name), os.R_OK)

    def write(self, name: int, block: memoryview, used_ns: int) -> None:
        """A reader sees all of it or none. Nothing is synced, since the checksum finds a loss."""
        path = self._path(name)
        if not path.parent.exists():
            self.create()
            path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines((header_of(name, block), block))
            os.utime(temporary, ns=(used_ns, used_ns))
            Path(temporary).replace(path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise

    def read(self, name: int, block: memoryview) -> bool:
        """Fill `block`. False if the file is damaged, and then `block` holds anything."""
        with self._path(name).open("rb") as file:
            header, size = file.read(_HEADER.size), file.readinto(block)
        return size == len(block) and header == header_of(name, block)

    def touch(self, name: int, used_ns: int) -> None:
        os.utime(self._path(name), ns=(used_ns, used_ns))

    def files(self, *, of_all_models: bool) -> Iterator[BlockFile]:
        """Only those named as ours are, so that nothing else is ever counted or deleted."""
        for folder, _, names in os.walk(self.root if of_all_models else self._own):
            for match in filter(None, map(_FILE_NAME.fullmatch, names)):
                path = f"{folder}/{match[0]}"
                with contextlib.suppress(FileNotFoundError):  # another replica has removed it
                    status, name = os.lstat(path), None if match[2] else int(match[1], 16)
                    yield BlockFile(status.st_mtime_ns, _in_pages(status.st_size), path, name)

    def _path(self, name: int) -> Path:
        digits = f"{name:064x}"
        return self._own.joinpath(digits[:2], digits)


def model_folder(identity: int) -> str:
    return f"{identity:064x}"[:16]


def file_bytes(block_bytes: int) -> int:
    """What one block takes of the disk."""
    return _in_pages(_HEADER.size + block_bytes)


def _in_pages(size_bytes: int) -> int:
    return -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES


def header_of(name: int, block: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, name.to_bytes(32), xxhash.xxh3_128_digest(block))

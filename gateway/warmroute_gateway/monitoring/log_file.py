"""A file of lines that is only added to, and that outlasts rotation and crashes."""

import contextlib
import gzip
import logging
import os
import re
import stat
import zlib
from pathlib import Path

log = logging.getLogger(__name__)

GZIP_HEADER = rb"\x1f\x8b\x08\x00(?s:....)\x04[\x03\xff]"
"""How each of our members starts. Compressed data has this by chance once in 2**47 bytes."""
TORN_GZIP_HEADER = rb"\x1f(?:\x8b(?:\x08(?:\x00(?s:.{0,5}))?)?)?"
_MAX_MEMBER_BYTES = 4 * 2**20
"""How far from the file's end a torn member is looked for."""


class LogFile:
    """Gzipped if its name ends in `.gz`. It blocks, and is for one thread at a time."""

    def __init__(self, path: str) -> None:
        """Raises `OSError`."""
        self.path = Path(path)
        self._is_gzipped = self.path.suffix.lower() == ".gz"
        self._descriptor = self._open()
        self._may_be_torn = True
        self._is_stranded = False

    def append(self, lines: bytes) -> None:
        """Add whole lines in one write, so that it can be read at any time. Raises `OSError`."""
        self._follow_rotation()
        if self._may_be_torn:
            lines = self._mend() + lines
        data = gzip.compress(lines, 1) if self._is_gzipped else lines
        self._may_be_torn = True
        if (written := os.write(self._descriptor, data)) < len(data):
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
            raise OSError("the disk is full")
        self._may_be_torn = False

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _follow_rotation(self) -> None:
        """A file that was truncated needs nothing, since each write goes to its end."""
        own = os.fstat(self._descriptor)
        with contextlib.suppress(OSError):
            if os.path.samestat(own, self.path.stat()):
                return
        try:
            descriptor = self._open()
        except OSError as error:
            if not own.st_nlink:
                raise
            if not self._is_stranded:
                log.warning("Adding to the rotated %s until a new one opens: %s", self.path, error)
            self._is_stranded = True
            return
        self.close()
        self._descriptor, self._may_be_torn, self._is_stranded = descriptor, True, False

    def _mend(self) -> bytes:
        """What must go before new lines, if a crash has cut the last write short."""
        own = os.fstat(self._descriptor)
        if not (stat.S_ISREG(own.st_mode) and own.st_size):
            return b""
        start = max(0, own.st_size - (_MAX_MEMBER_BYTES if self._is_gzipped else 1))
        try:
            with self.path.open("rb") as file:
                if not os.path.samestat(own, os.fstat(file.fileno())):
                    return b""
                tail = os.pread(file.fileno(), own.st_size - start, start)
        except OSError:  # it may be written but not read
            return b""
        if not self._is_gzipped:
            return b"" if tail == b"\n" else b"\n"
        whole_bytes, text = _salvage(tail)
        if whole_bytes < len(tail):  # `gzip` would read nothing after a torn member
            log.warning("%s was torn by a crash. Its last lines are written again", self.path)
            os.ftruncate(self._descriptor, start + whole_bytes)
        return text and text.removesuffix(b"\n") + b"\n"


def _salvage(tail: bytes) -> tuple[int, bytes]:
    """Where a torn last member starts, or else the end; and the text in that member."""
    rest = tail[max((found.start() for found in re.finditer(GZIP_HEADER, tail)), default=0) :]
    if re.match(GZIP_HEADER, rest):
        member = zlib.decompressobj(wbits=31)
        try:
            text = member.decompress(rest)
        except zlib.error:  # damaged, and not by us
            return len(tail), b""
        if not member.eof:
            return len(tail) - len(rest), text
        rest = member.unused_data
    return len(tail) - (len(rest) if re.fullmatch(TORN_GZIP_HEADER, rest) else 0), b""

"""Requests past each of the gateway's limits, as bytes on the wire."""

import asyncio
import contextlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator

from warmroute_core.bodies import MAX_BODY_BYTES

_MIB = 2**20


def oversized_requests() -> dict[str, Iterable[bytes]]:
    """Those that never end can only be refused early."""
    near_limit = MAX_BODY_BYTES - _MIB
    return {
        "body declared as 1 GiB": [_head(f"Content-Length: {2**30}")],
        "endless chunked body": _endless(
            _head("Transfer-Encoding: chunked"), b"%x\r\n%b\r\n" % (_MIB, b" " * _MIB)
        ),
        "1 GiB body, compressed": _whole(_compressed_spaces(1024), "Content-Encoding: gzip"),
        "a million levels of JSON": _whole(b'{"prompt":' + b"[" * 10**6 + b"]" * 10**6 + b"}"),
        "63 MiB of empty lists": _whole(b'{"prompt":[' + b"[]," * (near_limit // 3) + b"[]]}"),
        "63 MiB prompt": _whole(b'{"prompt":"' + b"a " * (near_limit // 2) + b'"}'),
        "endless header": _endless(_head()[:-2] + b"Cookie: ", b"a" * 4096),
        "endless headers": _endless(_head()[:-2], b"A: b\r\n" * 64),
    }


async def send(port: int, pieces: Iterable[bytes]) -> tuple[int, str]:
    """Write until there is an answer, and give its status and its error message."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def write() -> None:
        for piece in pieces:
            writer.write(piece)
            with contextlib.suppress(ConnectionError):
                await writer.drain()
            await asyncio.sleep(0.001)

    writing = asyncio.create_task(write())
    try:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        body = json.loads(await reader.readexactly(length))
        return int(head.split()[1]), body["error"]["message"]
    finally:
        writing.cancel()
        writer.transport.abort()


def _head(*lines: str) -> bytes:
    return "\r\n".join(["POST /v1/completions HTTP/1.1", "Host: x", *lines, "", ""]).encode()


def _whole(body: bytes, *lines: str) -> list[bytes]:
    return [_head(f"Content-Length: {len(body)}", *lines), body]


def _endless(start: bytes, piece: bytes) -> Iterator[bytes]:
    return itertools.chain([start], itertools.repeat(piece))


def _compressed_spaces(mib: int) -> bytes:
    """After a full flush, each MiB compresses to the same bytes. It needs no end."""
    packer = zlib.compressobj(wbits=31)
    first, each = (packer.compress(b" " * _MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + each * (mib - 1)

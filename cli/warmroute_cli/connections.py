"""One port's connections: how many there may be, and how long one may wait with no request."""

import asyncio
import contextlib
import itertools
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from warmroute_cli.tls import Certificate
from warmroute_core.errors import ApiError, too_busy
from warmroute_core.web import error_parts, new_request_id

KEEP_ALIVE_TIMEOUT_S = 75.0
"""Longer than a load balancer's usual 60 s, so that it is the one to close an idle connection."""
HEAD_TIMEOUT_S = 50.0
"""With the kernel's wait for a first byte, that is under a minute."""
_FIRST_BYTE_S = 5
HEAD_BUDGET_BYTES = 16 * 2**20
EVICTION_GRACE_S = 0.2
"""How long a connection is safe after any sign of life."""
_HANDSHAKE_GRACE_S = 1.0
_TLS_TIMEOUTS: dict[str, Any] = {"ssl_handshake_timeout": 10.0, "ssl_shutdown_timeout": 120.0}
"""The second covers sending what is left of an answer, which a slow client may be reading."""
SWEEP_INTERVAL_S = 1.0
_ACCEPTS_PER_TURN, _EVICTIONS_PER_TURN = 64, 16
_SHARING_PAUSE_S = 0.001
_OWN_FILES = 48
_FILES_PER_REPLICA = 3
"""A probe, and its events with their replay."""

NewProtocol = Callable[["Acceptor"], asyncio.Protocol]


@dataclass(frozen=True, slots=True)
class ConnectionLimits:
    connections: int
    requests: int
    """Fewer, so that there are always connections on which to answer a probe or refuse."""


def admin_limits() -> ConnectionLimits:
    connections = max(16, _open_files() // 64)
    return ConnectionLimits(connections, connections - 4)


def server_limits(*, relays_to: int | None = None) -> ConnectionLimits:
    """`relays_to` is a gateway's number of replicas. Each of its requests takes two files."""
    files = _open_files()
    spare = max(32, files // 32)
    left = files - _OWN_FILES - spare
    if relays_to is not None:
        left = (left - admin_limits().connections - _FILES_PER_REPLICA * relays_to) // 2
    return ConnectionLimits(max(1, left) + spare, max(1, left))


def _open_files() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if soft == resource.RLIM_INFINITY else soft


class AcceptedConnection:
    """What `Acceptor` needs to time a connection out. Each protocol keeps it up to date."""

    socket_transport: asyncio.Transport

    def __init__(self, acceptor: "Acceptor") -> None:
        self.acceptor = acceptor
        self.heard_at = time.monotonic()
        """When it last sent anything, or its last answer ended."""
        self.head_began_at: float | None = self.heard_at
        """While it has yet to finish a request's head, or to begin its first."""
        self.has_request = self.has_been_served = False
        self._unsent_bytes = 0

    @property
    def is_busy(self) -> bool:
        """Whether it has sent a whole request, whose answer has not ended."""
        raise NotImplementedError

    def note_opened(self, transport: asyncio.Transport) -> None:
        self.socket_transport = transport
        self.acceptor.connections.add(self)

    def note_closed(self) -> None:
        self.acceptor.connections.discard(self)
        self.acceptor.heads.release(self)
        self.acceptor.resume()
        del self.socket_transport  # it refers back to this

    def note_answered(self, status: int) -> bool:
        """True if it is to close after this answer, since others are waiting for its place."""
        self.has_request, self.heard_at = False, time.monotonic()
        self.acceptor.heads.release(self)
        if status < 400:
            self.has_been_served = True
            return False
        return len(self.acceptor.connections) > self.acceptor.limits.requests

    def dismiss(self, reason: ApiError | None) -> None:
        """Not while it is getting anywhere with reading its last answer."""
        transport, earlier = self.socket_transport, self._unsent_bytes
        self._unsent_bytes = transport.get_write_buffer_size()
        if self._unsent_bytes not in (0, earlier):
            self.heard_at, self.head_began_at = time.monotonic(), None
        elif self._unsent_bytes:
            transport.abort()
        elif reason and (self.has_request or self.head_began_at is not None):
            self.refuse(reason)
        else:
            transport.close()

    def refuse(self, reason: ApiError) -> None:
        """Answer a request that has not arrived whole, and close."""
        if not (transport := self.socket_transport).is_closing():
            headers, body = error_parts(reason, "", new_request_id())
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            start = f"HTTP/1.1 {reason.status} {HTTPStatus(reason.status).phrase}"
            transport.write(f"{start}\r\n{lines}Connection: close\r\n\r\n".encode() + body)
            transport.close()


class HeadBudget:
    """The memory of all heads that take more than one read, until their requests end."""

    def __init__(self) -> None:
        self._bytes: Counter[AcceptedConnection] = Counter()
        self._total_bytes = 0

    def add(self, connection: AcceptedConnection, size: int) -> None:
        """If that is too much, the largest whose request has yet to arrive whole is refused."""
        self._bytes[connection] += size
        self._total_bytes += size
        if self._total_bytes > HEAD_BUDGET_BYTES:
            unfinished = [each for each in self._bytes if not each.is_busy]
            largest = max(unfinished, key=self._bytes.__getitem__, default=connection)
            self.release(largest)
            largest.dismiss(too_busy("The server has no room for headers this large.", 1))

    def release(self, connection: AcceptedConnection) -> None:
        self._total_bytes -= self._bytes.pop(connection, 0)


class Acceptor:
    """Accepts connections while there are files for them. The rest wait in the kernel's queue."""

    def __init__(
        self,
        claimed: socket.socket,
        new_protocol: NewProtocol,
        limits: Callable[[], ConnectionLimits],
        idle_s: float,
        *,
        is_shared: bool = False,
        certificate: Certificate | None = None,
    ) -> None:
        """`is_shared` says that other processes accept from that socket too."""
        self.connections: set[AcceptedConnection] = set()
        """Each adds and removes itself."""
        self.limits, self.heads = limits(), HeadBudget()
        self.is_serving = True
        self._socket, self._new_protocol, self._find_limits = claimed, new_protocol, limits
        self._idle_s, self._is_shared = idle_s, is_shared
        self._loop = asyncio.get_running_loop()
        self._certificate = certificate
        self._opening: dict[asyncio.Task[None], float] = {}
        """Each with when it began. Only a TLS handshake takes any time."""
        self._evictable: list[tuple[AcceptedConnection, float]] = []
        """With when each was last heard. The last goes first."""
        self._resumption: asyncio.TimerHandle | None = None
        claimed.setblocking(False)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # so that a new connection has its request ready
            claimed.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _FIRST_BYTE_S)
        self._loop.add_reader(claimed.fileno(), self._accept)
        self._sweeping = self._loop.call_later(SWEEP_INTERVAL_S, self._sweep)

    def close(self) -> None:
        """Those that are open stay so."""
        if self.is_serving:
            self._accept_up_to(_ACCEPTS_PER_TURN)
            self.is_serving = False
            self._sweeping.cancel()
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def resume(self) -> None:
        """Call when a connection has closed."""
        if self._resumption and self.is_serving:
            self._resumption.cancel()
            self._resumption = None
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        """The first process to wake would take a whole burst, so it stands back after a few.

        A few is more for one that has many, and each one that closes ends the pause. So neither
        a large burst nor a run of brief connections is held up.
        """
        if not self._is_shared:
            self._accept_up_to(_ACCEPTS_PER_TURN)
        elif self._accept_up_to(min(_ACCEPTS_PER_TURN, 1 + len(self.connections) // 8)):
            self._pause(_SHARING_PAUSE_S)

    def _accept_up_to(self, count: int) -> bool:
        """Whether there were so many, and room for them."""
        for accepted in range(count):
            if len(self.connections) + len(self._opening) >= self.limits.connections:
                if not accepted:  # only then is one known to be waiting
                    self._evict()
                    self._pause(EVICTION_GRACE_S / 4)
                return False
            try:
                client, _ = self._socket.accept()
            except BlockingIOError:
                return False
            except ConnectionError:
                continue
            except OSError:  # out of files or memory, for now
                self._pause(EVICTION_GRACE_S / 4)
                return False
            self._opening[opening := self._loop.create_task(self._open(client))] = time.monotonic()
            opening.add_done_callback(self._opening.pop)
        return True

    async def _open(self, client: socket.socket) -> None:
        tls: dict[str, Any] = (
            _TLS_TIMEOUTS | {"ssl": own.context} if (own := self._certificate) else {}
        )
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: self._new_protocol(self), client, **tls
            )

    def _pause(self, pause_s: float) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._resumption = self._loop.call_later(pause_s, self.resume)

    def _evict(self) -> None:
        """Close a few that have no request: strangers before clients, the longest silent first."""
        for opening, began_at in [*itertools.islice(self._opening.items(), _EVICTIONS_PER_TURN)]:
            if time.monotonic() - began_at > _HANDSHAKE_GRACE_S:
                opening.cancel()
        if not self._evictable:
            since = time.monotonic() - EVICTION_GRACE_S
            idle = [each for each in self.connections if not each.is_busy]
            strangers = [each for each in idle if not each.has_been_served]
            chosen = strangers if len(strangers) > _EVICTIONS_PER_TURN else idle
            silent = [(each, each.heard_at) for each in chosen if each.heard_at < since]
            self._evictable = sorted(silent, key=lambda at: (not at[0].has_been_served, -at[1]))
        message = "The server is short of connections, and this one had no whole request."
        for _ in range(min(_EVICTIONS_PER_TURN, len(self._evictable))):
            connection, heard_at = self._evictable.pop()
            is_as_it_was = connection.heard_at == heard_at and not connection.is_busy
            if is_as_it_was and connection in self.connections:
                connection.dismiss(ApiError(message, status=408))

    def _sweep(self) -> None:
        self._sweeping = self._loop.call_later(SWEEP_INTERVAL_S, self._sweep)
        self.limits, self._evictable, now_s = self._find_limits(), [], time.monotonic()
        for connection in list(self.connections):
            if began_at := connection.head_began_at:
                if now_s - began_at > HEAD_TIMEOUT_S:
                    message = f"The request's head did not arrive within {HEAD_TIMEOUT_S:g} s."
                    connection.dismiss(ApiError(message, status=408))
            elif now_s - connection.heard_at > self._idle_s and not connection.has_request:
                connection.dismiss(None)

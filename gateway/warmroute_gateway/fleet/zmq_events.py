"""Follows the KV events that a stock engine publishes over ZMQ."""

import asyncio
import logging
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from warmroute_gateway.engines.control import ERRORS, Control, StatusError
from warmroute_gateway.engines.dialect import Dialect, EventPorts
from warmroute_gateway.engines.kv_events import EngineEventDecoder
from warmroute_gateway.fleet.live_endpoint import LiveEndpoint
from warmroute_gateway.fleet.replica import Replica

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 3.0
_RETRY_S = 1.0
_LONGEST_RECONNECT_MS = 5000
"""With no back-off, ZMQ would try each closed port ten times a second."""
_END_OF_REPLAY = b"\xff" * 8


async def follow(replica: Replica) -> None:
    """Until cancelled. Returns at once if the engine publishes no events."""
    ports = await _find_ports(replica.control, replica.dialect)
    if len(replica.endpoints) == len(ports) == 1:
        ports = dict.fromkeys((rank for _, rank in replica.endpoints), *ports.values())
    host = urlsplit(replica.url).hostname or ""  # never one that the engine names
    async with asyncio.TaskGroup() as group:
        for (_, rank), endpoint in replica.endpoints.items():
            endpoint.publishes_events = rank in ports
            if endpoint.publishes_events:
                group.create_task(Subscriber(host, ports[rank], endpoint).follow())
            else:
                endpoint.caught_up.set()
    log.info("%s publishes no KV events. Its cache is inferred from requests.", replica.name)


async def _find_ports(control: Control, dialect: Dialect) -> dict[int, EventPorts]:
    while True:
        try:
            return await dialect.find_event_ports(control)
        except ERRORS as error:
            lacks_route = isinstance(error, StatusError) and error.status < 500
            if lacks_route or isinstance(error, msgspec.DecodeError):
                return {}
        await asyncio.sleep(_RETRY_S)


class Subscriber:
    """Applies one publisher's batches in order, each once, and notices what it has missed."""

    def __init__(self, host: str, ports: EventPorts, endpoint: LiveEndpoint) -> None:
        self._host, self._ports = host, ports
        self._endpoint = endpoint
        self._index = endpoint.index
        self._decoder = EngineEventDecoder()
        self._next_number = 0
        self._has_warned = False

    async def follow(self) -> None:
        """Until cancelled."""
        self._index.saw_every_event = True
        try:
            with _connect(zmq.SUB, self._host, self._ports.live) as socket:
                socket.subscribe(b"")
                await self._replay()
                self._endpoint.caught_up.set()
                last_live = -1
                while True:
                    frames = await socket.recv_multipart()
                    number = int.from_bytes(frames[-2]) if len(frames) > 1 else self._next_number
                    if number <= last_live:  # numbers start again only with a new process
                        self._index.clear()
                        self._next_number = 0
                    last_live = number
                    if number > self._next_number:
                        await self._replay()
                    self._index.is_subscribed = True
                    await self._take(number, frames[-1], is_live=True)
        finally:
            self._index.is_subscribed = False
            self._index.announced.clear()

    async def _replay(self) -> None:
        """Take what the engine has kept, from the next batch that we need."""
        if not self._ports.replay:
            return
        with _connect(zmq.DEALER, self._host, self._ports.replay) as socket:
            await socket.send_multipart([b"", self._next_number.to_bytes(8)])
            while await socket.poll(int(_REPLAY_TIMEOUT_S * 1000)):
                frames = await socket.recv_multipart()  # newer engines put a topic first
                if len(frames) < 2 or frames[-2] == _END_OF_REPLAY:
                    self._index.is_subscribed = True
                    return
                await self._take(int.from_bytes(frames[-2]), frames[-1], is_live=False)

    async def _take(self, number: int, payload: bytes, *, is_live: bool) -> None:
        if number < self._next_number:  # it came by replay already
            return
        if number > self._next_number:
            self._lose_track(f"{number - self._next_number} batches were missed")
        self._next_number = number + 1
        try:
            self._endpoint.apply_all(self._decoder.decode(payload), is_starting=is_live)
        except ValueError as error:
            self._lose_track(str(error))
        self._index.events_name_scopes = self._decoder.names_scopes
        await asyncio.sleep(0)  # a backlog of batches must not hold up requests

    def _lose_track(self, reason: str) -> None:
        self._index.announced.clear()
        self._index.saw_every_event = False
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The KV events of %s are incomplete (%s), so our own requests fill in for them.",
                self._endpoint.name,
                reason,
            )


def _connect(kind: int, host: str, port: int) -> zmq.asyncio.Socket:
    context = zmq.asyncio.Context.instance()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # from 1,023, before its first
    socket = context.socket(kind)
    socket.reconnect_ivl_max = _LONGEST_RECONNECT_MS
    socket.linger, socket.ipv6 = 0, ":" in host
    socket.connect(f"tcp://[{host}]:{port}" if socket.ipv6 else f"tcp://{host}:{port}")
    return socket

"""Finds and follows the ZMQ event streams of stock vLLM and SGLang."""

import asyncio
import logging
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from warmroute_gateway.fleet.control import ERRORS, Control, StatusError
from warmroute_gateway.fleet.dialects import SGLANG, VLLM, Dialect
from warmroute_gateway.fleet.engine_events import EngineEventDecoder
from warmroute_gateway.fleet.rank import Rank

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 3.0
_RETRY_S = 1.0
_END_OF_REPLAY = b"\xff" * 8


@dataclass(frozen=True, slots=True)
class Source:
    address: str
    replay_address: str | None


class _VllmSource(msgspec.Struct):
    publisher: str | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _SglangSources(msgspec.Struct):
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangSources | None = None


async def follow(control: Control, dialect: Dialect, ranks: dict[int, Rank]) -> None:
    """Until cancelled. Returns at once if the engine publishes no events."""
    sources: dict[int, Source] | None = None if dialect in (VLLM, SGLANG) else {}
    while sources is None:
        try:
            sources = await _discover(control, dialect)
        except ERRORS as error:
            lacks_route = isinstance(error, StatusError) and error.status < 500
            if lacks_route or isinstance(error, msgspec.DecodeError):
                sources = {}
            else:
                await asyncio.sleep(_RETRY_S)
    if len(ranks) == len(sources) == 1:
        sources = dict(zip(ranks, sources.values(), strict=True))
    async with asyncio.TaskGroup() as group:
        for number, rank in ranks.items():
            rank.has_events = number in sources
            if rank.has_events:
                group.create_task(Follower(sources[number], rank).follow())
            else:
                rank.caught_up.set()


async def _discover(control: Control, dialect: Dialect) -> dict[int, Source]:
    """By rank. The engine gives the ports; the host is always the one that we were given."""
    host = urlsplit(control.url).hostname or ""
    base = f"tcp://[{host}]:" if ":" in host else f"tcp://{host}:"
    if dialect is SGLANG:
        info = msgspec.json.decode(await control.ask("/server_info"), type=_SglangInfo).kv_events
        if info is None:
            return {}
        first, replay = info.endpoint_port_base, info.replay_endpoint_port_base
        return {
            rank: Source(f"{base}{first + rank}", f"{base}{replay + rank}" if replay else None)
            for rank in range(info.dp_size)
        }

    def on_host(endpoint: str | None) -> str | None:
        match = re.fullmatch(r"tcp://.*:(\d+)", endpoint or "")
        return base + match[1] if match else None

    given = msgspec.json.decode(await control.ask("/kv_event_sources"), type=dict[int, _VllmSource])
    return {
        rank: Source(endpoint, on_host(source.replay_endpoint))
        for rank, source in given.items()
        if source.publisher == "zmq" and (endpoint := on_host(source.endpoint))
    }


class Follower:
    """Applies one publisher's batches in order, each once, and notices what it has missed."""

    def __init__(self, source: Source, rank: Rank) -> None:
        self._source = source
        self._rank = rank
        self._index = rank.endpoint.index
        self._decoder = EngineEventDecoder()
        self._next_number = 0
        self._has_warned = False

    async def follow(self) -> None:
        """Until cancelled."""
        self._index.saw_every_event = True
        try:
            with _connect(zmq.SUB, self._source.address) as socket:
                socket.subscribe(b"")
                await self._replay()
                self._rank.caught_up.set()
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
                    self._index.follows_events = True
                    await self._take(number, frames[-1], is_live=True)
        finally:
            self._index.follows_events = False
            self._index.announced.clear()

    async def _replay(self) -> None:
        """Take what the engine has kept, from the next batch that we need."""
        if not self._source.replay_address:
            return
        with _connect(zmq.DEALER, self._source.replay_address) as socket:
            await socket.send_multipart([b"", self._next_number.to_bytes(8)])
            while await socket.poll(int(_REPLAY_TIMEOUT_S * 1000)):
                frames = await socket.recv_multipart()  # newer engines put a topic first
                if len(frames) < 2 or frames[-2] == _END_OF_REPLAY:
                    self._index.follows_events = True
                    return
                await self._take(int.from_bytes(frames[-2]), frames[-1], is_live=False)

    async def _take(self, number: int, payload: bytes, *, is_live: bool) -> None:
        if number < self._next_number:  # it came by replay already
            return
        if number > self._next_number:
            self._lose_track(f"{number - self._next_number} batches were missed")
        self._next_number = number + 1
        try:
            self._rank.apply(self._decoder.decode(payload), is_starting=is_live)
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
                self._rank.endpoint.name,
                reason,
            )


def _connect(kind: int, address: str) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger, socket.ipv6 = 0, "[" in address
    socket.connect(address)
    return socket

"""A connection between two of our processes, with many exchanges of messages under way at once.

An exchange is a *call*. The caller opens it with a message, whose handler runs on the other side
until it returns, the caller cancels it, or the channel closes. So whatever a handler holds for its
caller, it can give back in a `finally`, and a process that dies leaves nothing held.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, Union

import msgspec

from warmroute_core.errors import ApiError
from warmroute_core.overload.loop_lag import LoopLag

log = logging.getLogger(__name__)

_NOTICE = 0
"""The number of a message that belongs to no call."""
_encode = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(list[tuple[int, msgspec.Raw]]).decode


class WireMessage(msgspec.Struct, tag=True, array_like=True):
    """On the wire it is its class's name and then its fields, in order."""


class Done(WireMessage):
    """A reply with nothing to say."""


class Ping(WireMessage):
    pass


class _Cancel(WireMessage):
    pass


class _Refusal(WireMessage):
    message: str
    param: str | None
    status: int
    headers: dict[str, str]


_INTERNAL_ERROR = _Refusal("Internal error. The server's log has the cause.", None, 500, {})
_M = TypeVar("_M", bound=WireMessage)
Handlers = Mapping[type[WireMessage], Callable[..., Awaitable[None] | None]]
"""Each takes a notice and returns at once, or is a coroutine that takes a message and its call."""


class ChannelClosedError(Exception):
    pass


class Carrier(Protocol):
    """Moves whole frames, and raises `OSError` once it cannot."""

    async def send(self, frame: bytes) -> None: ...
    async def receive(self) -> bytes: ...


class Call:
    """One side of an exchange. The caller must end it, with `forget` or `cancel`."""

    __slots__ = ("_channel", "_number", "inbox")

    def __init__(self, channel: "Channel", number: int) -> None:
        self._channel, self._number = channel, number
        self.inbox: asyncio.Queue[WireMessage | None] = asyncio.Queue()
        channel.calls[number] = self

    def send(self, message: WireMessage) -> None:
        self._channel.send(message, self._number)

    async def receive(self, kind: type[_M]) -> _M:
        """Raises the `ApiError` that its handler did, or `ChannelClosedError`."""
        message = await self.inbox.get()
        if isinstance(message, _Refusal):
            status, headers = message.status, message.headers
            raise ApiError(message.message, message.param, status=status, headers=headers)
        if not isinstance(message, kind):
            self._channel.close(f"it sent {type(message).__name__} in place of {kind.__name__}")
            raise ChannelClosedError
        return message

    def forget(self) -> None:
        """For a handler that ends by itself."""
        self._channel.calls.pop(self._number, None)

    def cancel(self) -> None:
        self.send(_Cancel())
        self.forget()


class Channel:
    """Only one side makes calls. Either can send notices, and all arrive in the order sent."""

    def __init__(self, carrier: Carrier, kinds: Iterable[type[WireMessage]]) -> None:
        """`kinds` are those that may arrive."""
        self.calls: dict[int, Call] = {}
        self.closed_for: str | None = None
        """The reason, once it has closed."""
        self._carrier = carrier
        any_kind: Any = Union[(Done, Ping, _Cancel, _Refusal, *kinds)]
        self._decode = msgspec.msgpack.Decoder(any_kind).decode
        self._unsent: list[msgspec.Raw] = []
        self._has_unsent, self._has_closed = asyncio.Event(), asyncio.Event()
        self._handling: dict[int, asyncio.Task[None]] = {}
        self._last_number = 0
        self.heard_at = time.monotonic()
        """When a frame last arrived."""

    def send(self, message: WireMessage, number: int = _NOTICE) -> None:
        """All that is sent in one turn of the loop goes in one frame."""
        if not self.closed_for:
            self._unsent.append(msgspec.Raw(_encode((number, message))))
            self._has_unsent.set()

    def open(self, message: WireMessage) -> Call:
        if self.closed_for:
            raise ChannelClosedError
        self._last_number += 1
        self.send(message, self._last_number)
        return Call(self, self._last_number)

    async def ask(self, message: WireMessage, kind: type[_M]) -> _M:
        """A call with one reply."""
        call = self.open(message)
        try:
            return await call.receive(kind)
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            call.forget()

    def close(self, reason: str) -> None:
        if not self.closed_for:
            self.closed_for = reason
            self._has_closed.set()
            for task in self._handling.values():
                task.cancel()
            for call in self.calls.values():
                call.inbox.put_nowait(None)

    async def run(self, handlers: Handlers, *watchers: Awaitable[None]) -> None:
        """Until it closes. `watchers` run meanwhile, and may close it."""
        works = self._read({Ping: _answer_ping, **handlers}), self._write(), *watchers
        tasks = [asyncio.create_task(self._closing_on_error(work)) for work in works]
        try:
            await self._has_closed.wait()
        finally:
            self.close("this process is stopping")
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, *self._handling.values(), return_exceptions=True)

    async def keep_pinging(self, interval_s: float, patience_s: float, lag: LoopLag) -> None:
        """A watcher for the caller. A ping waits behind all else, so this notices a backlog too."""
        with contextlib.suppress(TimeoutError):
            while True:
                async with lag.timeout(patience_s):
                    await self.ask(Ping(), Done)
                await asyncio.sleep(interval_s)
        self.close(f"it did not answer within {patience_s:g} s")

    async def expect_to_hear(self, patience_s: float, lag: LoopLag) -> None:
        """A watcher for the other side."""
        heard_at, silent_since = self.heard_at, lag.attentive_s()
        while lag.attentive_s() - silent_since < patience_s:
            await asyncio.sleep(min(1.0, patience_s / 8))
            if heard_at != self.heard_at:
                heard_at, silent_since = self.heard_at, lag.attentive_s()
        self.close(f"it was silent for {patience_s:g} s")

    async def _closing_on_error(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (OSError, ChannelClosedError):
            self.close("its connection has closed")
        except Exception as error:
            log.exception("A channel between gateway processes failed")
            self.close(type(error).__name__)

    async def _write(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, []
            await self._carrier.send(_encode(unsent))

    async def _read(self, handlers: Handlers) -> None:
        while (frame := await self._carrier.receive()) and not self.closed_for:
            self.heard_at = time.monotonic()
            for number, raw in _split(frame):
                try:
                    message = self._decode(raw)
                except msgspec.ValidationError as error:
                    log.error("A message from another gateway process is not valid: %s", error)
                    self._fail_call(number)
                else:
                    self._deliver(number, message, handlers)

    def _deliver(self, number: int, message: WireMessage, handlers: Handlers) -> None:
        if number == _NOTICE:
            handlers[type(message)](message)
        elif number > self._last_number:
            self._last_number = number
            self._start_handler(handlers[type(message)], message, number)
        elif isinstance(message, _Cancel):
            if task := self._handling.get(number):
                task.cancel()
        elif call := self.calls.get(number):
            call.inbox.put_nowait(message)

    def _fail_call(self, number: int) -> None:
        """Only that one, since all the others are other clients' requests."""
        if number > self._last_number:
            self._last_number = number
            self.send(_INTERNAL_ERROR, number)
        elif call := self.calls.get(number):
            call.inbox.put_nowait(_INTERNAL_ERROR)

    def _start_handler(
        self, handler: Callable[..., Any], message: WireMessage, number: int
    ) -> None:
        call = Call(self, number)

        async def handle() -> None:
            try:
                await handler(message, call)
            except ApiError as error:
                call.send(
                    _Refusal(str(error), error.param, error.status, {**(error.headers or {})})
                )
            except Exception:
                log.exception("Handling %s failed", type(message).__name__)
                call.send(_INTERNAL_ERROR)

        def end(_: object) -> None:
            call.forget()
            del self._handling[number]

        task = self._handling[number] = asyncio.create_task(handle())
        task.add_done_callback(end)


async def _answer_ping(_: Ping, call: Call) -> None:
    call.send(Done())

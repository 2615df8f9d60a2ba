"""Runs the engine on a thread of its own, so that HTTP is served during a long step.

Only that thread changes the engine. Commands reach it between steps, and what it reports comes
back to the event loop in order.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from warmroute_core.errors import ApiError
from warmroute_core.events import KVEvent
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.engine import Engine, StepReport
from warmroute_replica.engine.generation import Generation, TokenOutput
from warmroute_replica.engine.sequence import Sequence

_T = TypeVar("_T")
Command = Callable[[], None]
_IDLE_S = 1.0
"""How often an idle engine lets priorities expire."""
_OUTPUTS_PER_TURN = 64


class OutputStream:
    """The outputs of one request's generations, as they come."""

    def __init__(self, count: int) -> None:
        self._unfinished = count
        self.arrival_s = time.monotonic()
        self.last_token_s: dict[Generation, float] = {}
        self.queue: asyncio.Queue[TokenOutput | Generation] = asyncio.Queue()
        """A generation by itself has failed."""

    async def __aiter__(self) -> AsyncIterator[TokenOutput]:
        for count in itertools.count(1):
            if not self._unfinished:
                return
            if not count % _OUTPUTS_PER_TURN:  # a backlog would never give way to other streams
                await asyncio.sleep(0)
            output = await self.queue.get()
            if isinstance(output, Generation):
                raise _error_of(output)
            self._unfinished -= bool(output.finish_reason)
            yield output


class EngineLoop:
    """The event loop's side of the engine. It can be used once `loaded` has been awaited."""

    engine: Engine

    def __init__(self, config: ReplicaConfig) -> None:
        self.on_step: Callable[[StepReport], None] = lambda _: None
        self.on_events: Callable[[list[KVEvent]], None] = lambda _: None
        self.live: dict[Generation, OutputStream] = {}
        """Every generation that has been submitted and has not ended."""
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        loaded: concurrent.futures.Future[None] = concurrent.futures.Future()
        loaded.set_running_or_notify_cancel()
        self.loaded = asyncio.wrap_future(loaded)
        self._thread = threading.Thread(
            target=self._work, args=(config, loaded), name="engine", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """End the thread after its present step."""
        self._commands.put(None)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextlib.contextmanager
    def run(self, generations: list[Generation]) -> Iterator[OutputStream]:
        """Submit generations together. Those unfinished when the block is left are aborted."""
        stream = OutputStream(len(generations))
        self.live.update(dict.fromkeys(generations, stream))
        self._commands.put(lambda: self.engine.add(*generations))
        try:
            yield stream
        finally:
            unfinished = [each for each in generations if self.live.pop(each, None)]
            self._commands.put(lambda: self.engine.remove(*unfinished))

    async def call(self, command: Callable[[], _T]) -> _T:
        """Run a command between two steps. Returns once its events have been passed on."""
        results: asyncio.Queue[_T] = asyncio.Queue()
        self.submit(command, results.put_nowait)
        return await results.get()

    async def prefetch(self, sequence: Sequence) -> None:
        ended = asyncio.Event()
        on_end = functools.partial(self._loop.call_soon_threadsafe, ended.set)
        self._commands.put(lambda: self.engine.prefetch(sequence, on_end))
        await ended.wait()

    def submit(self, command: Callable[[], Any], receive: Callable[[Any], None]) -> None:
        """As `call`. `receive` gets the result after all earlier events and before any later."""

        def run() -> None:
            result = command()
            self._pass_on_events()
            self._loop.call_soon_threadsafe(receive, result)

        self._commands.put(run)

    def _deliver(self, report: StepReport) -> None:
        self.on_step(report)
        for output in report.outputs:
            if stream := self.live.get(output.generation):
                stream.queue.put_nowait(output)
                if output.finish_reason:
                    del self.live[output.generation]
        for generation in report.failed:
            if stream := self.live.pop(generation, None):
                stream.queue.put_nowait(generation)

    # What follows runs on the engine's thread.

    def _work(self, config: ReplicaConfig, loaded: concurrent.futures.Future[None]) -> None:
        try:
            # Loaded here so that torch starts its compute threads once, for this thread.
            self.engine = Engine(config)
        except Exception as error:
            loaded.set_exception(error)
            return
        self.engine.wake = lambda: self._commands.put(lambda: None)
        loaded.set_result(None)
        while self._obey_commands():
            report = self.engine.step()
            self._pass_on_events()  # first, so a gateway knows of a block before its client does
            self._loop.call_soon_threadsafe(self._deliver, report)
            del report  # or an idle engine would keep its last requests

    def _obey_commands(self) -> bool:
        """Returns when there is a step to run, or False when told to stop."""
        while not (self.engine.can_step and self._commands.empty()):
            try:
                command = self._commands.get(timeout=_IDLE_S)
            except queue.Empty:
                self.engine.cache.set_time(time.monotonic())
                continue
            if command is None:
                return False
            command()
            del command  # as for the report
        return True

    def _pass_on_events(self) -> None:
        if events := self.engine.cache.prefixes.take_events():
            self._loop.call_soon_threadsafe(self.on_events, events)


def _error_of(generation: Generation) -> ApiError:
    if reason := generation.failure:
        return ApiError(f"The answer could not be held to its format: {reason}")
    message = "The model failed on this request. The replica's log has the cause."
    return ApiError(message, status=500)

"""Runs the engine on a thread of its own, so that HTTP is served during a long step.

Only that thread changes the engine. Commands reach it between steps, and what it reports comes
back to the event loop in order.
"""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Self

from warmroute_core.errors import ApiError
from warmroute_core.events import KVEvent
from warmroute_replica.config import ReplicaConfig
from warmroute_replica.engine.engine import Engine, StepReport
from warmroute_replica.engine.generation import Generation, TokenOutput

Command = Callable[[], None]
_IDLE_S = 1.0
"""How often an idle engine lets priorities expire."""


class OutputStream:
    """The outputs of one request's generations, as they come."""

    def __init__(self, count: int) -> None:
        self._unfinished = count
        self.arrival_s = time.monotonic()
        self.last_token_s: dict[Generation, float] = {}
        self.queue: asyncio.Queue[TokenOutput | ApiError] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[TokenOutput]:
        while self._unfinished:
            output = await self.queue.get()
            if isinstance(output, ApiError):
                raise output
            self._unfinished -= bool(output.finish_reason)
            yield output


class EngineLoop:
    engine: Engine

    def __init__(self) -> None:
        self.on_step: Callable[[StepReport], None] = lambda _: None
        self.on_events: Callable[[list[KVEvent]], None] = lambda _: None
        self.live: dict[Generation, OutputStream] = {}
        """Every generation that has been submitted and has not ended."""
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._thread: threading.Thread

    @classmethod
    async def start(cls, config: ReplicaConfig) -> Self:
        self = cls()
        loaded: concurrent.futures.Future[None] = concurrent.futures.Future()
        loaded.set_running_or_notify_cancel()
        self._thread = threading.Thread(
            target=self._work, args=(config, loaded), name="engine", daemon=True
        )
        self._thread.start()
        await asyncio.wrap_future(loaded)
        return self

    def stop(self) -> None:
        """End the thread after its present step."""
        self._commands.put(None)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextlib.contextmanager
    def run(self, generations: list[Generation]) -> Iterator[OutputStream]:
        """Submit generations together. Those unfinished when the block is left are aborted."""
        answers = OutputStream(len(generations))
        self.live.update(dict.fromkeys(generations, answers))
        self._for_each(self.engine.add, generations)
        try:
            yield answers
        finally:
            unfinished = [each for each in generations if self.live.pop(each, None)]
            self._for_each(self.engine.remove, unfinished)

    async def call(self, command: Command) -> None:
        """Run a command between two steps. Returns once its events have been passed on."""
        done = asyncio.Event()

        def run() -> None:
            command()
            self._pass_on_events()
            self._loop.call_soon_threadsafe(done.set)

        self._commands.put(run)
        await done.wait()

    def snapshot(self, receive: Callable[[list[KVEvent]], None]) -> None:
        """Give `receive` the cache's content. Later calls of `on_events` carry on from it."""

        def run() -> None:
            self._pass_on_events()
            self._loop.call_soon_threadsafe(receive, self.engine.cache.prefixes.snapshot())

        self._commands.put(run)

    def _for_each(self, action: Callable[[Generation], None], items: list[Generation]) -> None:
        def run() -> None:
            for generation in items:
                action(generation)

        self._commands.put(run)

    def _deliver(self, report: StepReport) -> None:
        self.on_step(report)
        for output in report.outputs:
            if answers := self.live.get(output.generation):
                answers.queue.put_nowait(output)
                if output.finish_reason:
                    del self.live[output.generation]
        for generation in report.failed:
            if answers := self.live.pop(generation, None):
                answers.queue.put_nowait(_error_of(generation))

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
        return True

    def _pass_on_events(self) -> None:
        if events := self.engine.cache.prefixes.take_events():
            self._loop.call_soon_threadsafe(self.on_events, events)


def _error_of(generation: Generation) -> ApiError:
    if reason := generation.failure:
        return ApiError(f"The answer could not be held to its schema: {reason}")
    message = "The model failed on this request. The replica's log has the cause."
    return ApiError(message, status=500)

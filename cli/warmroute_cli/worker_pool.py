"""A gateway's `--workers` as child processes, which all accept from its client port."""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from typing import NamedTuple, Self

from warmroute_cli.http_server import ServerConfig
from warmroute_cli.supervisor import ChildProcess
from warmroute_gateway.config import GatewayConfig
from warmroute_gateway.state.local import State
from warmroute_gateway.workers.service import WorkerService

log = logging.getLogger(__name__)

_LENGTH_BYTES = 4
_EXIT_S = 2.0
"""How long a worker has to end by itself, once its work is over."""


class Assignment(NamedTuple):
    """It goes through standard input, since a command line would show the secrets."""

    name: str
    config: GatewayConfig
    server: ServerConfig
    port_fd: int
    channel_fd: int


class SocketCarrier:
    """Frames on a local socket, each after its length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.writelines((len(frame).to_bytes(_LENGTH_BYTES), frame))
        await self._writer.drain()

    async def receive(self) -> bytes:
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise ConnectionError from None

    def close(self) -> None:
        self._writer.transport.abort()


class WorkerPool:
    def __init__(
        self, service: WorkerService, state: State, server: ServerConfig, claimed: socket.socket
    ) -> None:
        self.service, self.state, self.server, self.claimed = service, state, server, claimed
        self.workers = [_WorkerProcess(str(n), self) for n in range(state.fleet.config.workers)]
        self._restarters: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Opens once all are serving. Leaving cuts off whatever `wind_down` has not seen out."""
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.claimed.close)
            for worker in self.workers:
                await worker.start()
                stack.push_async_callback(worker.stop)
            for worker in self.workers:
                await worker.until_serving()
            self._restarters = [asyncio.create_task(each.keep_running()) for each in self.workers]
            stack.callback(self._stop_restarting)
            yield self

    async def wind_down(self, delay_s: float, timeout_s: float) -> None:
        """Each worker does so by itself, with the same times."""
        self._stop_restarting()
        self.state.stop_holding()
        self.claimed.close()  # or connections would wait in its queue after the workers had left
        await asyncio.gather(*(each.wind_down(timeout_s + _EXIT_S) for each in self.workers))

    def _stop_restarting(self) -> None:
        for restarter in self._restarters:
            restarter.cancel()


class _WorkerProcess(ChildProcess):
    def __init__(self, number: str, pool: WorkerPool) -> None:
        super().__init__(f"worker-{number}")
        self._number, self._pool = number, pool
        self._is_serving = asyncio.Event()
        self._keeper: asyncio.Task[None]

    async def start(self) -> None:
        pool, (ours, theirs) = self._pool, socket.socketpair()
        with theirs:
            files = pool.claimed.fileno(), theirs.fileno()
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "warmroute_cli.worker"),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=files,
                start_new_session=True,
            )
        assert self.process.stdin
        assignment = Assignment(self.name, pool.state.fleet.config, pool.server, *files)
        self.process.stdin.write(pickle.dumps(assignment))
        self._keeper = asyncio.create_task(self._keep_channel(ours, self.process))

    async def until_serving(self) -> None:
        """Raises `StartupError` if it never will be."""
        serving = asyncio.create_task(self._is_serving.wait())
        await asyncio.wait([serving, self._keeper], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        self.check_running()

    async def wind_down(self, timeout_s: float) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
        await asyncio.wait([self._keeper], timeout=timeout_s)

    async def stop(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def _keep_channel(self, end: socket.socket, process: asyncio.subprocess.Process) -> None:
        """A worker is of no use without its channel, so this ends with the process."""
        with contextlib.closing(await SocketCarrier.open(end)) as carrier:
            reason = await self._pool.service.serve(self._number, carrier, self._is_serving.set)
        try:
            await asyncio.wait_for(process.wait(), _EXIT_S)
        except TimeoutError:
            log.warning("%s is being killed, since %s", self.name, reason)
            process.kill()
            await process.wait()

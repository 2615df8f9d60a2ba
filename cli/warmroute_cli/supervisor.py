"""A child process: started, waited for, restarted when it dies, and stopped."""

import asyncio
import contextlib
import logging
import signal
import sys
import time

import aiohttp

from warmroute_core.errors import StartupError

log = logging.getLogger(__name__)

_STOP_GRACE_S = 5.0
_MAX_RESTART_DELAY_S = 30.0


class ChildProcess:
    def __init__(self, name: str) -> None:
        self.name = name
        self.process: asyncio.subprocess.Process

    async def start(self) -> None:
        raise NotImplementedError

    def check_running(self) -> None:
        """While it is starting. Raises `StartupError` if it has ended."""
        if (status := self.process.returncode) is not None:
            raise StartupError(f"{self.name} {_describe(status)} before it was ready.")

    async def keep_running(self) -> None:
        delay_s = 0.0
        while True:
            started_s = time.monotonic()
            status = await self.process.wait()
            # One that keeps dying is tried ever less often.
            is_repeat = time.monotonic() - started_s < 2 * _MAX_RESTART_DELAY_S
            delay_s = min(_MAX_RESTART_DELAY_S, 2 * delay_s + 0.5) if is_repeat else 0.5
            log.warning("%s %s. Restarting it in %.1f s.", self.name, _describe(status), delay_s)
            await asyncio.sleep(delay_s)
            await self.start()


class ReplicaProcess(ChildProcess):
    def __init__(
        self, name: str, url: str, arguments: list[str], environment: dict[str, str]
    ) -> None:
        super().__init__(name)
        self.url = url
        self._arguments = arguments
        self._environment = environment

    async def start(self) -> None:
        self.process = await asyncio.create_subprocess_exec(
            # -P keeps the working folder, which may hold anything, off the import path.
            *(sys.executable, "-P", "-m", "warmroute_cli", "replica"),
            f"--supervised-as={self.name}",
            *self._arguments,
            stdin=asyncio.subprocess.PIPE,
            env=self._environment,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which then stops it
        )

    async def is_ready(self, http: aiohttp.ClientSession) -> bool:
        """Raises `StartupError` if it never will be."""
        self.check_running()
        try:
            async with http.get(self.url + "/health") as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), _STOP_GRACE_S)
                return
            self.process.kill()
        await self.process.wait()


def _describe(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"

"""`--usage-log`: a line for each request, with its tokens and none of its text."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from warmroute_core.errors import StartupError
from warmroute_gateway.monitoring.log_file import LogFile
from warmroute_gateway.monitoring.outcomes import HITS, divide_prompt
from warmroute_gateway.pipeline.events import Listener, RequestInfo, Served
from warmroute_gateway.state.channel import WireMessage

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WRITE_INTERVAL_S = 0.2
MAX_UNWRITTEN_BYTES = 32 * 2**20
"""About 100,000 lines, which wait in memory while the file cannot be written."""
_WRITE_BYTES = 2**18

_Tokens = Annotated[int, msgspec.Meta(ge=0)]


class UsageLine(msgspec.Struct, kw_only=True):
    version: int
    time: datetime
    """When it ended."""
    request_id: str
    tenant: str | None = None
    model: str | None = None
    adapter: str | None = None
    alias: str | None = None
    path: str | None = None
    batch: bool = False
    status: int
    prompt_tokens: _Tokens
    cached_tokens: _Tokens
    """They are among the prompt's."""
    output_tokens: _Tokens
    estimated: bool


class UsageReport(WireMessage):
    line: bytes


class UsageReporter(Listener):
    """A worker's reports go to its main process, which alone writes the file."""

    def __init__(self, report: Callable[[UsageReport], None]) -> None:
        self._report = report

    def on_end(self, info: RequestInfo, served: Served | None) -> None:
        prompt_tokens, cached_tokens = _prompt_and_cached(served) if served else (0, 0)
        was_cut_off = bool(info.attempts) and not info.attempts[-1].was_refused
        line = UsageLine(
            version=FORMAT_VERSION,
            time=datetime.fromtimestamp(round(time.time(), 3), UTC),
            request_id=info.incoming.id,
            tenant=info.tenant.name if info.tenant else None,
            path=info.incoming.path,
            status=info.status,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            output_tokens=served.output_tokens if served else 0,
            estimated=served.is_estimated if served else was_cut_off,
        )
        if request := info.request:
            line.model, line.adapter = request.model.name, request.routing.prompt.scope.adapter
            line.alias, line.batch = request.choice.alias, request.routing.is_batch
        self._report(UsageReport(msgspec.json.encode(line) + b"\n"))


def _prompt_and_cached(served: Served) -> tuple[int, int]:
    """As its client was told, or else as `warmroute_prompt_tokens_total` counts them."""
    usage = served.usage
    if served.is_estimated and served.request.routing.prompt.length:
        outcomes = divide_prompt(served)
        return sum(outcomes.values()), sum(outcomes.get(each, 0) for each in HITS)
    return (usage.prompt_tokens, usage.cached_tokens or 0) if usage else (0, 0)


class UsageLog:
    def __init__(self, path: str) -> None:
        try:
            self._file = LogFile(path)
        except OSError as error:
            raise StartupError(f"Cannot write the usage log {path}: {error.strerror}.") from None
        self.is_writable = True
        self.lost_lines = 0
        self._unwritten: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._writer = ThreadPoolExecutor(1, "usage")
        self._writing: asyncio.Task[None] | None = None

    def add(self, report: UsageReport) -> None:
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self.lost_lines += 1
            return
        self._unwritten.append(report.line)
        self._unwritten_bytes += len(report.line)

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(WRITE_INTERVAL_S)
            if self._unwritten:
                self._writing = asyncio.create_task(self._write_all())
                await asyncio.shield(self._writing)  # or a line could be written twice

    async def close(self) -> None:
        """After `keep_writing` has been cancelled."""
        if self._writing:
            await self._writing
        await self._write_all()
        if lost := self.lost_lines + len(self._unwritten):
            log.error("%s lacks %d requests, which could not be written", self._file.path, lost)
        self._file.close()

    async def _write_all(self) -> None:
        """Lines are let go only once they are in the file."""
        while lines := self._first_lines():
            data = b"".join(lines)
            try:
                await asyncio.wrap_future(self._writer.submit(self._file.append, data))
            except OSError as error:
                if self.is_writable:
                    log.error(
                        "Usage is kept in memory until %s takes it: %s", self._file.path, error
                    )
                self.is_writable = False
                return
            for _ in lines:
                self._unwritten.popleft()
            self._unwritten_bytes -= len(data)
            if not self.is_writable:
                log.info("%s is being written again", self._file.path)
            self.is_writable = True

    def _first_lines(self) -> list[bytes]:
        lines, size = [], 0
        for line in self._unwritten:
            if size > _WRITE_BYTES:
                break
            lines.append(line)
            size += len(line)
        return lines

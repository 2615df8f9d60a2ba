"""What any of our servers needs as a process: a log, sockets, and a clean end on a signal."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NoReturn

import prometheus_client
import uvloop
from aiohttp import web

from warmroute_core.errors import StartupError

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 0.5
_BACKLOG = 4096
_OPEN_FILES = 65536


def set_up(name: str) -> None:
    """Call first. `name` opens each log line, since several processes share one terminal."""
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("cli", "core", "gateway", "replica"):
        logging.getLogger(f"warmroute_{package}").setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    prometheus_client.disable_created_metrics()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # a relayed stream takes two, and 1,024 is common
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def run(main: Coroutine[Any, Any, None]) -> NoReturn:
    """Run until `main` ends or a signal cancels it, and then exit the process."""

    def exit_on_crash(crash: threading.ExceptHookArgs) -> None:
        log.critical("A thread crashed", exc_info=crash.exc_value)
        _exit(1)

    threading.excepthook = exit_on_crash
    loop = uvloop.new_event_loop()
    task = loop.create_task(main)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        pass
    except StartupError as error:
        print(f"Error: {error}", file=sys.stderr)
        _exit(1)
    except Exception:
        log.exception("Stopped by an unexpected error")
        _exit(1)
    _exit(0)


def exit_with_parent() -> None:
    """Exit when standard input closes, which it does however the supervisor ends."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Claim a port before slow work starts. Connections are refused until `serving`."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        claimed = socket.socket(family, kind)
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
    except (OSError, UnicodeError) as error:
        message = f"Cannot listen on {host} port {port}: {error}. Change --host or {flag}."
        raise StartupError(message) from error
    return claimed


def url_of(claimed: socket.socket) -> str:
    """Where a client on this machine reaches it."""
    host, port = claimed.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def serving(app: web.Application, claimed: socket.socket) -> AsyncIterator[None]:
    # Without `handler_cancellation`, work would go on for a client that has left.
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_GRACE_S
    )
    await runner.setup()
    try:
        try:
            claimed.listen(_BACKLOG)
        except OSError as error:  # another process claimed it too, and was ready first
            raise StartupError(f"Cannot listen at {url_of(claimed)}: {error.strerror}.") from error
        await web.SockSite(runner, claimed, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def _exit(status: int) -> NoReturn:
    """At once: a normal exit would wait for threads that are in a download or a long step."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

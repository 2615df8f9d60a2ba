"""What any of our servers needs as a process: its limits, and a clean end on a signal."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn

import prometheus_client
import uvloop

from warmroute_cli import logs
from warmroute_core.errors import StartupError

log = logging.getLogger(__name__)

_OPEN_FILES = 65536
_YOUNG_OBJECTS = 10_000
"""At the default of 700, the objects of requests under way are walked again and again."""
_SWITCH_INTERVAL_S = 0.0005
"""While a thread runs Python, the loop waits so long for the GIL after each system call."""


def set_up(name: str, log_format: str) -> None:
    """Call first."""
    logs.set_up(name, log_format)
    prepare_libraries()


def prepare_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    prometheus_client.disable_created_metrics()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # a relayed stream takes two, and 1,024 is common
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def tune_for_gateway() -> None:
    # transformers would import it for a tokenizer, if it is installed, and that takes 230 MiB.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    sys.setswitchinterval(_SWITCH_INTERVAL_S)


def run(main: Coroutine[Any, Any, None]) -> NoReturn:
    """Run until `main` ends or a signal cancels it, and then exit the process."""

    def exit_on_crash(crash: threading.ExceptHookArgs) -> None:
        log.critical("A thread crashed", exc_info=crash.exc_value)
        exit_now(1)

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
        exit_now(1)
    except Exception:
        log.exception("Stopped by an unexpected error")
        exit_now(1)
    exit_now(0)


async def until_terminated(*, ignores_hangup: bool = False) -> None:
    """Wait for SIGTERM or SIGHUP, which no longer cancel the process. Ctrl-C still does."""
    gc.freeze()  # or each full collection would stall requests to walk all of transformers
    gc.set_threshold(_YOUNG_OBJECTS)
    terminated, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    if ignores_hangup:
        loop.add_signal_handler(signal.SIGHUP, log.info, "SIGHUP is ignored: reloads need none")
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, terminated.set)
    await terminated.wait()


def exit_with_parent() -> None:
    """Exit when standard input closes, which it does however the supervisor ends."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """At once: a normal exit would wait for threads that are in a download or a long step."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""Calls a function on a large body in a process of its own.

A JSON parser keeps the GIL until it has finished, so on a thread it would still stall the event
loop. The process also takes all that it has allocated with it when it ends.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from warmroute_core.errors import ApiError, too_busy

_T = TypeVar("_T")
_NICENESS = 10


def call_in_subprocess(function: Callable[..., _T], data: bytes, *arguments: object) -> _T:
    """Blocks. `function` gets `data` and `arguments`, and its module should be quick to import."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
        ) as process:
            assert process.stdin and process.stdout
            pickle.dump((function, arguments, len(data)), process.stdin)
            process.stdin.write(data)
            process.stdin.close()
            result, refusal = pickle.load(process.stdout)  # lets go of the GIL at each read
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise too_busy("The server lacks the resources to read so large a body now.", 5) from error
    try:
        if refusal:
            raise refusal
        return cast("_T", result)
    finally:
        del refusal  # its traceback holds this frame


def _serve() -> None:
    os.nice(_NICENESS)
    gc.disable()
    function, arguments, size = pickle.load(sys.stdin.buffer)
    outcome: tuple[object, ApiError | None]
    try:
        outcome = function(sys.stdin.buffer.read(size), *arguments), None
    except ApiError as refusal:
        outcome = None, refusal
    with contextlib.suppress(BrokenPipeError):
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # with no time spent on freeing it all


if __name__ == "__main__":
    _serve()

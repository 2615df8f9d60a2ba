"""The `warmroute` command as a real process."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request

import psutil
from click.testing import CliRunner

from warmroute_cli.main import main
from warmroute_core.ports import reserve_ports

WARMROUTE = [sys.executable, "-m", "warmroute_cli"]


async def operate(gateway, *command):
    """Run an operator's command against a gateway that is in this process."""
    arguments = [*command, f"--admin-port={gateway.admin_port}"]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


def wait_until(check, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not check():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """A server on free ports, with its output in a file. Ends with its block."""

    def __init__(self, folder, *arguments, program=WARMROUTE, env=None):
        port, admin_port = reserve_ports(2)
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        self.admin_option = f"--admin-port={admin_port}"
        is_gateway = arguments[0] in ("up", "gateway")
        self._ready_url = self.url + ("/ready" if is_gateway else "/health")
        self._line = [*program, *arguments, f"--port={port}", *[self.admin_option] * is_gateway]
        self._env = os.environ | {"WARMROUTE_SHUTDOWN_DELAY": "0"} | (env or {})
        self._log = folder / f"{port}.log"
        self.start()

    def start(self):
        """Again, on the same ports."""
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._line, stdout=log, stderr=log, cwd=self._log.parent, env=self._env
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait(30)

    @property
    def output(self):
        return self._log.read_text()

    def printed(self, pattern):
        """The first group of a pattern, once it is in the output."""
        wait_until(lambda: re.search(pattern, self.output))
        return re.search(pattern, self.output)[1]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.output
            with contextlib.suppress(OSError), urllib.request.urlopen(self._ready_url):
                return True

        wait_until(is_ready)

"""The `warmroute` command as a real process."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request

import psutil

WARMROUTE = [sys.executable, "-m", "warmroute_cli"]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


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
    """`up` or `gateway`, on free ports, with its output in a file. Ends with its block."""

    def __init__(self, folder, *arguments, program=WARMROUTE, env=None):
        port, admin_port = free_ports(2)
        self.url, self.admin_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"
        self._log = folder / f"{port}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, *arguments, f"--port={port}", f"--admin-port={admin_port}"],
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | {"WARMROUTE_SHUTDOWN_DELAY": "0"} | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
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
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + "/ready"):
                return True

        wait_until(is_ready)

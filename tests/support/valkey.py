"""A real valkey-server on loopback, which keeps nothing across a restart."""

import contextlib
import signal
import socket
import subprocess

import redis

from tests.support.commands import wait_until
from warmroute_core.ports import reserve_ports


class Valkey:
    def __init__(self, program, *options, is_tls=False):
        [self.port] = reserve_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        ports = ["--port", "0", "--tls-port"] if is_tls else ["--port"]
        self._line = [
            program,
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            *ports,
            str(self.port),
            *options,
        ]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        def is_listening():
            assert self._process.poll() is None, self._line
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        self._process = subprocess.Popen(self._line, stdout=subprocess.DEVNULL)
        wait_until(is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self):
        return redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)

    def contents(self):
        """Every key, with its value."""
        with self.client() as client:
            read = {
                "string": client.get,
                "hash": client.hgetall,
                "set": client.smembers,
                "zset": lambda key: client.zrange(key, 0, -1, withscores=True),
                "list": lambda key: client.lrange(key, 0, -1),
                "none": lambda _: None,
            }
            return {key: read[client.type(key)](key) for key in client.scan_iter()}

    def places_taken(self):
        """Of all tenants' `max_concurrent_requests`."""
        members = [value for key, value in self.contents().items() if ":gateway:" in key]
        fields = [each for member in members for each in (member or {}).items()]
        return sum(int(count) for name, count in fields if name.startswith("requests:"))

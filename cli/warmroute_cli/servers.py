"""Runs a gateway or a replica on its sockets."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

from warmroute_cli.process import bind, serving, url_of
from warmroute_core.errors import StartupError
from warmroute_gateway.api.server import Gateway, open_gateway
from warmroute_gateway.config import GatewayConfig
from warmroute_replica.config import ReplicaConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class GatewayPorts:
    client: socket.socket
    admin: socket.socket

    @classmethod
    def claim(cls, host: str, port: int, admin_port: int) -> Self:
        if port and port == admin_port:
            raise StartupError(f"--port and --admin-port are both {port}. Change one.")
        return cls(bind(host, port, "--port"), bind(host, admin_port, "--admin-port"))


@contextlib.asynccontextmanager
async def serving_gateway(config: GatewayConfig, ports: GatewayPorts) -> AsyncIterator[Gateway]:
    async with (
        open_gateway(config) as gateway,
        serving(gateway.admin_app, ports.admin),
        serving(gateway.client_app, ports.client),
    ):
        yield gateway


async def run_gateway(config: GatewayConfig, host: str, port: int, admin_port: int) -> None:
    ports = GatewayPorts.claim(host, port, admin_port)
    async with serving_gateway(config, ports):
        client, admin = url_of(ports.client), url_of(ports.admin)
        log.info("Serving at %s/v1, with metrics at %s/metrics", client, admin)
        await serve_forever()


async def run_replica(config: ReplicaConfig, host: str, port: int) -> None:
    require_torch()
    claimed = bind(host, port, "--port")
    from warmroute_replica.api.server import open_replica  # imports torch

    async with open_replica(config) as app, serving(app, claimed):
        log.info("Serving at %s/v1", url_of(claimed))
        await serve_forever()


async def serve_forever() -> None:
    gc.freeze()  # or each full collection would stall requests to walk all of transformers
    await asyncio.Event().wait()


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise StartupError(
            "A replica needs torch, which comes with the `replica` extra. "
            "In warmroute's folder, run: pip install '.[replica]'"
        )

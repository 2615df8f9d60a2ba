"""The commands."""

import asyncio
from pathlib import Path
from typing import Any

import click

from warmroute_cli import options, process
from warmroute_cli.drain import run_drain
from warmroute_cli.listener import local_url
from warmroute_cli.servers import ServerConfig, run_gateway, run_replica
from warmroute_cli.up import DEMO_MODEL, run_up
from warmroute_gateway.config import GatewayConfig, replica_name
from warmroute_replica.config import ReplicaConfig


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="warmroute")
def main() -> None:
    """Send each LLM request to the replica that already holds its prefix.

    Every option is also a variable: --admin-port is WARMROUTE_ADMIN_PORT.
    """


@main.command(
    params=[
        click.Argument(["model"], required=False, envvar="WARMROUTE_MODEL"),
        options.REPLICAS,
        *options.SERVER,
        *options.GATEWAY,
        *options.REPLICA,
        options.SECRET,
    ]
)
def up(**values: Any) -> None:
    """Start replicas of MODEL and a gateway in front of them.

    MODEL is a Hugging Face name or a folder. Without one, a small chat model runs on the CPU.
    """
    if not values["model"]:
        values["model"] = DEMO_MODEL
        values["device"] = "cpu" if values["device"] == "auto" else values["device"]
    config = _replica_config(values)
    process.set_up("up", values["log_format"])
    process.run(run_up(values, config))


@main.command(
    params=[
        options.URLS,
        *options.SERVER,
        *options.GATEWAY,
        options.K8S_SERVICE,
        options.TOKENIZER,
        options.CHAT_TEMPLATE,
        options.SECRET,
    ]
)
def gateway(**values: Any) -> None:
    """Route requests over the replicas at URLS."""
    if not (values["urls"] or values["k8s_service"] or values["config"]):
        raise click.UsageError("Give the replicas' URLS, a --k8s-service, or a --config file.")
    replicas = {replica_name(url): url for url in values["urls"]}
    config = options.make_config(GatewayConfig, values | {"replicas": replicas})
    process.set_up("gateway", values["log_format"])
    process.run(
        run_gateway(config, options.make_config(ServerConfig, values), values["admin_port"])
    )


@main.command(
    params=[
        click.Argument(["model"], envvar="WARMROUTE_MODEL"),
        *options.SERVER,
        *options.REPLICA,
        options.SECRET,
        options.SUPERVISED_AS,
    ]
)
def replica(**values: Any) -> None:
    """Serve MODEL, a Hugging Face name or a folder, on the paged-KV engine."""
    config = _replica_config(values)
    process.set_up(values["supervised_as"] or "replica", values["log_format"])
    if values["supervised_as"]:
        process.exit_with_parent()
    process.run(run_replica(config, options.make_config(ServerConfig, values)))


@main.command(params=[click.Argument(["replica"]), options.UNDO, options.HOST, *options.ADMIN])
def drain(replica: str, undo: bool, host: str, admin_port: int, admin_token: str | None) -> None:
    """Have a gateway stop sending to REPLICA, a name or a URL, and wait until it is empty."""
    asyncio.run(run_drain(local_url(host, admin_port), admin_token, replica, undo=undo))


def _replica_config(values: dict[str, Any]) -> ReplicaConfig:
    config = options.make_config(ReplicaConfig, values)
    if config.model.startswith((".", "/", "~")) and not Path(config.model).is_dir():
        raise click.UsageError(f"The model's folder {config.model} does not exist.")
    if config.kv_blocks and config.kv_cache_memory_bytes:
        raise click.UsageError("Give --kv-blocks or --kv-cache-memory-bytes, not both.")
    names = [name for name, _ in config.lora]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(f"--lora names {repeated[0]!r} more than once.")
    return config

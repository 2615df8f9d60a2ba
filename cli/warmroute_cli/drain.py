"""`warmroute drain`: asks a gateway to empty one replica, and waits until it has."""

import time

import click

from warmroute_cli.admin import AdminPort

_POLL_S = 0.2


def run_drain(admin: AdminPort, replica: str, *, undo: bool) -> None:
    state = admin.ask("POST", "/undrain" if undo else "/drain", replica=replica)
    name, shown = state["replica"], None
    if undo:
        click.echo(f"{name} is no longer drained.")
        return
    if not state["others_in_service"]:
        click.echo("No other replica of its model is in service: requests get a 503.", err=True)
    while left := state["requests_in_flight"]:
        if left != shown:
            click.echo(f"{name} gets no new requests. Waiting for {left} to end.")
        shown = left
        time.sleep(_POLL_S)
        state = admin.ask("GET", "/drain", replica=replica)
        if not state["drained"]:
            raise click.ClickException(f"{name} has restarted, or its drain was undone.")
    click.echo(f"{name} is empty. It gets requests again when it restarts, or after --undo.")

"""`warmroute drain`: asks a gateway to empty one replica, and waits until it has."""

import functools
import time
from typing import Any

import click

from warmroute_cli.admin import AdminClient

_POLL_S = 0.2
_NO_OTHER = "No other replica of its model is in service: requests get a 503."
"""For an older gateway, which gives no warning of its own."""


def run_drain(admin: AdminClient, replica: str, *, undo: bool, is_quiet: bool) -> dict[str, Any]:
    """Gives the replica's last state. `is_quiet` leaves standard output alone."""
    say = functools.partial(click.echo, err=is_quiet)
    state: dict[str, Any] = admin.ask("POST", "/undrain" if undo else "/drain", replica=replica)
    name, shown = state["replica"], None
    if undo:
        say(f"{name} is no longer drained.")
        return state
    if not state["others_in_service"]:
        click.echo(f"Warning: {state.get('warning', _NO_OTHER)}", err=True)
    while (left := state["requests_in_flight"]) or state.get("is_handing_on"):
        if left != shown:
            doing = f"Waiting for {left} to end" if left else "Handing its cache on"
            say(f"{name} gets no new requests. {doing}.")
        shown = left
        time.sleep(_POLL_S)
        state = admin.ask("GET", "/drain", replica=replica)
        if not state["drained"]:
            raise click.ClickException(f"{name} has restarted, or its drain was undone.")
    if tokens := state.get("handed_on_tokens"):
        say(f"{name} has handed {tokens:,} tokens of its cache on to the others.")
    say(f"{name} is empty. It gets requests again when it restarts, or after --undo.")
    return state

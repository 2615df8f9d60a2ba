"""A gateway's settings."""

import hashlib
from dataclasses import dataclass

from warmroute_core.window import DEFAULT_WINDOW_REQUESTS


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    """Each field is the option of the same name, and its default is the option's."""

    replicas: dict[str, str]
    """Each replica's name and URL."""
    policy: str = "auto"
    tokenizer: str | None = None
    chat_template: str | None = None
    """The template itself, not its file."""
    rolling_window: int = DEFAULT_WINDOW_REQUESTS
    secret: str | None = None


def replica_name(url: str) -> str:
    """The same in every gateway, and no address, since clients see it."""
    return "replica-" + hashlib.sha256(url.encode()).hexdigest()[:8]

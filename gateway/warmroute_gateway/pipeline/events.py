"""What the pipeline tells whoever listens. It knows no listener by name."""

import msgspec

from warmroute_gateway.pipeline.admit import Tenant
from warmroute_gateway.pipeline.attempt import Attempt
from warmroute_gateway.pipeline.read import Incoming, ParsedRequest
from warmroute_gateway.routing.prompt import Usage
from warmroute_gateway.state.async_router import LivePlan


class RequestInfo(msgspec.Struct):
    """What has happened to one request so far. Each step fills in its part."""

    incoming: Incoming
    tenant: Tenant | None = None
    request: ParsedRequest | None = None
    routed_at: float | None = None
    """When it was first given to the router."""
    attempts: list[Attempt] = []
    status: int = 499
    """Unless we learn otherwise, the client has left."""
    error: str | None = None
    """What it was told, if it failed."""
    ended_at: float = 0.0

    def held_s(self) -> float | None:
        began_at = self.attempts[0].began_at if self.attempts else self.ended_at
        return None if self.routed_at is None else began_at - self.routed_at


class Served(msgspec.Struct, frozen=True):
    """A request whose prompt a replica has computed, even if its client then left."""

    info: RequestInfo
    request: ParsedRequest
    plan: LivePlan
    """Of the last attempt that was prefilled."""
    usage: Usage | None
    output_tokens: int
    is_estimated: bool
    """Whether no engine has counted them, as when its client left."""
    ttft_s: float | None
    """From its arrival, for a stream."""
    output_token_s: float | None
    """The mean after the first, for a stream."""
    raw: bytes | None
    """Its body, if that is quick to parse again."""

    @property
    def tenant(self) -> str | None:
        return self.request.salter.tenant


class Listener:
    """Overrides the events that it wants. They run on the event loop, so must be brief."""

    def on_start(self, info: RequestInfo) -> None:
        """Before anything is known of it but its headers."""

    def on_attempt(self, info: RequestInfo, attempt: Attempt) -> None:
        """Before it is sent. It comes only to those who want `on_start` too."""

    def on_failed_attempt(self, attempt: Attempt, kind: str, reason: str) -> None:
        """A replica failed a request, whether or not another then serves it."""

    def on_end(self, info: RequestInfo, served: Served | None) -> None:
        """Comes exactly once for every request, however it ended."""

    def on_served(self, served: Served) -> None:
        """Comes later, after the answer has been written, and so may do more work."""

"""How a gateway asks one of our replicas to go on with a stream that another one began."""

import msgspec

RESUME_FIELD = "warmroute_resume"
"""Added to the original request."""


class Resume(msgspec.Struct, omit_defaults=True):
    id: str
    created: int
    token_ids: list[int]
    """Every token that the client has been sent."""
    weights_digest: str | None = None
    """Of the replica that began it. One with other weights answers 409."""

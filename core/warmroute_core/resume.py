"""How a gateway asks one of our replicas to go on with a stream that another one began."""

import msgspec

RESUME_FIELD = "warmroute_resume"
"""Added to the original request."""


class Resume(msgspec.Struct):
    id: str
    created: int
    token_ids: list[int]
    """Every token that the client has been sent."""

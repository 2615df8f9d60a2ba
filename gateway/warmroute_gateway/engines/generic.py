"""Any other OpenAI-compatible server."""

import contextlib

import msgspec

from warmroute_gateway.engines.control import Control, StatusError
from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.routing.endpoint import Capability


class _OllamaRelease(msgspec.Struct):
    version: str


class Generic(Dialect):
    name = "unknown"
    streams_usage = serves_one_model = False
    pads_responses = True
    # An llm-d sidecar or an endpoint picker may stand in front of any engine.
    steering_headers = (
        "x-data-parallel-",
        "x-encoder-hosts-ports",
        "x-gateway-",
        "x-kv-cache-source-",
        "x-llm-d-",
        "x-prefiller-",
        "x-slo-",
    )

    async def find_capabilities(self, control: Control) -> frozenset[Capability]:
        """Ollama ignores salts, and lands here if none of its models is from its own library."""
        with contextlib.suppress(StatusError, msgspec.DecodeError):
            msgspec.json.decode(await control.ask("/api/version"), type=_OllamaRelease)
            return frozenset()
        return await super().find_capabilities(control)


DIALECT = Generic()

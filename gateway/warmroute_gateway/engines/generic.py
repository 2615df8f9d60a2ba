"""Any other OpenAI-compatible server."""

from warmroute_gateway.engines.dialect import Dialect


class Generic(Dialect):
    name = "unknown"
    streams_usage = serves_one_model = False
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


DIALECT = Generic()

"""Any other OpenAI-compatible server."""

from warmroute_gateway.engines.dialect import Dialect


class Generic(Dialect):
    name = "unknown"
    streams_usage = False


DIALECT = Generic()

"""Ollama. It lists every model that it has pulled, reports nothing, and ignores `cache_salt`."""

from warmroute_gateway.engines.dialect import Dialect


class Ollama(Dialect):
    name = "ollama"
    owner = "library"  # the namespace of its own registry's models
    title = "Ollama"
    serves_one_model = False
    routes = ("/v1/embeddings", "/v1/messages", "/v1/responses")
    has_unique_response_ids = False  # it draws six digits
    pads_responses = True
    capabilities = {}
    health_route = None
    block_size = 1

    def short_name(self, listed: str) -> str:
        return listed.removesuffix(":latest")


DIALECT = Ollama()

"""Our own replica. Its routes and most of its metrics are vLLM's."""

from warmroute_gateway.engines.control import Control
from warmroute_gateway.engines.dialect import Dialect
from warmroute_gateway.engines.vllm import Vllm, reset_prefix_cache
from warmroute_gateway.routing.endpoint import Capability


class Warmroute(Dialect):
    name = "warmroute"
    title = "warmroute's own engine"
    routes = ("/tokenize", "/v1/messages", "/v1/messages/count_tokens")
    may_have_responses = False
    unsupported_statuses = (400, *Dialect.unsupported_statuses)  # as for images
    capabilities = dict.fromkeys(Capability, ())
    adapter_routes = "/v1"
    takes_secret = streams_events = True
    tier_metrics = {
        "warmroute_engine_tier_tokens_per_second": ("speed", "tier"),
        "warmroute_engine_tier_too_slow": ("too_slow", "tier"),
    }
    cache_remedy = Vllm.cache_remedy
    lost_events_remedy = "Give the gateway and the replica the same --secret."

    async def reset_cache(self, control: Control, *, external: bool) -> None:
        await reset_prefix_cache(control, external=external, with_secret=True)


DIALECT = Warmroute()

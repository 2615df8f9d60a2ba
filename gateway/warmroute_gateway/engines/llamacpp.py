"""llama.cpp's server. It has no KV events, and ignores `cache_salt`."""

from warmroute_gateway.engines.dialect import Dialect


class LlamaCpp(Dialect):
    name = "llamacpp"
    steering_fields = ("lora",)
    capabilities = {}
    block_size = 1
    counters = {
        "llamacpp:prompt_tokens_total": "computed",
        "llamacpp:prompt_tokens_cached_total": "cached",
    }
    gauges = {"llamacpp:requests_processing": "running", "llamacpp:requests_deferred": "waiting"}
    metrics_flag = "--metrics"


DIALECT = LlamaCpp()

"""llama.cpp's server. It has no KV events, and ignores `cache_salt`."""

import re

from warmroute_gateway.engines.dialect import COMMON_ROUTES, Dialect


class LlamaCpp(Dialect):
    name = "llamacpp"
    title = "llama.cpp"
    serves_one_model = False  # in router mode, it lists every model that it can load
    routes = (*COMMON_ROUTES, "/v1/rerank")
    steering_fields = ("id_slot", "lora")
    too_long_error = re.compile(rb'context size \((\d+) tokens\)|"n_ctx": ?(\d+)')
    capabilities = {}
    block_size = 1
    counters = {
        "llamacpp:prompt_tokens_total": "computed",
        "llamacpp:prompt_tokens_cached_total": "cached",
    }
    gauges = {"llamacpp:requests_processing": "running", "llamacpp:requests_deferred": "waiting"}
    metrics_flag = "--metrics"


DIALECT = LlamaCpp()

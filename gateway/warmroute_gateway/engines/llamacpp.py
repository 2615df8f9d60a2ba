"""llama.cpp's server. It has no KV events, and ignores `cache_salt`."""

import re

from warmroute_core.bodies import Json
from warmroute_gateway.engines.dialect import COMMON_ROUTES, Dialect


class LlamaCpp(Dialect):
    name = "llamacpp"
    title = "llama.cpp"
    serves_one_model = False  # in router mode, it lists every model that it can load
    routes = (*COMMON_ROUTES, "/v1/rerank")
    has_bare_response_events = True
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

    def can_respond(self, body: Json) -> bool:
        """Its route ignores a format, a named tool and other kinds of tool, and knows few items."""
        text, tools, items = body.get("text"), body.get("tools"), body.get("input")
        shape = text.get("format") if isinstance(text, dict) else None
        return (
            shape in (None, {"type": "text"})
            and not isinstance(body.get("tool_choice"), dict)
            and (not isinstance(tools, list) or all(_type_of(e) == "function" for e in tools))
            and (not isinstance(items, list) or all(map(_is_known_item, items)))
        )


def _type_of(thing: object) -> object:
    return thing.get("type") if isinstance(thing, dict) else None


def _is_known_item(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    if (kind := item.get("type")) == "reasoning":
        return bool(item.get("content"))
    is_input = kind is None and item.get("role") != "assistant"
    return is_input or kind in ("message", "function_call", "function_call_output")


DIALECT = LlamaCpp()

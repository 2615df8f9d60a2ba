"""The engines that the gateway knows."""

import importlib

from warmroute_gateway.engines.dialect import Dialect

_FILES = ("warmroute", "vllm", "sglang", "llamacpp", "ollama", "generic")
_dialects = [importlib.import_module(f"{__package__}.{file}").DIALECT for file in _FILES]

DIALECTS: dict[str, Dialect] = {each.name: each for each in _dialects}
BY_OWNER = {each.owner or each.name: each for each in DIALECTS.values()}
GENERIC = DIALECTS["unknown"]

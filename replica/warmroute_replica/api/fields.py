"""The fields that a request may have.

Each is either acted on, or known not to change the answer. Any other is refused by name.
"""

import difflib
import functools
import json
import sys
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from warmroute_core.chat import Chat, Message
from warmroute_core.errors import ApiError, quote
from warmroute_core.resume import Resume
from warmroute_replica.cache.retention import MAX_PRIORITY

MAX_CHOICES = 128
MAX_LOGPROBS = 20

_Count = Annotated[int, Meta(ge=0)]
_Length = Annotated[int, Meta(ge=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
Stops = Annotated[list[_Stop], Meta(max_length=64)]
_DAY_S = 86_400

_HARMLESS = frozenset(
    {
        "cache_prompt",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "user",
    }
)

_MESSAGE_NAMES = frozenset(
    {*Message.__struct_fields__, "annotations", "cache_control", "id", "parsed"}
)

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # Features that the replica lacks, with the values that ask nothing of them.
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "use_beam_search": (False,),
}
_NO_TOOLS: dict[str, tuple[Any, ...]] = {"tool_choice": ("none", "auto"), "tools": ([],)}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CacheRetention(msgspec.Struct, forbid_unknown_fields=True):
    priority: Annotated[int, Meta(ge=0, le=MAX_PRIORITY)]
    ttl_s: Annotated[float, Meta(gt=0, le=_DAY_S)] = 300
    tokens: _Length | None = None
    """None is the prompt and its answer."""


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            if self.json_schema:
                message = "`response_format` has a `json_schema`, so its `type` must be that too."
                raise ApiError(message, "response_format")
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise ApiError("`response_format` has no `json_schema`.", "response_format")
        return self.json_schema.schema


class GenerationFields(msgspec.Struct, kw_only=True):
    """What chat and completions share. A sampling field left at None takes the model's default."""

    prompt_field: ClassVar[str] = "messages"
    default_max_tokens: ClassVar[int] = sys.maxsize

    model: str | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    cache_retention: CacheRetention | None = None
    priority: Any = 0
    """Checked only under the policy that reads it."""
    response_format: ResponseFormat | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    min_tokens: _Count = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: _Stop | Stops = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: _TopCount | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    warmroute_resume: Resume | None = None


class ChatFields(GenerationFields, kw_only=True):
    """Read together with `Chat`, which has the fields that make the prompt."""

    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    parallel_tool_calls: Any = True


class CompletionFields(GenerationFields, kw_only=True):
    prompt_field = "prompt"
    default_max_tokens = 16

    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    logprobs: _TopCount | None = None


class TokenizeFields(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class AdapterFields(msgspec.Struct):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256)]
    lora_path: str = ""
    load_inplace: bool = False


def refuse_others(body: dict[str, Any], fields: type[GenerationFields]) -> None:
    """Refuse whatever would otherwise be ignored, and might have changed the answer."""
    unsupported = _UNSUPPORTED if fields is ChatFields else _UNSUPPORTED | _NO_TOOLS
    for name, values in unsupported.items():
        if body.get(name) not in (None, *values):
            harmless = "".join(f", or send {json.dumps(each)}" for each in values)
            raise ApiError(f"This replica does not support `{name}`. Leave it out{harmless}.", name)
    others = {name: value for name, value in body.items() if name not in unsupported}
    refuse_unknown(others, _known_names(fields))


def refuse_unknown(body: dict[str, Any], known: Collection[str]) -> None:
    for name, value in body.items():
        if value is not None and name not in known:
            similar = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8)
            hint = f"Did you mean `{similar[0]}`?" if similar else "Leave it out."
            message = f"This replica does not support the field {quote(name)}. {hint}"
            raise ApiError(message, name[:100])


def refuse_others_in_messages(messages: list[dict[str, Any]]) -> None:
    """Call once the messages have been read as a `Chat`."""
    for index, message in enumerate(messages):
        for name, value in message.items():
            if value and name not in _MESSAGE_NAMES:
                problem = f"This replica does not support {quote(name)} in `messages[{index}]`."
                raise ApiError(problem, "messages")
        if message.get("content") is None and message["role"] != "assistant":
            raise ApiError(f"`messages[{index}]` has no `content`.", "messages")


@functools.cache
def _known_names(fields: type[GenerationFields]) -> frozenset[str]:
    prompt_names = Chat.__struct_fields__ if fields is ChatFields else ()
    return _HARMLESS.union(fields.__struct_fields__, prompt_names)

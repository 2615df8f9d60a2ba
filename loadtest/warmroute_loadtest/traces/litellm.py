"""Reads LiteLLM's standard logging payloads and its spend logs."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute_core.bodies import Json
from warmroute_core.errors import quote
from warmroute_loadtest.traces.api_requests import TextRequest, path_of
from warmroute_loadtest.traces.records import Notes, TokenCount, TraceRecord, spelling
from warmroute_loadtest.traces.times import RecordedTime, Timestamp
from warmroute_loadtest.traces.trace import ApiPath, Body

MARKS = ("call_type", "model_parameters", "proxy_server_request")
_CALL_TYPES = {
    "completion": ApiPath.CHAT,
    "text_completion": ApiPath.COMPLETIONS,
    "anthropic_messages": ApiPath.MESSAGES,
    "responses": ApiPath.RESPONSES,
}
_PATHS = {prefix + name: path for name, path in _CALL_TYPES.items() for prefix in ("", "a")}
_JSON_FIELDS = ("model_parameters", "proxy_server_request", "metadata")
_OWN_FIELD = re.compile("litellm_.*|metadata|proxy_server_request|extra_body")
_REDACTED, _SHORTENED = "redacted-by-litellm", "truncated by litellm"
_SKIPPED = re.compile(rb"\.\.\. \(litellm_truncated skipped (\d{1,7}) chars[^)]{0,300}\) \.\.\.")
_FILLED = (
    "LiteLLM cut the middle out of long texts in {count} of the requests. Each is filled to its "
    "length with the same words, so reuse may be overstated. Raise MAX_STRING_LENGTH_PROMPT_IN_DB."
)
_NO_PROMPT = (
    "with lengths alone, which cannot show what prompts have in common. "
    "Spend logs have the prompts only with `store_prompts_in_spend_logs`"
)


class _LoggedCall(msgspec.Struct):
    call_type: str = ""
    status: str = ""
    cache_hit: bool | str = False
    starttime: Timestamp | None = None
    timestamp: Timestamp | None = None
    session_id: int | str | None = None
    model: str = ""
    custom_llm_provider: str = ""
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    messages: Any = None
    model_parameters: Json = {}
    proxy_server_request: Json = {}
    metadata: Any = None
    response: Any = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: TokenCount | None = None


def is_log(record: TraceRecord) -> bool:
    names = {*map(spelling, record.fields)}
    return bool(names & {*MARKS[1:]}) or {"call_type", "starttime"} <= names


def read_log(record: TraceRecord, notes: Notes) -> Iterator[TextRequest]:
    """Nothing, and a note, for a call that made no engine read a prompt that we can see."""
    record = record.respelled()
    record.fields.setdefault("starttime", record.fields.get("start_time"))
    record.fields.update({name: record.decoded(name) for name in _JSON_FIELDS})
    if not _is_shortened(record.fields.get("messages")):
        record.fields["messages"] = record.decoded("messages")
    call = record.read_as(_LoggedCall)
    body = _sent_body(call) or _logged_body(call)
    if (reason := _why_left_out(call, body)) or not body:
        notes[f"Left out {{count}} of the log's records {reason or _NO_PROMPT}."] += 1
        return
    fields = body.fields | _object(body.fields.get("extra_body"))
    fields = {name: value for name, value in fields.items() if not _OWN_FIELD.fullmatch(name)}
    fields["model"] = call.model.removeprefix(f"{call.custom_llm_provider}/") or fields.get("model")
    start = call.timestamp if call.starttime is None else call.starttime
    unit = "s" if isinstance(call.starttime, float) and call.starttime < 1e9 else None
    yield TextRequest(
        RecordedTime(record.place, start, call.session_id or None, unit=unit),
        Body(body.path, _refilled(fields, notes)),
        call.completion_tokens,
        call.prompt_tokens,
        _cached_tokens(record, call),
    )


def _why_left_out(call: _LoggedCall, body: Body | None) -> str | None:
    if call.status.strip().lower() == "failure":
        return "as failed calls"
    if str(call.cache_hit).lower() == "true":
        return "as answered from LiteLLM's own cache"
    if call.call_type and spelling(call.call_type) not in _PATHS:
        return f"for the `call_type` {quote(call.call_type, 40)}"
    if _is_shortened(call.messages):
        return "as its logger cut their messages short"
    fields = body.fields if body else {}
    prompt = fields.get("messages") or fields.get("input") or fields.get("prompt")
    last = prompt[-1] if isinstance(prompt, list) and prompt else prompt
    if _REDACTED in (last, _object(last).get("content")):
        return "as redacted by `turn_off_message_logging`"
    return None


def _is_shortened(messages: object) -> bool:
    return isinstance(messages, str) and _SHORTENED in messages


def _sent_body(call: _LoggedCall) -> Body | None:
    """A spend log has the request as the client sent it."""
    fields = _object(call.proxy_server_request.get("body")) or call.proxy_server_request
    path = path_of(fields, _PATHS.get(spelling(call.call_type), ""))
    return Body(path, fields) if path else None


def _logged_body(call: _LoggedCall) -> Body | None:
    """The standard payload has every API's prompt as `messages`, and the rest apart from it."""
    if not (messages := call.messages):
        return None
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    fields = call.model_parameters | {"messages": messages}
    first = _object(messages[0]) if isinstance(messages, list) else {}
    path = _PATHS.get(spelling(call.call_type)) or path_of(fields) or ApiPath.CHAT
    if path == ApiPath.COMPLETIONS:
        fields["prompt"] = first.get("content", fields.pop("messages"))
    elif path == ApiPath.RESPONSES:
        fields["input"] = fields.pop("messages")
        if first.get("role") == "system" and first.get("content") == fields.get("instructions"):
            fields["input"] = messages[1:]
    elif path == ApiPath.MESSAGES and first.get("role") == "system":
        fields |= {"system": first.get("content"), "messages": messages[1:]}
    elif path == ApiPath.CHAT and "system" in fields:
        system = {"role": "system", "content": fields.pop("system")}
        if first and first.get("role") != "system" and system["content"]:
            fields["messages"] = [system, *messages]
    if isinstance(tools := fields.get("tools") or fields.pop("functions", None), list):
        fields["tools"] = [_in_form_of(path, _object(tool)) for tool in tools]
    return Body(path, fields)


def _in_form_of(path: ApiPath, tool: Json) -> Json:
    """A tool is logged in the form of the provider's API, which may not be the client's."""
    function = dict(_object(tool.get("function")) or tool)
    kind = function.pop("type", None)
    if kind not in (None, "function", "custom") and path != ApiPath.CHAT:
        return tool  # the provider's own, such as a web search
    old, new = "input_schema", "parameters"
    old, new = (new, old) if path == ApiPath.MESSAGES else (old, new)
    function = {new if name == old else name: value for name, value in function.items()}
    if "name" not in function:  # such as Gemini's list of declarations
        function = {"name": kind or "tools", new: function}
    if path == ApiPath.CHAT:
        return {"type": "function", "function": function}
    return function if path == ApiPath.MESSAGES else {"type": "function"} | function


def _refilled(fields: Json, notes: Notes) -> Json:
    def filler(match: re.Match[bytes]) -> bytes:
        return (b" the" * (int(match[1]) // 4 + 1))[: int(match[1])]

    data, count = _SKIPPED.subn(filler, msgspec.json.encode(fields))
    if not count:
        return fields
    notes[_FILLED] += 1
    return msgspec.json.decode(data, type=Json)


def _cached_tokens(record: TraceRecord, call: _LoggedCall) -> int | None:
    usage = _object(call.metadata).get("usage_object") or _object(call.response).get("usage")
    details = _object(_object(usage).get("prompt_tokens_details"))
    return record._replace(fields=details).read_as(_PromptDetails).cached_tokens


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}

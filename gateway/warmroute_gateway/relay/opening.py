"""Tells a stream's first output from whatever an engine sends before it, in any of the APIs."""

import re
from typing import Any

ENVELOPE = frozenset(("id", "object", "created", "model", "choices", "usage"))
"""The fields of an event that are there whether or not it has any output."""

_PING = re.compile(rb"^event: ?(?:ping|keep-?alive|heartbeat)\b", re.MULTILINE)
_ERROR = re.compile(rb"^(?:event: ?error\b|error:)", re.MULTILINE)
_OPENING_TYPES = (
    "ping",
    "keepalive",
    "message_start",
    "content_block_start",
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.output_item.added",
    "response.content_part.added",
    "response.reasoning_part.added",
    "response.reasoning_summary_part.added",
)
_STATUSES = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded"), 400),
    **dict.fromkeys(("BadRequest", "BadRequestError"), 400),
    **dict.fromkeys(("not_found_error", "model_not_found"), 404),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
}
"""For errors that give a type or a code in words, and no number."""
_CHOICE_OUTPUTS = ("text", "finish_reason", "token_ids")


def is_output(event: bytes, data: Any) -> bool:
    """`data` is its JSON, if it has any. An event of no known shape counts as output."""
    if _PING.search(event) or data in (None, {}, "[DONE]"):
        return False
    if not isinstance(data, dict):
        return True
    if isinstance(choices := data.get("choices"), list):
        return any(map(_has_output, choices))
    if data.keys() <= ENVELOPE and not choices:
        return False
    return data.get("type") not in _OPENING_TYPES and not _is_empty_delta(data.get("delta"))


def error_status_of(event: bytes, data: Any) -> int | None:
    """The HTTP status that an error event stands for. None for any other event."""
    fields = data if isinstance(data, dict) else {}
    kind = fields.get("type") or fields.get("object")
    if kind == "response.failed" and isinstance(fields.get("response"), dict):
        fields = fields["response"]
    elif fields.get("error") in (None, "") and kind != "error" and not _ERROR.search(event):
        return None
    error = fields["error"] if isinstance(fields.get("error"), dict) else fields
    for said in map(str, (error.get("code"), error.get("status"), error.get("type"))):
        if re.fullmatch(r"[45]\d\d", said):
            return int(said)
        if said in _STATUSES:
            return _STATUSES[said]
    return 500


def answer_id_in(data: Any) -> str | None:
    answer = data.get("response") or data.get("message") or data if isinstance(data, dict) else None
    return found if isinstance(answer, dict) and type(found := answer.get("id")) is str else None


def _has_output(choice: Any) -> bool:
    if not isinstance(choice, dict) or any(map(choice.get, _CHOICE_OUTPUTS)):
        return True
    delta = choice.get("delta")
    return isinstance(delta, dict) and any(value for key, value in delta.items() if key != "role")


def _is_empty_delta(delta: Any) -> bool:
    """Of Messages or Responses."""
    if isinstance(delta, dict):
        return "type" in delta and not any(value for key, value in delta.items() if key != "type")
    return bool(delta == "")

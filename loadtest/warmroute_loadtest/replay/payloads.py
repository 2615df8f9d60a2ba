"""The bodies that stand for a trace's requests.

Each run has a salt of its own, so it starts cold whatever ran before. The salt goes into the text:
some engines ignore `cache_salt`, and a router takes it as a reason to keep to one replica.
"""

import random
import secrets
from typing import Any

from warmroute_gateway.pipeline.apis import batch_in
from warmroute_loadtest.replay.client import ServerClient
from warmroute_loadtest.traces.trace import ApiPath, Body, TokenSpan, TraceRequest
from warmroute_loadtest.words import text_of

_MAX_REMEMBERED_SPANS = 20_000
_PROMPT_FIELDS = {
    ApiPath.CHAT: ["messages"],
    ApiPath.COMPLETIONS: ["prompt"],
    ApiPath.MESSAGES: ["system", "messages"],
    ApiPath.RESPONSES: ["instructions", "input"],
}
"""In the order in which they are printed."""


class PayloadBuilder:
    """For one run on one server."""

    def __init__(self, server: ServerClient, shrink: float) -> None:
        self._server, self._shrink = server, shrink
        self._salt = secrets.token_hex(4)
        self._seeds: dict[TokenSpan, int] = {}
        self._texts: dict[TokenSpan, str] = {}

    def body_of(self, request: TraceRequest) -> Body:
        server, scope = self._server, request.scope
        path, fields = self._real(request.body) if request.body else self._made_up(request)
        fields |= {"model": server.model_for(scope.adapter or scope.model), "stream": True}
        if path in (ApiPath.CHAT, ApiPath.COMPLETIONS):
            fields["stream_options"] = {"include_usage": True}
        if scope.salt and server.takes_extensions:
            fields["cache_salt"] = scope.salt
        return Body(path, fields)

    def session_of(self, request: TraceRequest) -> str | None:
        """For routers that need the hint."""
        session = request.session
        return None if session is None else f"{self._salt}-{hash(session) % 2**64:x}"

    def _made_up(self, request: TraceRequest) -> Body:
        text = "".join(map(self._text_of, request.prompt.path())) or " the"
        fields: dict[str, Any] = {"max_tokens": max(1, round(request.output_tokens / self._shrink))}
        if self._server.takes_extensions:
            fields["ignore_eos"] = True
        return Body(self._server.path, fields | self._server.as_prompt(text))

    def _text_of(self, span: TokenSpan) -> str:
        if span not in self._texts:
            if len(self._texts) > _MAX_REMEMBERED_SPANS:
                self._texts.clear()
            rng = random.Random(f"{self._salt}{self._seeds.setdefault(span, len(self._seeds))}")
            words = round(span.end / self._shrink) - round(span.start / self._shrink)
            self._texts[span] = f" {text_of(words, rng)}" if words else ""
        return self._texts[span]

    def _real(self, body: Body) -> Body:
        """As it was sent, with the salt before its first text."""
        path, fields = body
        names = _PROMPT_FIELDS[path]
        name = next((each for each in names if fields.get(each)), names[-1])
        value = fields[name]
        is_batch = path == ApiPath.COMPLETIONS and batch_in(fields)
        salted = [*map(self._salted, value)] if is_batch else self._salted(value)
        return Body(path, fields | {name: salted})

    def _salted(self, value: Any) -> Any:
        """Equal to `value` if there is no text in it."""
        if isinstance(value, str):
            return f"{self._salt} {value}"
        if isinstance(value, dict):
            name = "text" if "text" in value else "content"
            return value | {name: self._salted(value[name])} if name in value else value
        if not (isinstance(value, list) and value):
            return value
        if isinstance(value[0], int):
            return [*(100 + byte for byte in bytes.fromhex(self._salt)), *value]
        for at, part in enumerate(value):
            if (salted := self._salted(part)) != part:
                return [*value[:at], salted, *value[at + 1 :]]
        return value

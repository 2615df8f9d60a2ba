"""One try at a request, on the replica that was chosen: what is sent, and what is learned."""

import time
from typing import Any

from aiohttp import web

from warmroute_core.web import request_id
from warmroute_gateway.api.call import Call
from warmroute_gateway.api.endpoints import RESPONSES, with_fields
from warmroute_gateway.fleet.dialects import DIALECTS
from warmroute_gateway.fleet.fleet import Fleet, Place
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.relay.downstream import Downstream
from warmroute_gateway.relay.exchange import Outgoing, relay
from warmroute_gateway.relay.headers import lines_to_replica
from warmroute_gateway.relay.transcript import Transcript
from warmroute_gateway.relay.upstream import SilenceError, UpstreamError
from warmroute_gateway.relay.watch import Watcher
from warmroute_gateway.routing.target import Ability, Dispatch


class Attempt:
    def __init__(
        self, fleet: Fleet, call: Call, dispatch: Dispatch, transcript: Transcript
    ) -> None:
        """`run` must follow, with no wait in between: it is what releases the dispatch's load."""
        self.dispatch = dispatch
        self.replica: Replica | None = None
        self.began_s = time.monotonic()
        self.first_token_s: float | None = None
        self.served = False
        """Whether the replica has computed the prompt."""
        self.has_failed = False
        """Whether it ended with an error, and not by a time limit or the client's leaving."""
        self._fleet = fleet
        self._call = call
        self._dialect = DIALECTS[dispatch.target.dialect]
        self._adds_usage = bool(call.options_with_usage) and self._dialect.streams_usage
        can_resume = call.may_resume and Ability.RESUME in dispatch.target.abilities
        self.watcher = Watcher(
            self._on_first_token,
            call.endpoint.marks,
            hides_usage=self._adds_usage,
            keep=transcript.add if can_resume else None,
        )

    async def run(
        self, client: Downstream, upstream_id: str, changes: dict[str, Any]
    ) -> web.StreamResponse:
        dispatch, watcher = self.dispatch, self.watcher
        try:
            place = self._fleet.place_of(dispatch.target)
            self.replica, changes = place.replica, changes | self._changes(place.replica)
            outgoing = self._outgoing(client.request, place, upstream_id, changes)
            response = await relay(outgoing, place.replica.upstream, client, watcher)
            if response.status == 200 and watcher.error_status is None:
                self.served = True
                if dispatch.prompt.length:
                    place.rank.note_answer(watcher.usage, dispatch.cached_tokens)
                return response
            self.has_failed = True
            if "cache_salt" in changes and isinstance(response, web.Response):
                _hide(changes["cache_salt"], response)  # vLLM repeats a request that it refuses
            return response
        except UpstreamError as error:
            self.has_failed = not isinstance(error, SilenceError)
            raise
        finally:
            self._settle()

    def _on_first_token(self) -> None:
        self.served, self.first_token_s = True, time.monotonic()
        self.dispatch.target.first_token(self.dispatch, self.first_token_s)
        self._call.model.dispatcher.review()

    def _changes(self, replica: Replica) -> dict[str, Any]:
        call, adapter = self._call, self.dispatch.prompt.scope.adapter
        changes = dict(call.changes)
        if self._adds_usage:
            changes["stream_options"] = call.options_with_usage
        if adapter and self._dialect.qualifies_adapters:
            changes["model"] = f"{call.model.name}:{adapter}"
        # By the weights that this replica has now, which an update may not have reached.
        unknown = "" if adapter in self._fleet.adapters.declared else None
        version = replica.slots.versions.get(adapter, unknown) if adapter else None
        if call.tenant or version is not None:
            changes["cache_salt"] = call.salting.salt(version)
        return changes

    def _outgoing(
        self, request: web.Request, place: Place, upstream_id: str, changes: dict[str, Any]
    ) -> Outgoing:
        target, limits = self.dispatch.target, self._fleet.settings.limits
        body = with_fields(self._call.raw, changes)
        lines = lines_to_replica(request.headers.items(), upstream_id, place.rank_number)
        head = place.replica.upstream.request_head(request.rel_url.raw_path_qs, lines, len(body))
        headers = {
            "x-request-id": request_id.get(),
            "x-warmroute-replica": target.name,
            "x-warmroute-predicted-cached-tokens": str(target.in_engine_tokens(self.dispatch)),
        }
        first_s = limits.first_token_s if self._call.ticket.streamed else limits.unstreamed_answer_s
        return Outgoing(head, body, headers, first_s, limits.next_token_s)

    def _settle(self) -> None:
        call, dispatch, watcher = self._call, self.dispatch, self.watcher
        model, target = call.model, dispatch.target
        usage = watcher.usage if call.is_typical and dispatch.prompt.length else None
        target.end(dispatch, time.monotonic(), served=self.served, usage=usage)
        model.dispatcher.review()
        if usage and usage.prompt_tokens:
            model.reader.check_count(dispatch.prompt, target.dialect, usage.prompt_tokens)
        if watcher.answer_id and call.endpoint is RESPONSES:
            model.remember_response(watcher.answer_id, target, call.salting.tenant)


def _hide(salt: str, response: web.Response) -> None:
    if isinstance(response.body, bytes):
        response.body = response.body.replace(salt.encode(), b"[salt]")

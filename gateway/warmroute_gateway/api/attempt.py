"""One try at a request, on the replica that was chosen: what is sent, and what is learned."""

import time
from typing import Any

from aiohttp import web

from warmroute_core.web import request_id
from warmroute_gateway.api.apis import RESPONSES, with_fields
from warmroute_gateway.api.call import Call
from warmroute_gateway.engines.registry import DIALECTS
from warmroute_gateway.fleet.fleet import Fleet, Place
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.relay.downstream import Downstream
from warmroute_gateway.relay.exchange import Outgoing, relay
from warmroute_gateway.relay.headers import lines_to_replica
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.relay.transcript import Transcript
from warmroute_gateway.relay.upstream import SilenceError, UpstreamError
from warmroute_gateway.routing.endpoint import Capability
from warmroute_gateway.routing.plan import Plan


class Attempt:
    def __init__(self, fleet: Fleet, call: Call, plan: Plan, transcript: Transcript) -> None:
        """`run` must follow, with no wait in between: it is what releases the leg's load."""
        self.plan, self.leg = plan, (leg := plan.leg)
        self.replica: Replica | None = None
        self.began_s = time.monotonic()
        self.first_token_s: float | None = None
        self.served = False
        """Whether the replica has computed the prompt."""
        self.has_failed = False
        """Whether it ended with an error, and not by a time limit or the client's leaving."""
        self._fleet = fleet
        self._call = call
        self._dialect = DIALECTS[leg.endpoint.replica.engine]
        self._adds_usage = bool(call.options_with_usage) and self._dialect.streams_usage
        can_resume = call.may_resume and Capability.RESUME in leg.endpoint.replica.capabilities
        self.scanner = AnswerScanner(
            self._on_first_token,
            call.api.markers,
            hides_usage=self._adds_usage,
            keep=transcript.add if can_resume else None,
        )

    async def run(
        self, client: Downstream, upstream_id: str, changes: dict[str, Any]
    ) -> web.StreamResponse:
        leg, scanner = self.leg, self.scanner
        try:
            place = self._fleet.place_of(leg.endpoint)
            self.replica, changes = place.replica, changes | self._changes(place.replica)
            outgoing = self._outgoing(client.request, place, upstream_id, changes)
            response = await relay(outgoing, place.replica.upstream, client, scanner)
            if response.status == 200 and scanner.error_status is None:
                self.served = True
                if leg.prompt.length:
                    place.rank.note_answer(scanner.usage, leg.cached_tokens)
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
        self.leg.endpoint.first_token(self.leg, self.first_token_s)
        self._call.model.router.wake()

    def _changes(self, replica: Replica) -> dict[str, Any]:
        call, adapter = self._call, self.leg.prompt.scope.adapter
        changes = dict(call.changes)
        if self._adds_usage:
            changes["stream_options"] = call.options_with_usage
        if adapter and (prefix := self._dialect.adapter_prefix(call.model.name)):
            changes["model"] = prefix + adapter
        # By the weights that this replica has now, which an update may not have reached.
        unknown = "" if adapter in self._fleet.adapters.declared else None
        version = replica.slots.versions.get(adapter, unknown) if adapter else None
        if call.tenant or version is not None:
            changes["cache_salt"] = call.salting.salt(version)
        return changes

    def _outgoing(
        self, request: web.Request, place: Place, upstream_id: str, changes: dict[str, Any]
    ) -> Outgoing:
        endpoint, limits = self.leg.endpoint, self._fleet.settings.limits
        body = with_fields(self._call.raw, changes)
        lines = lines_to_replica(request.headers.items(), upstream_id, place.rank_number)
        head = place.replica.upstream.request_head(request.rel_url.raw_path_qs, lines, len(body))
        headers = {
            "x-request-id": request_id.get(),
            "x-warmroute-replica": endpoint.name,
            "x-warmroute-predicted-cached-tokens": str(endpoint.in_engine_tokens(self.leg)),
        }
        first_s = limits.first_token_s if self._call.ticket.streamed else limits.unstreamed_answer_s
        return Outgoing(head, body, headers, first_s, limits.next_token_s)

    def _settle(self) -> None:
        call, leg, scanner = self._call, self.leg, self.scanner
        model, endpoint = call.model, leg.endpoint
        usage = scanner.usage if call.is_typical and leg.prompt.length else None
        endpoint.release(leg, time.monotonic(), served=self.served, usage=usage)
        model.router.wake()
        if usage and usage.prompt_tokens:
            model.reader.check_count(leg.prompt, endpoint.replica.engine, usage.prompt_tokens)
        if scanner.answer_id and call.api is RESPONSES:
            model.remember_response(scanner.answer_id, endpoint, call.salting.tenant)


def _hide(salt: str, response: web.Response) -> None:
    if isinstance(response.body, bytes):
        response.body = response.body.replace(salt.encode(), b"[salt]")

"""The pipeline's transport for a client that speaks HTTP to the gateway."""

from aiohttp import web

from warmroute_core.overload.manager import OverloadManager
from warmroute_core.resume import Resume
from warmroute_core.uploads import read_body
from warmroute_core.web import request_id
from warmroute_gateway.fleet.replica import Replica
from warmroute_gateway.pipeline.apis import MESSAGES
from warmroute_gateway.pipeline.attempt import Attempt, Reply
from warmroute_gateway.pipeline.body import Pieces
from warmroute_gateway.relay.downstream import Downstream
from warmroute_gateway.relay.exchange import Outgoing, exchange
from warmroute_gateway.relay.headers import lines_to_replica
from warmroute_gateway.relay.scanner import AnswerScanner
from warmroute_gateway.relay.transcript import Transcript
from warmroute_gateway.relay.upstream import Upstream
from warmroute_gateway.settings.file import LiveSettings


class Upstreams:
    """The connections to each replica, kept until it has left the fleet and is idle."""

    def __init__(self, key: str | None, overload: OverloadManager) -> None:
        self._key = key
        self._overload = overload
        self._by_replica: dict[Replica, Upstream] = {}

    def of(self, replica: Replica) -> Upstream:
        if replica not in self._by_replica:
            self._by_replica[replica] = Upstream(replica.url, self._key, self._overload.lag)
        if not (upstream := self._by_replica[replica]).idle:
            self._free_a_file()
        return upstream

    def _free_a_file(self) -> None:
        """There is one for each request that may be under way, and idle connections count too."""
        pools, overload = self._by_replica.values(), self._overload
        is_short = (
            sum(len(each.idle) for each in pools) + overload.requests > overload.max_requests()
        )
        if is_short and (connection := max(pools, key=lambda each: len(each.idle)).take_idle()):
            connection.abandon(None)

    def sweep(self) -> None:
        for replica, upstream in list(self._by_replica.items()):
            upstream.fail_silent(is_hung=replica.health.is_hung)
            if replica.is_removed and not replica.requests_in_flight:
                self._by_replica.pop(replica).close()

    def close(self) -> None:
        for upstream in self._by_replica.values():
            upstream.close()


class Relay(Downstream):
    """For one request: it feeds the client's stream from as many replicas as that takes."""

    def __init__(self, request: web.Request, upstreams: Upstreams, file: LiveSettings) -> None:
        super().__init__(request, file.settings.limits.slow_reader_s)
        self._upstreams = upstreams
        self._file = file
        self._transcript = Transcript()

    async def read_body(self) -> bytes:
        return await read_body(self.request)

    async def send(self, attempt: Attempt, body: Pieces) -> Reply | None:
        upstream, endpoint = self._upstreams.of(attempt.replica), attempt.endpoint
        given, is_tenant = self.request.headers.items(), attempt.request.tenant is not None
        lines = lines_to_replica(given, attempt.upstream_id, endpoint.rank, is_tenant=is_tenant)
        head = upstream.request_head(self.request.rel_url.raw_path_qs, lines, sum(map(len, body)))
        headers = {
            "x-request-id": request_id.get(),
            "x-warmroute-replica": endpoint.name,
            "x-warmroute-predicted-cached-tokens": str(endpoint.in_engine_tokens(attempt.plan.leg)),
        }
        if attempt.request.api is MESSAGES:
            headers["request-id"] = request_id.get()
        limits, is_streamed = self._file.settings.limits, attempt.request.routing.streamed
        first_s = limits.first_token_s if is_streamed else limits.unstreamed_answer_s
        scanner = AnswerScanner(
            attempt.on_first_token,
            attempt.request.api.markers,
            hides_usage=attempt.adds_usage,
            keep=self._transcript.add if attempt.can_resume else None,
        )
        try:
            private = upstream.authority if is_tenant else None
            outgoing = Outgoing([head, *body], headers, first_s, limits.next_token_s, private)
            return await exchange(outgoing, upstream, self, scanner)
        finally:
            attempt.usage, attempt.answer_id = scanner.usage, scanner.answer_id
            attempt.events, attempt.error_status = scanner.events, scanner.error_status

    def resume_point(self) -> tuple[Resume, bool] | None:
        return self._transcript.read() if self.has_whole_events else None

"""The main process's end of its channels to the workers."""

import asyncio
import time
from collections.abc import Callable

from warmroute_gateway.fleet.live_endpoint import LiveEndpoint
from warmroute_gateway.monitoring.process_load import ProcessLoad
from warmroute_gateway.monitoring.recording import PromptReport, Recording
from warmroute_gateway.monitoring.request_reports import EndReport, FailureReport, RecordReport
from warmroute_gateway.monitoring.sources import Sources
from warmroute_gateway.monitoring.usage_log import UsageReport
from warmroute_gateway.state import router_service
from warmroute_gateway.state.channel import Call, Carrier, Channel, Done, Handlers
from warmroute_gateway.workers import messages
from warmroute_gateway.workers.news import NewsFeed


class WorkerService:
    def __init__(self, sources: Sources, recording: Recording | None) -> None:
        self._sources, self._state = sources, sources.state
        self._news = NewsFeed(self._state)
        self._handlers: Handlers = {
            **router_service.RouterService(self._state, serves_peers=False).handlers,
            **dict.fromkeys((EndReport, FailureReport, RecordReport), sources.stats.count),
            **({PromptReport: recording.add} if recording else {}),
            **({UsageReport: sources.usage_log.add} if sources.usage_log else {}),
            messages.ReplicaReport: self._take_report,
            messages.Answered: self._take_answer,
            messages.Adjust: self._adjust,
            messages.Remember: lambda m: self._state.remember_response(m.response_id, m.owner),
            messages.Enter: self._keep_place,
            messages.Spend: self._spend,
            messages.Recall: self._recall,
            messages.PutResponse: self._put_response,
            messages.FindResponses: self._find_responses,
            messages.ProbeNow: self._probe,
            messages.EnsureLoaded: self._ensure_loaded,
        }

    async def serve(self, name: str, carrier: Carrier, on_serving: Callable[[], None]) -> str:
        """Until its channel closes, and then gives why. By then it holds nothing."""
        workers = self._sources.workers
        workers.note_start(name)
        handlers: Handlers = {
            **self._handlers,
            messages.Serving: lambda _: on_serving(),
            ProcessLoad: lambda load: workers.loads.update({name: load}),
        }
        channel = Channel(carrier, {*handlers, *router_service.KINDS})
        self._news.subscribe(channel)
        try:
            await channel.run(
                handlers, channel.expect_to_hear(messages.SILENCE_S, self._sources.overload.lag)
            )
        finally:
            self._news.channels.remove(channel)
            workers.loads.pop(name, None)
        return channel.closed_for or ""

    def _take_report(self, report: messages.ReplicaReport) -> None:
        if replica := self._news.replicas.get(report.replica):
            getattr(replica, report.method)(*report.arguments)

    def _take_answer(self, answer: messages.Answered) -> None:
        endpoint = self._state.fleet.catalog.models[answer.model].by_address.get(answer.address)
        if isinstance(endpoint, LiveEndpoint):
            endpoint.note_answer(answer.route, answer.usage, answer.predicted, answer.is_responses)

    # A tenant may have left the config file since the worker let its request in.

    def _adjust(self, message: messages.Adjust) -> None:
        if quota := self._state.quotas.get(message.tenant):
            quota.buckets[message.unit].adjust(message.amount, time.monotonic())

    async def _keep_place(self, message: messages.Enter, call: Call) -> None:
        quota = self._state.quotas.get(message.tenant)
        leave = await quota.enter() if quota else None
        call.send(messages.Entered(leave is not None or quota is None))
        if leave:
            try:
                await asyncio.Future()
            finally:
                leave()

    async def _spend(self, message: messages.Spend, call: Call) -> None:
        if quota := self._state.quotas.get(message.tenant):
            bucket = quota.buckets[message.unit]
            excess = await bucket.spend(message.amount, time.monotonic())
            call.send(messages.Spent(excess, bucket.spent(time.monotonic())))
        else:
            call.send(messages.Spent(0, 0))

    async def _recall(self, message: messages.Recall, call: Call) -> None:
        call.send(messages.Recalled(await self._state.recall_response(message.response_id)))

    async def _put_response(self, message: messages.PutResponse, call: Call) -> None:
        await self._state.responses.put(message.tenant, message.response)
        call.send(Done())

    async def _find_responses(self, message: messages.FindResponses, call: Call) -> None:
        found = await self._state.responses.find(message.tenant, message.ids, message.part)
        call.send(messages.FoundResponses(found))

    async def _probe(self, _: messages.ProbeNow, call: Call) -> None:
        await self._state.fleet.probe_until(lambda: False)
        call.send(Done())

    async def _ensure_loaded(self, message: messages.EnsureLoaded, call: Call) -> None:
        await self._state.fleet.adapters.ensure_loaded(message.adapter)
        call.send(Done())

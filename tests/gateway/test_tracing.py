"""OpenTelemetry spans, as a collector receives them."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support import tiny
from tests.support.servers import cached, eventually
from tests.support.stand_ins import BODY, PATH, Gate, echo, failing, gateway_for
from warmroute_core.errors import StartupError

TRACE, CALLER = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE}-{CALLER}-03"}
TEXT = tiny.words(80, "private")


@pytest.fixture(autouse=True)
def promptly(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.received = [], b""

    async def take(self, request):
        assert request.path == "/v1/traces"
        self.Export(otlp.ExportTraceServiceRequest.FromString(await request.read()), None)
        return web.Response()

    def Export(self, request, _):
        self.received += request.SerializeToString()
        for each in request.resource_spans:
            service = values(each.resource.attributes)["service.name"]
            self.spans += [
                values(span.attributes)
                | {"name": span.name, "service": service, "trace": span.trace_id.hex()}
                | {"id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
                | {"began": span.start_time_unix_nano, "ended": span.end_time_unix_nano}
                for scope in each.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()

    def under(self, parent):
        return sorted((e for e in self.spans if e["parent"] == parent), key=lambda e: e["began"])


@pytest.fixture
async def collector(servers):
    collector = Collector()
    collector.url = (await servers.stand_in(collector.take)).url
    return collector


async def test_one_trace_runs_from_client_to_replica_with_a_retry_as_two_attempts(
    servers, llama, collector
):
    traced = {"otlp_traces_endpoint": collector.url}
    broken = await servers.stand_in(failing(500, body=TEXT), root=str(llama))
    replicas = [broken, await servers.replica(llama, **traced)]
    gateway = await servers.gateway(replicas, policy="round-robin", **traced)
    await gateway.chat(TEXT)
    gateway.headers = TRACED
    answer = await gateway.chat(f"{TEXT} {tiny.words(30, 0)}", ignore_eos=True)
    await eventually(lambda: sum(each["trace"] == TRACE for each in collector.spans) == 6)
    [request] = collector.under(CALLER)
    usage = {
        "name": "chat tiny",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.input_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 4,
        "gen_ai.usage.cache_read.input_tokens": cached(answer),
    }
    own = {"gen_ai.response.id": answer["id"], "warmroute.miss.cause": "new"}
    own["warmroute.predicted_cached_tokens"] = answer["predicted"]
    assert request.items() >= (usage | own).items() and cached(answer) > 0
    steps = collector.under(request["id"])
    assert [each["name"] for each in steps] == ["hold", "attempt"] * 2
    assert [each.get("error.type") for each in steps[1::2]] == ["error", None]
    [served] = collector.under(steps[3]["id"])
    assert served.items() >= (usage | {"service": "warmroute-replica"}).items()
    assert request["began"] < steps[3]["began"] < served["began"] < request["ended"]
    assert TEXT[:15].encode() not in collector.received


@pytest.mark.usefixtures("no_tokenizer")
class TestWithStandIns:
    async def test_variables_turn_it_on_and_a_refusal_has_a_span(
        self, servers, collector, monkeypatch
    ):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "front")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        gateway = await gateway_for(servers, echo)
        await gateway.post(PATH, {"model": TEXT}, headers={"traceparent": "not one"})
        await gateway.stop()
        [span] = collector.spans
        assert (span["name"], span["service"], span["error.type"]) == (
            f"POST {PATH}",
            "front",
            "404",
        )
        assert TEXT[:15].encode() not in collector.received

    async def test_collector_may_speak_grpc(self, servers):
        collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
        url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        servers.callback(server.stop, 0)
        gateway = await gateway_for(servers, echo, otlp_traces_endpoint=url)
        await gateway.post(PATH, BODY, headers=TRACED)
        await eventually(lambda: collector.under(CALLER))

    async def test_no_request_waits_for_a_collector_that_never_answers(self, servers, monkeypatch):
        monkeypatch.setattr("warmroute_core.tracing._FLUSH_S", 0.01)
        gate = Gate()
        url = (await servers.stand_in(gate.answer)).url
        gateway = await gateway_for(servers, echo, otlp_traces_endpoint=url)
        await gateway.post(PATH, BODY)
        await eventually(lambda: gate.waiting)
        answers = await asyncio.gather(*(gateway.post(PATH, BODY) for _ in range(50)))
        await gateway.stop()
        assert ({each.status for each in answers}, gate.waiting) == ({200}, 1)
        gate.open()

    async def test_without_the_extra_the_flag_is_refused_and_a_variable_only_warns(
        self, servers, collector, monkeypatch, caplog
    ):
        monkeypatch.setitem(sys.modules, "warmroute_core.tracing", None)
        with pytest.raises(StartupError, match=r"pip install '\.\[otel\]'"):
            await gateway_for(servers, echo, otlp_traces_endpoint=collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        assert (await (await gateway_for(servers, echo)).post(PATH, BODY)).status == 200
        assert "No spans are sent" in caplog.text

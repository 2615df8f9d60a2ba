"""Discovery, against a stand-in for the API server that can drop a watch and lose its history."""

import asyncio
import json
import ssl

import msgspec
import pytest
import trustme
from aiohttp import web

from tests.support.servers import eventually, has_metric
from tests.support.stand_ins import echo
from warmroute_core.errors import StartupError
from warmroute_gateway.config import service_name
from warmroute_gateway.fleet import kubernetes
from warmroute_gateway.fleet.slices import Slice, replicas_in

pytestmark = pytest.mark.usefixtures("no_tokenizer", "hurried")

GONE = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}


def slice_of(pod, port, address="127.0.0.1", **conditions):
    endpoint = {"addresses": [address], "conditions": conditions, "targetRef": {"name": pod}}
    metadata = {"name": f"slice-{pod}", "resourceVersion": "2"}
    return {"metadata": metadata, "endpoints": [endpoint], "ports": [{"port": port}]}


class ApiServer:
    def __init__(self):
        self.items, self.events, self.status, self.token = [], asyncio.Queue(), 200, "first"

    async def answer(self, request):
        assert request.query["labelSelector"] == "kubernetes.io/service-name=llm"
        if self.status != 200 or request.headers["Authorization"] != f"Bearer {self.token}":
            return web.json_response({"message": "cannot list"}, status=403)
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.items})
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await self.events.get():
            await response.write(json.dumps(event).encode() + b"\n")
        request.transport.abort()
        return response


@pytest.fixture
async def api(servers, tmp_path, monkeypatch):
    api, authority, app = ApiServer(), trustme.CA(), web.Application()
    app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices", api.answer)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    servers.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text("serving")
    (tmp_path / "token").write_text(api.token)
    monkeypatch.setattr(kubernetes, "ACCOUNT_FOLDER", tmp_path)
    monkeypatch.setattr(kubernetes, "FIRST_RETRY_S", 0.02)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(runner.addresses[0][1]))
    return api


async def start(servers, api, *pods):
    api.items = [slice_of(pod, (await servers.stand_in(echo)).port) for pod in pods]
    return await servers.gateway([], k8s_service=(service_name("llm"),))


async def test_pods_come_and_go_with_the_watch(servers, api):
    gateway = await start(servers, api, "a")
    assert (await gateway.complete("x"))["replica"] == "a"
    added = slice_of("b", (await servers.stand_in(echo)).port)
    api.events.put_nowait({"type": "ADDED", "object": added})
    await has_metric(gateway, "replica_healthy", 2)
    api.events.put_nowait({"type": "MODIFIED", "object": slice_of("a", 1, terminating=True)})
    await eventually(lambda: list(gateway.fleet.replicas) == ["b"])
    api.events.put_nowait({"type": "DELETED", "object": added})
    await eventually(lambda: not gateway.fleet.replicas)


@pytest.mark.parametrize("ending", [None, GONE], ids=["dropped", "410"])
async def test_deletion_that_the_watch_missed_is_found_by_listing_again(servers, api, ending):
    gateway = await start(servers, api, "a", "b")
    kept = gateway.fleet.replicas["b"]
    del api.items[0]
    api.events.put_nowait(ending)
    await eventually(lambda: gateway.fleet.replicas == {"b": kept})


async def test_last_known_pods_serve_through_an_outage_and_a_new_token_is_read(
    servers, api, tmp_path, caplog
):
    gateway = await start(servers, api, "a")
    api.token = "second"
    api.events.put_nowait(None)
    await eventually(lambda: "status 403, 'cannot list'" in caplog.text)
    assert await gateway.admin.metric("warmroute_discovery_current", service="llm") == [0]
    assert (await gateway.complete("x"))["replica"] == "a"
    (tmp_path / "token").write_text("second")
    await has_metric(gateway, "discovery_current", 1)


async def test_outside_a_pod_it_says_so(servers, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(StartupError, match="only in a pod"):
        await servers.gateway([], k8s_service=(service_name("llm"),))


def test_addresses_and_ports():
    def read(port, *slices):
        return replicas_in(msgspec.convert(slices, list[Slice]), port)

    six = slice_of("a", 80, "fd00::1") | {"addressType": "IPv6"}
    four = slice_of("a", 80, "10.0.0.1") | {"addressType": "IPv4"}
    assert read(None, six, slice_of("b", 80, ready=False)) == {"a": "http://[fd00::1]:80"}
    assert read(None, six, four) == read("80", four, six) == {"a": "http://10.0.0.1:80"}
    four["ports"] = [{"name": "api", "port": 81}, {"name": "events", "port": 82}]
    assert read("api", four) == {"a": "http://10.0.0.1:81"}
    with pytest.raises(LookupError, match=r"api \(81\), events \(82\)"):
        read(None, four)


async def test_pods_of_a_prefill_service_are_prefill_replicas(servers, api):
    api.items = [slice_of("a", (await servers.stand_in(echo)).port)]
    decode = await servers.stand_in(echo)
    gateway = await servers.gateway([decode], k8s_prefill_service=(service_name("llm"),))
    assert {each.name: each.is_prefill for each in gateway.replicas} == {"r0": False, "a": True}
    assert {(await gateway.complete(prompt))["replica"] for prompt in "wxyz"} == {"r0"}

"""The counters, `/explain`, the fleet-wide reset, `status` and `doctor`."""

import base64
import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.commands import operate
from tests.support.config_file import tenants
from tests.support.servers import cached, error_of, eventually, has_metric
from tests.support.stand_ins import echo
from warmroute_core import web as conventions

pytestmark = pytest.mark.usefixtures("hurried")

PROMPT = tiny.words(200, seed=1)
LOAD = (
    'vllm:num_requests_running 0\nvllm:cache_config_info{block_size="16",num_gpu_blocks="99"} 1\n'
)


async def two_replicas(servers, llama, **settings):
    replicas = [await servers.replica(llama) for _ in range(2)]
    return replicas, await servers.gateway(replicas, **settings)


async def read(gateway, path, body=None):
    response = await (gateway.admin.post(path, body) if body else gateway.admin.get(path))
    assert response.status == 200, response.data
    return json.loads(response.data)


async def test_counters_equal_what_clients_were_told_through_a_reset_and_a_restart(servers, llama):
    (first, _), gateway = await two_replicas(servers, llama)
    answers = []

    async def send_and_check():
        for seed in [1, 2, 3] * 2:
            answers.append(await gateway.complete(tiny.words(100, seed)))
        prompt_tokens = sum(each["usage"]["prompt_tokens"] for each in answers)
        await has_metric(gateway, "prefix_cache_queries_total", prompt_tokens)
        await has_metric(gateway, "prefix_cache_hits_total", sum(map(cached, answers)))

    await send_and_check()
    before = await gateway.admin.metric("warmroute_prefix_cache_hits_total")
    assert await gateway.admin.metric("warmroute_prefix_cache_rolling_hit_rate")
    assert (await gateway.admin.post("/reset_prefix_cache")).status == 200
    assert await gateway.admin.metric("warmroute_prefix_cache_rolling_hit_rate") == []
    assert await gateway.admin.metric("warmroute_replica_prefix_cache_rolling_hit_rate") == []
    assert await gateway.admin.metric("warmroute_prefix_cache_hits_total") == before
    await has_metric(gateway, "cache_losses_total", 2)

    await send_and_check()
    assert cached(answers[6]) == 0
    await first.stop()
    await has_metric(gateway, "replica_state", 1, state="unreachable")
    await servers.replica(llama, first.port)
    await has_metric(gateway, "healthy_replicas", 2)
    await send_and_check()
    await has_metric(gateway, "cache_losses_total", 3)


async def test_counters_go_on_when_a_replica_leaves_and_returns(servers, llama, config):
    url = (await servers.replica(llama)).url
    gateway, sent = await servers.gateway([], **config.write()), 0
    for _ in range(2):
        config.write(replicas=[url])
        await has_metric(gateway, "healthy_replicas", 1)
        sent += (await gateway.complete(PROMPT))["usage"]["prompt_tokens"]
        await has_metric(gateway, "prefix_cache_queries_total", sent)
        config.write()
        await has_metric(gateway, "prefix_cache_queries_total", 0)


async def test_error_counters_start_at_zero_so_that_rate_sees_the_first(servers, no_tokenizer):
    admin = (await servers.gateway([await servers.stand_in(echo)])).admin
    assert await admin.metric("warmroute_requests_total", model="tiny", status="503") == [0]
    assert await admin.metric("warmroute_failed_attempts_total", kind="error") == [0]


async def test_reset_names_the_replica_that_refused(servers, llama):
    async def no_route(_):
        raise web.HTTPNotFound

    replicas = [await servers.replica(llama), await servers.stand_in(no_route, llama, "vllm")]
    status, message = error_of(
        await (await servers.gateway(replicas)).admin.post("/reset_prefix_cache")
    )
    assert status == 502
    assert re.match(r"1 of 2 .* r1: .*VLLM_SERVER_DEV_MODE=1", message)


async def series_of(gateway):
    page = (await gateway.admin.get("/metrics")).data.decode()
    return {line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")}


async def test_unknown_model_names_add_no_series(servers, llama, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.fleet.fleet._PROBE_WAIT_S", 0)
    _, gateway = await two_replicas(servers, llama)
    await gateway.admin.get("/stats")
    await gateway.post("/v1/completions", {"model": "first", "prompt": "a"})
    before = await series_of(gateway)
    for number in range(300):
        body = {"model": f"model-{number}", "prompt": "a"}
        assert (await gateway.post("/v1/completions", body)).status == 404
    assert await series_of(gateway) == before


async def test_what_is_unknown_has_no_sample(servers, no_tokenizer):
    gateway = await servers.gateway([await servers.stand_in(echo)])
    await gateway.complete(PROMPT)
    names = {series.partition("{")[0] for series in await series_of(gateway)}
    unknown = "hit|queries|kv_usage|waiting|evicted|per_second|saved|prediction_error"
    assert "warmroute_replica_healthy" in names
    assert [name for name in names if re.search(unknown, name)] == []
    [replica] = (await read(gateway, "/stats"))["replicas"]
    assert replica["index_source"] == "requests"
    assert replica["degraded"] == ["no_events", "no_metrics", "no_pool_size"]


async def test_manual_lists_exactly_the_metrics_there_are(servers):
    gateway = await servers.gateway([])
    page = (await gateway.admin.get("/metrics")).data.decode()
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    listed = re.findall(r"^\| `(warmroute_\w+)`", manual, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"# TYPE (warmroute_\w+)", page))


async def test_streams_teach_the_speed_and_the_time_saved(servers, llama):
    _, gateway = await two_replicas(servers, llama)
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
    for _ in range(12):
        await gateway.stream("/v1/completions", body)
    for name in ("time_to_first_token", "time_per_output_token", "hold"):
        await has_metric(gateway, f"{name}_seconds_count", 12)
    [saved_s] = await gateway.admin.metric("warmroute_prefill_saved_seconds_total")
    speeds = await gateway.admin.metric("warmroute_replica_prefill_tokens_per_second")
    assert min(saved_s, *speeds) > 0
    assert await gateway.admin.metric("warmroute_prediction_error_tokens_total") == [0, 0]


async def test_explain_foretells_a_request_and_then_recalls_it(servers, llama):
    _, gateway = await two_replicas(servers, llama)
    home = (await gateway.chat(PROMPT))["replica"]
    messages = [{"role": "user", "content": PROMPT + " and more"}]
    body = {"model": "tiny", "messages": messages, "max_tokens": 1}
    foretold = await read(gateway, "/explain", body)
    assert await read(gateway, "/explain", body) == foretold
    await has_metric(gateway, "requests_total", 1)

    response = await gateway.post("/v1/chat/completions", body, headers={"x-request-id": "a/1"})
    answer, recalled = json.loads(response.data), await read(gateway, "/explain/a/1")
    for each in (foretold, recalled):
        hits = {row["replica"]: row["cached_tokens"] for row in each["replicas"]}
        assert (each["replica"], each["prompt_tokens"]) == (home, answer["usage"]["prompt_tokens"])
        assert (hits[home], sorted(hits.values())) == (cached(answer), [0, cached(answer)])
    assert recalled["outcomes"]["cached"] == cached(answer) > 0
    assert error_of(await gateway.admin.get("/explain/other"))[0] == 404
    assert "`messages`" in error_of(await gateway.admin.post("/explain", {"model": "tiny"}))[1]


async def test_explain_names_each_term_and_they_add_up_to_the_cost(servers, llama):
    gateway = await servers.gateway([await servers.stand_in(echo, llama) for _ in range(2)])
    body = {"prompt": tiny.tokens(1000, seed=0)}
    unknown = (await read(gateway, "/explain", body))["replicas"]
    assert [(each["terms_s"], each["cost_s"]) for each in unknown] == [(None, None)] * 2

    await gateway.complete(body["prompt"][:800])
    speed = gateway.fleet.catalog.models["tiny"].router.speed
    speed.token_s, speed.is_known = 1e-3, True
    warm, cold = (await read(gateway, "/explain", body))["replicas"]
    names = "wait", "copy", "pull", "decode", "overflow", "impatience", "affinity", "eviction"
    for row, terms_s, cost_s in [
        (warm, {"prefill": 4 * 0.2, "fill": 0.3 * 0.2}, 0.86),
        (cold, {"prefill": 4 * 1.0, "fill": 0}, 4),
    ]:
        assert row["terms_s"] == pytest.approx(dict.fromkeys(names, 0) | terms_s)
        assert [row["cost_s"], sum(row["terms_s"].values())] == pytest.approx([cost_s] * 2)


async def test_explain_looks_within_one_tenants_cache(servers, llama, config):
    _, gateway = await two_replicas(servers, llama, **config.write(tenants=tenants(a={}, b={})))
    await gateway.with_key("a-key").complete(PROMPT)
    assert "There are: a, b." in error_of(await gateway.admin.post("/explain", {"prompt": "x"}))[1]
    for tenant in "ab":
        explained = await read(gateway, f"/explain?tenant={tenant}", {"prompt": PROMPT})
        assert bool(explained["replicas"][0]["cached_tokens"]) == (tenant == "a")


async def test_from_elsewhere_a_password_reads_and_only_the_token_acts(servers):
    admin = (await servers.gateway([], admin_token="sesame")).admin
    elsewhere = {"Origin": "http://elsewhere.test"}
    password = {"Authorization": "Basic " + base64.b64encode(b"any:sesame").decode()}
    token = {conventions.SECRET_HEADER: "sesame"}
    for credentials, statuses in [
        ({}, [401] * 5),
        (password, [200, 200, 404, 401, 401]),
        (token, [200, 200, 404, 200, 200]),
    ]:
        admin.headers = elsewhere | credentials
        responses = [await admin.get(path) for path in ("/", "/stats", "/explain/x")]
        responses += [await admin.post(path) for path in ("/doctor", "/reset_prefix_cache")]
        assert [each.status for each in responses] == statuses


async def test_status_shows_each_replica_and_fails_when_none_serves(servers, llama):
    replica = await servers.replica(llama, served_model_name="ti\x1b[2Jny")
    gateway = await servers.gateway([replica])
    answers = [await gateway.complete(PROMPT) for _ in range(2)]
    await has_metric(gateway, "prefix_cache_hits_total", cached(answers[1]))
    rate = cached(answers[1]) / (2 * answers[1]["usage"]["prompt_tokens"])

    async def shows_it_idle():  # its last scrape may have come during a request
        row = rf"r0 +serving +warmroute +{rate:.0%} +0% +0 +0 +events\n"
        return re.search(row, (await operate(gateway, "status")).output)

    await eventually(shows_it_idle)
    result = await operate(gateway, "status")
    assert (result.exit_code, result.output.splitlines()[0]) == (0, r"ti\x1b[2Jny")
    await replica.stop()
    await has_metric(gateway, "replica_state", 1, state="unreachable")
    result = await operate(gateway, "status")
    assert (result.exit_code, "unreachable" in result.output) == (1, True)


async def test_each_operators_command_prints_one_json_object_and_nothing_else(servers, llama):
    gateway = await servers.gateway([await servers.replica(llama)])

    async def printed(*command):
        return json.loads((await operate(gateway, *command, "--json")).stdout)

    assert (await printed("status"))["replicas"][0]["state"] == "serving"
    assert (await printed("why"))["models"][0]["recent"]["causes"] == []
    assert (await printed("doctor"))["replicas"][0]["findings"][0]["status"] == "ok"
    assert (await printed("drain", "r0"))["drained"] is True
    assert (await printed("drain", "r0", "--undo"))["drained"] is False


def findings(result):
    return {
        check: status
        for status, check in re.findall(r"^  (\w+) +(\w+)", result.output, re.MULTILINE)
    }


async def test_doctor_passes_our_own_replica(servers, llama, adapters):
    gateway = await servers.gateway([await servers.replica(llama, lora=adapters)])
    result = await operate(gateway, "doctor")
    checks = ("tokens", "metrics", "events", "cached_tokens", "salts", "adapters")
    assert (result.exit_code, findings(result)) == (
        0,
        dict.fromkeys(checks, "ok") | {"host_tier": "skipped"},
    )


async def test_doctor_finds_another_template_and_a_cache_that_is_off(servers, llama, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.monitoring.doctor.EVENT_WAIT_S", 0.1)
    replicas = [await servers.replica(llama, enable_prefix_caching=each) for each in (True, False)]
    gateway = await servers.gateway(replicas, chat_template="Hello. " + tiny.CHAT_TEMPLATE)
    result = await operate(gateway, "doctor")
    first, second = result.output.split("r1 (warmroute)")
    assert result.exit_code == 1
    assert re.findall(r"failed +(\w+)", first) == ["tokens", "events"]
    assert re.findall(r"failed +(\w+)", second) == ["tokens", "cached_tokens"]
    assert "without --no-enable-prefix-caching" in second


@pytest.mark.parametrize(
    ("engine", "page", "flags"),
    [
        ("vllm", LOAD, ["--kv-events-config", "--enable-prompt-tokens-details"]),
        ("sglang", "", ["--enable-metrics", "--kv-events-config", "--enable-cache-report"]),
        ("llamacpp", "", ["--metrics"]),
    ],
)
async def test_doctor_prints_the_flags_that_an_engine_lacks(servers, llama, engine, page, flags):
    async def answer(_):
        return web.json_response({"usage": {"prompt_tokens": 5}})

    gateway = await servers.gateway(
        [await servers.stand_in(answer, llama, engine, {"/metrics": page})]
    )
    result = await operate(gateway, "doctor")
    assert (result.exit_code, re.findall(r"Start it with (\S+)", result.output)) == (1, flags)


async def test_doctor_finds_ignored_salts_and_a_refused_adapter(servers, llama, config):
    async def answer(request):
        if "lora" in request.path:
            raise web.HTTPNotFound
        usage = {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 48}}
        return web.json_response({"usage": usage})

    settings = config.write(adapters={"red": {"path": "/adapters/red"}})
    gateway = await servers.gateway([await servers.stand_in(answer, llama, "vllm")], **settings)
    result = await operate(gateway, "doctor")
    assert findings(result)["salts"] == findings(result)["adapters"] == "failed"
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in result.output

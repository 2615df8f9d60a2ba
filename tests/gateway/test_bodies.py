"""The gateway refuses no body that an engine would take."""

import gzip
import json
import math
import random
import sys
import zlib

import brotli
import pytest
from aiohttp import web

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import error_of
from tests.support.stand_ins import PATH, failing, gateway_for
from warmroute_gateway.prompts.abridge import abridge

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pytestmark = pytest.mark.usefixtures("hurried")

CHAT = "/v1/chat/completions"
TEXT = tiny.words(100, 0)
BODY = {"model": "tiny", "messages": [{"role": "user", "content": TEXT}]}
JSON = {"Content-Type": "application/json"}
ENCODINGS = {
    "zstd": zstd.compress,
    "br": brotli.compress,
    "deflate": zlib.compress,
    "GZIP": gzip.compress,
}


@pytest.fixture
async def engine(servers, llama):
    async def keep(request):
        server.got.append((await request.read(), request.headers))
        return web.json_response({})

    server = await servers.stand_in(keep, llama, "vllm")
    server.got = []
    return server


async def predicted(client, data, headers=JSON, path=CHAT):
    response = await client.post(path, data=data, headers=headers | (client.headers or {}))
    assert response.status == 200, response.data
    return int(response.headers["x-warmroute-predicted-cached-tokens"])


async def unreadable(gateway):
    return sum(await gateway.admin.metric("warmroute_unreadable_requests_total"))


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_compressed_body_is_routed_by_its_prompt_within_the_limit(
    servers, engine, monkeypatch, encoding
):
    gateway, plain = await servers.gateway([engine]), json.dumps(BODY).encode()
    headers = JSON | {"Content-Encoding": encoding.lower()}
    await predicted(gateway, plain)
    assert await predicted(gateway, ENCODINGS[encoding](plain), headers) > 50
    assert (engine.got[1][0], engine.got[1][1].get("Content-Encoding")) == (plain, None)
    monkeypatch.setattr("warmroute_core.uploads.MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr("warmroute_core.uploads._SIZE_STEPS", (2**10, 2**20))
    bomb = ENCODINGS[encoding](b" " * 2**22)
    assert (await gateway.post(CHAT, data=bomb, headers=headers)).status == 413


@pytest.mark.parametrize("encoding", [*ENCODINGS, "gzip members"])
async def test_long_compressed_body_goes_on_whole(servers, engine, encoding):
    plain = json.dumps(BODY | {"user": random.Random(0).randbytes(300_000).hex()}).encode()
    if encoding in ENCODINGS:
        packed = ENCODINGS[encoding](plain)
    else:
        packed = b"".join(gzip.compress(plain[at : at + 200]) for at in range(0, len(plain), 200))
    headers = JSON | {"Content-Encoding": encoding.split()[0]}
    await predicted(await servers.gateway([engine]), packed, headers)
    assert engine.got[0][0] == plain


def ending_in(text, **fields):
    return BODY | {"messages": [{"role": "user", "content": TEXT + text}]} | fields


LENIENT = {
    "half an emoji": json.dumps(ending_in("\ud83d")).encode(),
    "NaN": json.dumps(ending_in("", metadata={"score": math.nan, "top": math.inf})).encode(),
    "NaN among many": json.dumps(ending_in("", scores=[math.nan] + [0.5] * 20_000)).encode(),
    "byte order mark": json.dumps(BODY).encode("utf-8-sig"),
    "UTF-16": json.dumps(ending_in("é"), ensure_ascii=False).encode("utf-16"),
    "huge number": json.dumps(ending_in("", seed=10**30)).encode(),
    "unknown block": json.dumps(
        BODY | {"messages": [*BODY["messages"], {"role": "user", "content": [{"type": "x"}]}]}
    ).encode(),
}


@pytest.mark.parametrize("kind", LENIENT)
@pytest.mark.parametrize("is_tenant", [False, True])
async def test_json_that_python_reads_keeps_its_values_and_its_cache(
    servers, engine, config, kind, is_tenant
):
    settings = config.write(tenants=tenants(a={})) if is_tenant else {}
    gateway = await servers.gateway([engine], **settings)
    client = gateway.with_key("a-key")
    await predicted(client, json.dumps(BODY))
    assert await predicted(client, LENIENT[kind]) > 50
    sent = json.loads(engine.got[1][0])
    assert bool(sent.pop("cache_salt", None)) == is_tenant
    assert repr(sent) == repr(json.loads(LENIENT[kind]))
    assert is_tenant or engine.got[1][0] == LENIENT[kind]
    assert await unreadable(gateway) == 0


OPAQUE = [
    (b"\x04\x22\x4d\x18 compressed", JSON | {"Content-Encoding": "lz4"}),
    (b"--x\r\n\r\n--x--", {"Content-Type": "multipart/form-data; boundary=x"}),
    ('{"prompt": "café"}'.encode("latin-1"), JSON),
]


@pytest.mark.parametrize(("data", "headers"), OPAQUE)
async def test_body_that_cannot_be_parsed_goes_on_as_it_is_and_is_counted(
    servers, engine, data, headers
):
    gateway = await servers.gateway([engine])
    assert await predicted(gateway, data, headers) == 0
    [(body, sent)] = engine.got
    assert (body, {name: sent[name] for name in headers}) == (data, headers)
    assert await unreadable(gateway) == 1


@pytest.mark.parametrize(("data", "headers"), OPAQUE)
async def test_tenants_body_must_be_parsed_to_be_given_its_salt(
    servers, engine, config, data, headers
):
    gateway = await servers.gateway([engine], **config.write(tenants=tenants(a={})))
    response = await gateway.post(CHAT, data=data, headers=headers | {"x-api-key": "a-key"})
    assert (response.status, engine.got) == (400, [])


async def test_fault_in_reading_a_prompt_costs_only_its_routing(servers, engine, monkeypatch):
    gateway = await servers.gateway([engine])
    monkeypatch.setattr(
        "warmroute_gateway.prompts.hasher.PromptHasher.chain", lambda *_, **__: 1 / 0
    )
    assert await predicted(gateway, json.dumps(BODY)) == 0
    assert await unreadable(gateway) == 1


@pytest.mark.usefixtures("no_tokenizer")
@pytest.mark.parametrize(
    ("path", "status", "body", "able"),
    [
        ("/v1/embeddings", 404, b'{"detail":"Not Found"}', "vLLM, SGLang, llama.cpp, Ollama"),
        ("/v1/rerank", 501, b"This server does not support reranking", "vLLM, SGLang, llama.cpp."),
        ("/v1/responses", 404, b"404 page not found", "vLLM, SGLang"),
        ("/v1/score", 405, b"", "vLLM, SGLang."),
    ],
)
async def test_route_that_no_replica_has_names_the_engines_that_do(
    servers, path, status, body, able
):
    gateway = await gateway_for(servers, failing(status, body=body))
    found, message = error_of(await gateway.post(path, {"input": "a"}))
    assert (found, path in message, able in message) == (status, True, True)


async def test_our_own_replica_lacks_embeddings_in_the_same_words(servers, llama):
    gateway = await servers.gateway([await servers.replica(llama)])
    assert "These engines can" in error_of(await gateway.post("/v1/embeddings", {"input": "a"}))[1]
    assert (await gateway.post(PATH, {"prompt": "a"})).status == 200


@pytest.mark.usefixtures("no_tokenizer")
async def test_unknown_response_is_not_taken_for_a_missing_route(servers):
    words = b'{"error": {"message": "Response with id \'resp_1\' not found."}}'
    gateway = await gateway_for(servers, failing(404, body=words))
    assert (await gateway.post("/v1/responses", {"input": "a"})).data == words


TOO_LONG, NO_ROOM = "prompt is too long: ", "input length and `max_tokens` exceed context limit: "


@pytest.mark.usefixtures("no_tokenizer")
@pytest.mark.parametrize(
    ("engine_name", "said", "expected"),
    [
        (
            "vllm",
            "This model's maximum context length is 2048 tokens. However, your prompt contains at "
            "least 2049 input tokens, which exceeds this limit even without any output tokens.",
            TOO_LONG + "2049 tokens > 2048 maximum",
        ),
        (
            "sglang",
            "Input length (3000 tokens) exceeds the maximum allowed length (2042 tokens).",
            TOO_LONG + "3000 tokens > 2042 maximum",
        ),
        (
            "sglang",
            "This model's maximum context length is 2047 tokens on this server. You requested a "
            "total of 2100 tokens: 1600 tokens from the input messages and 500 tokens more.",
            NO_ROOM + "1600 + 500 > 2047",
        ),
        (
            "llamacpp",
            "request (5000 tokens) exceeds the available context size (4096 tokens)",
            TOO_LONG + "5000 tokens > 4096 maximum",
        ),
    ],
)
async def test_overlong_prompt_gets_anthropics_words_on_its_route_alone(
    servers, engine_name, said, expected
):
    refusal = failing(400, body=json.dumps({"error": {"message": said}}).encode())
    gateway = await servers.gateway([await servers.stand_in(refusal, engine=engine_name)])
    body = BODY | {"max_tokens": 500}
    assert error_of(await gateway.post("/v1/messages", body)) == (400, expected)
    assert error_of(await gateway.post(CHAT, body)) == (400, said)


@pytest.mark.parametrize("size", [10, 2**19, 9 * 2**20], ids=["small", "large", "heavy"])
@pytest.mark.parametrize("first", ['"model": "other"', '"mod\\u0065l": "other", "x": NaN'])
async def test_tenants_field_that_comes_twice_goes_on_once(servers, engine, config, size, first):
    gateway = await servers.gateway([engine], **config.write(tenants=tenants(a={})))
    data = "{" + first + ", " + json.dumps(BODY | {"user": "a" * size})[1:]
    await predicted(gateway.with_key("a-key"), memoryview(data.encode()))
    fields = json.loads(engine.got[0][0], object_pairs_hook=list)
    assert [value for name, value in fields if name == "model"] == ["tiny"]


async def test_tenants_large_body_keeps_its_bytes(servers, engine, config):
    gateway = await servers.gateway([engine], **config.write(tenants=tenants(a={})))
    data = json.dumps(BODY | {"user": "a" * 2**19}).encode()
    await predicted(gateway.with_key("a-key"), data)
    assert engine.got[0][0].startswith(data[:-1] + b',"cache_salt"')


def test_abridged_body_keeps_few_long_numbers_and_keys():
    numbers = abridge(json.dumps({"prompt": [10**3999] * 500, "x": [10**3999] * 9}).encode(), ())
    assert (len(numbers.body["prompt"]) < 150, len(numbers.body["x"])) == (True, 1)
    keys = json.dumps({"tools": dict.fromkeys(map(str, range(100_000)), 0)}).encode()
    assert len(abridge(keys, ()).body["tools"]) < 70_000


async def test_cut_off_gzip_is_refused_for_its_encoding_unless_its_json_is_whole(servers, engine):
    gateway, headers = await servers.gateway([engine]), JSON | {"Content-Encoding": "gzip"}
    packed = gzip.compress(json.dumps(BODY).encode())
    status, message = error_of(await gateway.post(CHAT, data=packed[:-40], headers=headers))
    assert (status, "cut off once inflated as gzip" in message) == (400, True)
    await predicted(gateway, packed[:-8], headers)
    await predicted(gateway, gzip.compress(json.dumps(BODY).encode() + b" " * 99), headers)
    await predicted(gateway, gzip.compress(json.dumps(BODY).encode("utf-16-le")), headers)

"""The Responses API: as chats for engines that lack it, and with stored history for all."""

import json

import pytest
from aiohttp import web
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support import tiny
from tests.support.config_file import tenants
from tests.support.servers import cached, error_of, eventually
from tests.support.stand_ins import CHUNKED_HEAD, chunk, raw_answer
from tests.support.tools import WEATHER, template

PATH = "/v1/responses"
TEXT = tiny.words(60, "question")
GREEDY = {"model": "tiny", "temperature": 0, "max_output_tokens": 12, "ignore_eos": True}
EVENT = TypeAdapter(ResponseStreamEvent)
USAGE = {"prompt_tokens": 9, "completion_tokens": 3}


def user(content):
    return {"role": "user", "content": content}


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def hit(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def events_in(data):
    lines = data.decode().splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


async def respond(client, stream=False, **body):
    """The response, once each event and the response itself have passed OpenAI's own schema."""
    answer = await client.post(PATH, GREEDY | body | {"stream": stream})
    assert answer.status == 200, answer.data
    events = events_in(answer.data) if stream else []
    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number
    response = events[-1]["response"] if stream else json.loads(answer.data)
    Response.model_validate(response)
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert not stream or sorted(map(str, done)) == sorted(map(str, response["output"]))
    return response | {"events": events, "replica": answer.headers["x-warmroute-replica"]}


def data(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


class ChatOnly:
    """An engine with no such route, whose answer is made of these deltas."""

    def __init__(self, *deltas):
        self.asked, self._deltas = [], deltas or [{"content": "Yes."}]

    async def answer(self, request):
        if request.path == PATH:
            return web.json_response({"detail": "Not Found"}, status=404)
        self.asked.append(body := await request.json())
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": self._deltas[0]}], "usage": USAGE})
        events = [data(choices=[{"delta": each}]) for each in self._deltas]
        events += [data(choices=[], usage=USAGE), b"data: [DONE]\n\n"]
        return web.Response(body=b"".join(events), content_type="text/event-stream")


class Native:
    """As vLLM: it keeps responses only if it was started to, and knows no item reference."""

    def __init__(self, name, keeps, ids=None):
        self.asked, self._name, self._keeps, self._ids = [], name, keeps, ids

    async def answer(self, request):
        assert request.path == PATH
        self.asked.append(body := await request.json())
        if (previous := body.get("previous_response_id")) and not self._keeps:
            error = {"message": f"Response with id '{previous}' not found."}
            return web.json_response({"error": error}, status=404)
        own = self._ids.pop(0) if self._ids else f"{self._name}{len(self.asked)}"
        part = {"type": "output_text", "text": f"Answer {own}"}
        item = {"id": f"msg_{own}", "type": "message", "role": "assistant", "content": [part]}
        response = {"id": f"resp_{own}", "output": [item], "previous_response_id": previous}
        if not body.get("stream"):
            return web.json_response(response)
        events = data(type="response.created", response=response | {"output": []})
        events += data(type="response.output_text.delta", delta="a")
        events += data(type="response.completed", response=response)
        return web.Response(body=events, content_type="text/event-stream")


async def in_front_of(servers, *engines, engine=None, **settings):
    replicas = [await servers.stand_in(each.answer, engine=engine) for each in engines]
    return await servers.gateway(replicas, policy="round-robin", **settings)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("link", ["previous_response_id", "item_reference", "whole history"])
async def test_greedy_text_is_the_chat_routes_and_follow_ups_hit(servers, llama, stream, link):
    gateway = await servers.gateway([await servers.replica(llama) for _ in range(2)])
    messages, items, before = [{"role": "system", "content": "Be brief."}], [], None
    for turn in range(3):
        question = user(tiny.words(40, turn))
        messages, items = [*messages, question], [*items, question]
        body = {"input": items}
        if before and link == "previous_response_id":
            body = {"input": question["content"], link: before["id"]}
        response = await respond(gateway, stream, instructions="Be brief.", **body)
        chat = await gateway.chat(messages, max_tokens=12, ignore_eos=True, cache_salt="other")
        assert text_of(response) == chat["choices"][0]["message"]["content"]
        assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert response["previous_response_id"] == body.get("previous_response_id")
        if before:
            assert hit(response) == cached(chat) > before["usage"]["input_tokens"] - 16
            assert response["replica"] == before["replica"]
        record = json.loads((await gateway.admin.get(f"/explain/{response['id']}")).data)
        assert record["predicted_cached_tokens"] == hit(response)
        [item], before = response["output"], response
        items.append({"type": link, "id": item["id"]} if link == "item_reference" else item)
        messages.append({"role": "assistant", "content": text_of(response)})


async def test_structured_output_and_forced_call_on_our_engine(servers, llama):
    settings = {"chat_template": template("hermes")}
    gateway = await servers.gateway([await servers.replica(llama, **settings)], **settings)
    asked = {"input": "a", "max_output_tokens": 200, "ignore_eos": False}
    shape = {"type": "json_schema", "name": "weather", "schema": WEATHER, "strict": True}
    response = await respond(gateway, text={"format": shape}, **asked)
    assert json.loads(text_of(response)).keys() == {"city", "unit"}
    tool = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}
    choice = {"type": "function", "name": "weather"}
    [call] = (await respond(gateway, True, tools=[tool], tool_choice=choice, **asked))["output"]
    assert (call["name"], json.loads(call["arguments"]).keys()) == ("weather", {"city", "unit"})


async def test_stream_goes_on_as_one_response_when_its_replica_dies(servers, llama):
    replicas = [await servers.replica(llama) for _ in range(2)]
    gateway, body = await servers.gateway(replicas), {"input": TEXT, "max_output_tokens": 600}
    async with servers.http.post(
        gateway.url + PATH, json=GREEDY | body | {"stream": True}
    ) as answer:
        start = await answer.content.readuntil(b"output_text.delta")
        for connection in [
            *replicas[int(answer.headers["x-warmroute-replica"][1])].listener.server.connections
        ]:
            connection.socket_transport.abort()
        events = events_in(start + await answer.read())
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert text_of(response) == "".join(each.get("delta", "") for each in events)
    assert text_of(response) == text_of(await respond(gateway, **body))
    assert json.loads((await gateway.admin.get(f"/explain/{response['id']}")).data)["attempts"] == 2


@pytest.mark.usefixtures("no_tokenizer")
class TestAsChats:
    async def test_engine_that_lacks_the_route_gets_the_same_request_as_a_chat(self, servers):
        gateway = await in_front_of(servers, engine := ChatOnly())
        image = {"type": "input_image", "image_url": "data:,"}
        function = {"type": "function", "name": "f", "parameters": {}, "strict": True}
        await respond(
            gateway,
            instructions="Be brief.",
            input=[
                user([{"type": "input_text", "text": "a"}, image]),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "b"}]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "c"},
            ],
            tools=[function, {"type": "web_search"}],
            reasoning={"effort": "low"},
            text={"format": {"type": "json_object"}},
            include=[],
            seed=5,
        )
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        parts = [
            {"type": "text", "text": "a"},
            {"type": "image_url", "image_url": {"url": "data:,"}},
        ]
        assert engine.asked == [
            {
                "messages": [
                    {"role": "system", "content": "Be brief."},
                    user(parts),
                    {"role": "assistant", "reasoning": "Hm.", "content": "b", "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": "1", "content": "c"},
                ],
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "f", "parameters": {}, "strict": True},
                    }
                ],
                "response_format": {"type": "json_object"},
                "reasoning_effort": "low",
                "max_tokens": 12,
                "seed": 5,
                "stream": False,
            }
            | {name: GREEDY[name] for name in ("model", "temperature", "ignore_eos")}
        ]

    async def test_thoughts_text_and_interleaved_calls_each_become_an_item(self, servers):
        def call(index, arguments, name=None):
            own = {"id": f"call {name}"} if name else {}
            function = {"name": name, "arguments": arguments}
            return {"tool_calls": [{"index": index, "function": function} | own]}

        deltas = [{"role": "assistant"}, {"reasoning_content": "Hm."}, {"content": "One "}]
        deltas += [{"content": "moment."}, call(0, '{"a"', "files__read"), call(1, "", "patch")]
        deltas += [call(0, ": 1}"), call(1, '{"input": "+x"}'), call(1, "", "clock")]
        gateway = await in_front_of(servers, engine := ChatOnly(*deltas))
        read = {"type": "function", "name": "read", "parameters": {}, "strict": False}
        files = {"type": "namespace", "name": "files", "description": "", "tools": [read]}
        tools = [files, {"type": "custom", "name": "patch"}]
        response = await respond(gateway, True, input="a", tools=tools)
        thoughts, text, *calls = response["output"]
        assert [e["content"][0]["text"] for e in (thoughts, text)] == ["Hm.", "One moment."]
        keys = "type", "namespace", "name", "call_id", "arguments", "input"
        assert [[*filter(None, map(each.get, keys))] for each in calls] == [
            ["function_call", "files", "read", "call files__read", '{"a": 1}'],
            ["custom_tool_call", "patch", "call patch", "+x"],
            ["function_call", "clock", "call clock", "{}"],
        ]
        await respond(gateway, True, input="b", tools=tools, previous_response_id=response["id"])
        said = engine.asked[-1]["messages"][1]["tool_calls"]
        assert [each["function"]["name"] for each in said] == ["files__read", "patch", "clock"]

    @pytest.mark.parametrize(
        ("body", "status", "words"),
        [
            ({}, 400, "`input` is missing"),
            ({"input": 5}, 400, "`input` must be a string or a list"),
            ({"input": [None]}, 400, "`input[0]`"),
            ({"input": [{"role": "tool", "content": "a"}]}, 400, "'tool'"),
            ({"input": [{"type": ["a"]}]}, 400, "`input[0]` has the type"),
            ({"input": [user("a"), {"type": "computer_call"}]}, 400, "`input[1]` has the type"),
            ({"input": [user([{"type": "input_file"}])]}, 400, "'input_file'"),
            ({"input": "a", "background": True}, 400, "`background`"),
            ({"input": "a", "conversation": "c"}, 400, "`conversation`"),
            ({"input": "a", "tools": [{"type": "function", "function": {}}]}, 400, "no `name`"),
            ({"input": "a", "tool_choice": {"type": "web_search"}}, 400, "`tool_choice`"),
            ({"input": "a", "text": {"format": {"type": "json_schema"}}}, 400, "`text.format`"),
            ({"input": "a", "previous_response_id": "resp_0"}, 404, "'resp_0'"),
            ({"input": [{"id": "msg_0"}]}, 404, "when `store` is false"),
            ({"input": [{"id": "msg_0"}] * 10_001}, 400, "over 10,000 item references"),
        ],
    )
    async def test_what_no_chat_can_hold_is_refused_by_name(self, servers, body, status, words):
        gateway = await in_front_of(servers, engine := ChatOnly())
        found, message = error_of(await gateway.post(PATH, body))
        assert (found, words in message, engine.asked) == (status, True, []), message

    @pytest.mark.parametrize("ending", [b"", data(error={"message": "Out of memory", "code": 500})])
    async def test_failed_stream_ends_with_an_error_and_is_not_stored(self, servers, ending):
        events = data(choices=[{"delta": {"content": "a"}}]) + ending
        answer = raw_answer(CHUNKED_HEAD, chunk(events), chunk(b""))
        gateway = await servers.gateway([await servers.stand_in(answer, engine="warmroute")], False)
        first, *_, last = events_in((await gateway.post(PATH, {"input": "a", "stream": True})).data)
        assert last["type"] == "error" and last["message"] == last["error"]["message"]
        assert ("Out of memory" if ending else "broke off") in last["message"]
        assert (await gateway.get(f"{PATH}/{first['response']['id']}")).status == 404

    async def test_stored_response_is_its_tenants_alone_until_it_is_deleted(self, servers, config):
        settings = config.write(tenants=tenants(a={}, b={}))
        gateway = await in_front_of(servers, engine := ChatOnly(), **settings)
        own, other = gateway.with_key("a-key"), gateway.with_key("b-key")
        first = await respond(own, True, input="one")
        second = await respond(own, input="two", previous_response_id=first["id"])
        path, reference = f"{PATH}/{first['id']}", [{"id": first["output"][0]["id"]}]

        async def statuses(client):
            asked = {"input": "x", "previous_response_id": first["id"]}, {"input": reference}
            answers = [await client.get(path), *[await client.post(PATH, each) for each in asked]]
            return {each.status for each in (*answers, await client.delete(path))}

        assert json.loads((await own.get(path)).data) == first["events"][-1]["response"]
        assert [await statuses(each) for each in (gateway, other, own, own)] == [
            {401},
            {404},
            {200},
            {404},
        ]
        await respond(own, input="three", previous_response_id=second["id"])
        said = [each["content"] for each in engine.asked[-1]["messages"]]
        assert said == ["one", "Yes.", "two", "Yes.", "three"]

    @pytest.mark.parametrize(("fields", "mib"), [({"store": False}, 1), ({}, 0)])
    async def test_nothing_is_stored_against_the_client_or_the_operator(
        self, servers, config, fields, mib
    ):
        settings = config.write(limits={"responses_mib": mib})
        gateway = await in_front_of(servers, ChatOnly(), **settings)
        response = await respond(gateway, input="a", **fields)
        assert response["store"] is False
        assert (await gateway.get(f"{PATH}/{response['id']}")).status == 404

    @pytest.mark.slow
    async def test_heavy_request_goes_on_whole(self, servers):
        gateway = await in_front_of(servers, engine := ChatOnly())
        first, long = await respond(gateway, input="one"), "word " * 2 * 2**20
        await respond(gateway, input=long, previous_response_id=first["id"])
        assert [each["content"] for each in engine.asked[-1]["messages"]] == ["one", "Yes.", long]


@pytest.mark.usefixtures("no_tokenizer", "hurried")
class TestOnEnginesWithTheRoute:
    @staticmethod
    async def ask(gateway, stream=False, **body):
        answer = await gateway.post(PATH, body | {"stream": stream})
        assert answer.status == 200, answer.data
        return events_in(answer.data)[-1]["response"] if stream else json.loads(answer.data)

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("keeps", [False, True])
    async def test_history_is_written_out_only_if_the_engine_keeps_none(
        self, servers, keeps, stream
    ):
        engines = Native("a", keeps), Native("b", keeps)
        gateway = await in_front_of(servers, *engines, engine="vllm")
        responses = [await self.ask(gateway, stream, input="0")]
        for turn in "123":
            previous = responses[-1]["id"]
            responses.append(
                await self.ask(gateway, stream, input=turn, previous_response_id=previous)
            )
            assert responses[-1]["previous_response_id"] == previous
        assert responses[0]["id"] == "resp_a1"
        assert json.loads((await gateway.get(f"{PATH}/{responses[2]['id']}")).data) == responses[2]
        asked = [each for engine in engines for each in engine.asked]
        linked = [each["input"] for each in asked if "previous_response_id" in each]
        assert linked == (["1", "2", "3"] if keeps else ["1"])
        whole = [user("0")]
        for turn, response in zip("123", responses, strict=False):
            whole += [*response["output"], user(turn)]
        assert (whole in [each["input"] for each in asked]) != keeps

    async def test_conversation_outlives_the_replica_that_kept_it(self, servers):
        engines = Native("a", True), Native("b", True)
        replicas = [await servers.stand_in(each.answer, engine="vllm") for each in engines]
        gateway = await servers.gateway(replicas, policy="round-robin")
        first = await self.ask(gateway, input="0")
        await replicas[0].stop()
        await self.ask(gateway, input="1", previous_response_id=first["id"])
        assert engines[1].asked[0]["input"] == [user("0"), *first["output"], user("1")]
        await eventually(lambda: not any(each.in_flight for each in gateway.endpoints))

    async def test_item_reference_is_written_out(self, servers):
        gateway = await in_front_of(servers, engine := Native("a", True), engine="vllm")
        [item] = (await self.ask(gateway, input="0"))["output"]
        await self.ask(gateway, input=[{"type": "item_reference", "id": item["id"]}, user("1")])
        assert engine.asked[-1]["input"] == [item, user("1")]

    async def test_deleted_response_is_not_left_to_the_engine(self, servers):
        gateway = await in_front_of(servers, Native("a", True), engine="vllm")
        made = (await self.ask(gateway, input="0"))["id"]
        assert json.loads((await gateway.delete(f"{PATH}/{made}")).data)["deleted"] is True
        assert (
            await gateway.post(PATH, {"input": "1", "previous_response_id": made})
        ).status == 404

    async def test_id_that_ollama_draws_twice_shows_neither_conversation(self, servers):
        gateway = await in_front_of(servers, Native("", False, ["1", "2", "1"]), engine="library")
        for text in "abc":
            await self.ask(gateway, input=text)
        assert [(await gateway.get(f"{PATH}/resp_{n}")).status for n in "12"] == [404, 200]

    async def test_in_a_mixed_fleet_what_no_chat_can_hold_goes_to_an_engine_with_the_route(
        self, servers
    ):
        ours = await servers.stand_in(ChatOnly().answer, engine="warmroute")
        theirs = await servers.stand_in(Native("a", True).answer, engine="vllm")
        gateway = await servers.gateway([ours, theirs], False, policy="round-robin")
        for fields, expected in (({}, {"r0", "r1"}), ({"background": True}, {"r1"})):
            answers = [await gateway.ask(PATH, {"input": "a"} | fields) for _ in range(4)]
            assert {each["replica"] for each in answers} == expected


async def test_mistakes_are_named_in_the_responses_apis_own_words(servers, llama):
    gateway = await servers.gateway([await servers.replica(llama)])
    for name, value in (("store", "false"), ("store", 0), ("max_output_tokens", 0)):
        status, message = error_of(await gateway.post(PATH, GREEDY | {"input": "a", name: value}))
        assert (status, f"`{name}`" in message) == (400, True)
    stored = await respond(gateway, input="a")
    assert error_of(await gateway.get(f"{PATH}/{stored['id']}?stream=true"))[0] == 400


async def test_aborted_answer_is_not_called_completed(servers):
    async def abort(request):
        if request.path == PATH:
            return web.json_response({"detail": "Not Found"}, status=404)
        choice = {"message": {"content": "Ye"}, "finish_reason": "abort"}
        return web.json_response({"choices": [choice], "usage": USAGE})

    gateway = await servers.gateway([await servers.stand_in(abort)])
    assert (await respond(gateway, input="a"))["status"] == "incomplete"

"""Requests and answers, and a chat in each form that engines treat in their own ways."""

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def hit(answer):
    """SGLang leaves out a count of zero."""
    usage = answer["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


def message_in(answer):
    return answer["choices"][0]["message"]


def body_for(gateway, text, **fields):
    return {"model": gateway.model, "messages": [said("user", text)], "max_tokens": 4} | fields


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool(**function):
    return {"type": "function", "function": function}


def call(identifier, arguments='{"city": "Zürich"}'):
    function = {"name": "weather", "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def chat(*messages, **fields):
    return {"messages": [*messages]} | fields


CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = tool(name="weather", description="Today's weather in a city", parameters=CITY)
CLOCK = tool(parameters={"type": "object", "properties": {}}, name="clock")
TOOLS = [WEATHER, CLOCK]
CHOICE = {"type": "function", "function": {"name": "weather"}}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1f3a0;"
ASK, ANSWER = said("user", "Is it cold?"), said("assistant", "Yes.")
RESULT = said("tool", "Snow", tool_call_id="a")
_REVERSED = {"function": {"arguments": "{}", "name": "weather"}, "type": "function", "id": "a"}

CHATS = {
    "plain": chat(said("system", "Be brief."), ASK, ANSWER, ASK),
    "parts": chat(said("system", parts("Be", "brief.")), said("user", parts("Is it", "cold?"))),
    "empty part": chat(said("user", parts("Is it", "", "cold?"))),
    "empty text": chat(said("system", ""), ASK, said("assistant", ""), ASK),
    "names": chat(said("user", "Is it cold?", name="ann")),
    "developer": chat(said("developer", "Be brief."), ASK),
    "late developer": chat(said("system", "Hi."), ASK, said("developer", parts("Be", "so")), ASK),
    "billing line in a string": chat(said("system", f"{BILLING}\nBe brief."), ASK),
    "billing line as a part": chat(said("system", parts(BILLING, "Be brief.")), ASK),
    "billing line alone": chat(said("system", BILLING), ASK),
    "billing line from a developer": chat(said("developer", f"{BILLING}\nBe brief."), ASK),
    "tools": chat(ASK, tools=TOOLS),
    "bare tool": chat(ASK, tools=[tool(name="clock")]),
    "strict tools": chat(ASK, tools=[tool(strict=False, name="a"), tool(name="b", strict=None)]),
    "deferred tool": chat(ASK, tools=[WEATHER, CLOCK | {"defer_loading": True}]),
    "no tool chosen": chat(ASK, tools=TOOLS, tool_choice="none"),
    "one tool chosen": chat(ASK, tools=TOOLS, tool_choice=CHOICE),
    "calls": chat(
        ASK,
        said("assistant", None, tool_calls=[call("a"), call("b", "{}")]),
        RESULT,
        said("tool", parts("Rain", "", "later"), tool_call_id="b"),
        tools=TOOLS,
    ),
    "call in another order": chat(ASK, ANSWER | {"tool_calls": [_REVERSED]}, RESULT, tools=TOOLS),
    "call with an index": chat(ASK, ANSWER | {"tool_calls": [call("a") | {"index": 0}]}, RESULT),
    "no calls": chat(ASK, ANSWER | {"tool_calls": []}, ASK),
    "reasoning": chat(ASK, ANSWER | {"reasoning_content": "It snows."}, ASK),
    "reasoning by its newer name": chat(ASK, ANSWER | {"reasoning": "It snows."}, ASK),
    "refusal": chat(ASK, said("assistant", None, refusal="No."), ASK),
    "effort": chat(ASK, reasoning_effort="none"),
    "variables": chat(ASK, chat_template_kwargs={"enable_thinking": False}),
    "answer last": chat(ASK, ANSWER),
    "no generation prompt": chat(ASK, add_generation_prompt=False),
    "begun answer": chat(ASK, ANSWER, add_generation_prompt=False, continue_final_message=True),
}


def typed(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


_USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Zürich"}}
_USED = {"type": "tool_result", "tool_use_id": "a", "content": parts("Snow", "later")}
_TOOL = {"name": "weather", "input_schema": CITY}
_CALL = {"type": "function_call", "call_id": "a"} | call("a")["function"]
_OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Snow"}
_FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
_THOUGHT = {
    "type": "reasoning",
    "id": "r",
    "summary": [],
    "content": typed("reasoning_text", "Hm."),
}
_SAID = {"type": "message", "id": "m", "status": "completed"} | said(
    "assistant", [{"type": "output_text", "text": "Yes.", "annotations": []}]
)

OTHER_FORMS = {
    MESSAGES: {
        "system in blocks": ([ASK], {"system": parts("Be", "", "brief.")}),
        "billing line": ([ASK], {"system": parts(BILLING, "Be brief.")}),
        "blocks": ([said("user", parts("Is it", "cold?"))], {}),
        "tool": ([ASK], {"tools": [_TOOL]}),
        "strict tool": ([ASK], {"tools": [_TOOL | {"description": "Sky", "strict": True}]}),
        "no tool chosen": ([ASK], {"tools": [_TOOL], "tool_choice": {"type": "none"}}),
        "call": (
            [ASK, said("assistant", [*parts("I", "see."), _USE]), said("user", [_USED])],
            {"tools": [_TOOL]},
        ),
    },
    RESPONSES: {
        "developer": ([said("developer", "Be brief."), ASK], {}),
        "developer in parts": (
            [said("developer", typed("input_text", "Be", "brief.")), ASK],
            {"instructions": "Hi."},
        ),
        "tool": ([ASK], {"tools": [_FUNCTION]}),
        "strict tool": ([ASK], {"tools": [_FUNCTION | {"description": "Sky", "strict": True}]}),
        "call": ([ASK, _CALL, _OUTPUT], {"tools": [_FUNCTION]}),
        "output in parts": ([ASK, _CALL, _OUTPUT | {"output": typed("input_text", "a", "b")}], {}),
        "reasoning and a call": ([ASK, _THOUGHT, _CALL, _OUTPUT], {}),
        "reasoning and an answer": ([ASK, _THOUGHT, _SAID, ASK], {}),
    },
}
"""For the routes that give no token ids: how a conversation starts, and the other fields."""

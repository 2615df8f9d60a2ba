"""Holds three-turn chats by each library's default calls: `clients.py URL TOOL_JSON`.

Each sends its last answer back just as it got it. A line of JSON is printed for each chat.
"""

import ipaddress
import json
import os
import sys


def stay_on_this_machine(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    try:
        is_local = ipaddress.ip_address(os.fsdecode(host)).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        print(f"A client was about to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)  # an exception would be caught and hidden


def user(text):
    return {"role": "user", "content": text}


def chat_results(message):
    calls = message.tool_calls or []
    return [{"role": "tool", "tool_call_id": each.id, "content": "Noon"} for each in calls]


def by_openai(url, tools, stream):
    import openai

    sdk = openai.OpenAI(base_url=url + "/v1", api_key="-").chat.completions
    asked = {"model": "tiny"} | ({"tools": tools} if tools else {})

    def ask(messages):
        if not stream:
            message = sdk.create(messages=messages, **asked).choices[0].message
        else:
            with sdk.stream(messages=messages, **asked) as events:
                message = events.get_final_completion().choices[0].message
        return message, message.content, chat_results(message)

    return ask


def by_anthropic(url, tools, stream):
    import anthropic

    sdk = anthropic.Anthropic(base_url=url, api_key="-").messages
    asked = {"model": "tiny", "max_tokens": 1024}
    for function in (each["function"] for each in tools):
        asked["tools"] = [{"name": function["name"], "input_schema": function["parameters"]}]

    def ask(messages):
        if not stream:
            message = sdk.create(messages=messages, **asked)
        else:
            with sdk.stream(messages=messages, **asked) as events:
                message = events.get_final_message()
        text, *calls = message.content
        results = [
            user([{"type": "tool_result", "tool_use_id": each.id, "content": "Noon"}])
            for each in calls
        ]
        return {"role": message.role, "content": message.content}, text.text, results

    return ask


def by_litellm(provider, path):
    def connect(url, tools, stream):
        import litellm

        asked = {"model": f"{provider}/tiny", "api_base": url + path, "api_key": "-"}
        asked |= {"tools": tools} if tools else {}

        def ask(messages):
            answer = litellm.completion(messages=messages, stream=stream, **asked)
            if stream:
                answer = litellm.stream_chunk_builder([*answer])
            message = answer.choices[0].message
            return message, message.content, chat_results(message)

        return ask

    return connect


def by_langchain(model, tools, stream):
    model = model.bind_tools(tools) if tools else model

    def ask(messages):
        first, *rest = model.stream(messages) if stream else [model.invoke(messages)]
        message = sum(rest, first)
        results = [
            {"role": "tool", "tool_call_id": each["id"], "content": "Noon"}
            for each in message.tool_calls
        ]
        return message, message.text, results

    return ask


def by_langchain_openai(url, tools, stream):
    from langchain_openai import ChatOpenAI

    return by_langchain(ChatOpenAI(model="tiny", base_url=url + "/v1", api_key="-"), tools, stream)


def by_langchain_anthropic(url, tools, stream):
    from langchain_anthropic import ChatAnthropic

    return by_langchain(ChatAnthropic(model="tiny", base_url=url, api_key="-"), tools, stream)


CLIENTS = {
    "openai": by_openai,
    "anthropic": by_anthropic,
    "litellm-openai": by_litellm("openai", "/v1"),
    "litellm-vllm": by_litellm("hosted_vllm", "/v1"),
    "litellm-anthropic": by_litellm("anthropic", ""),
    "langchain-openai": by_langchain_openai,
    "langchain-anthropic": by_langchain_anthropic,
}


def main(url, tool):
    for tools in ([], [json.loads(tool)]):
        for name, connect in CLIENTS.items():
            for stream in (False, True):
                title = f"{name}, stream={stream}, tools={len(tools)}"
                ask, messages, answers, results = connect(url, tools, stream), [], [], []
                for turn in range(3):
                    messages += results or [user(f"Turn {turn} of {title}.")]
                    message, text, results = ask(messages)
                    messages.append(message)
                    answers.append([text, len(results)])
                print(json.dumps({"title": title, "has_tools": bool(tools), "answers": answers}))


if __name__ == "__main__":
    sys.addaudithook(stay_on_this_machine)
    main(*sys.argv[1:])

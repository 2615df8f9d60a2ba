"""Three turns by each agent SDK's default calls, the second with a tool call: `agent_sdks.py URL`.

A line of JSON is printed for each chat. `vercel_ai.mjs` does the same.
"""

import asyncio
import json
import os
import sys

from clients import stay_on_this_machine

QUESTIONS = ["Tell me of the river.", "What time is it in Oslo?", "And the garden?"]
cities = []


def clock(city: str) -> str:
    """The time in a city."""
    cities.append(city)
    return "Noon"


async def by_openai(stream):
    import openai

    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    sdk, asked = openai.AsyncOpenAI().responses, {"model": "tiny"}
    asked["tools"] = [{"type": "function", "name": "clock", "parameters": schema}]
    for given in QUESTIONS:
        while given:
            if stream:
                async with sdk.stream(input=given, **asked) as events:
                    response = await events.get_final_response()
            else:
                response = await sdk.create(input=given, **asked)
            asked["previous_response_id"] = response.id
            given = [
                {"type": "function_call_output", "call_id": call.call_id}
                | {"output": clock(**json.loads(call.arguments))}
                for call in response.output
                if call.type == "function_call"
            ]
        yield (await sdk.retrieve(response.id)).output_text
    await sdk.delete(response.id)


async def by_openai_agents(stream):
    from agents import Agent, Runner, function_tool

    agent, history = Agent("Guide", model="tiny", tools=[function_tool(clock)]), []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        if stream:
            async for _ in (result := Runner.run_streamed(agent, history)).stream_events():
                pass
        else:
            result = await Runner.run(agent, history)
        history = result.to_input_list()
        yield result.final_output


async def by_pydantic_ai(stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel

    agent, history = Agent(OpenAIResponsesModel("tiny"), tools=[clock]), []
    for question in QUESTIONS:
        if stream:
            async with agent.run_stream(question, message_history=history) as result:
                text = await result.get_output()
        else:
            text = (result := await agent.run(question, message_history=history)).output
        history = result.all_messages()
        yield text


async def main():
    for sdk in (by_openai, by_openai_agents, by_pydantic_ai):
        for stream in (False, True):
            cities.clear()
            answers = [text async for text in sdk(stream)]
            print(
                json.dumps(
                    {"title": f"{sdk.__name__} {stream}", "answers": answers, "cities": cities}
                )
            )


if __name__ == "__main__":
    sys.addaudithook(stay_on_this_machine)
    os.environ.update(OPENAI_BASE_URL=sys.argv[1] + "/v1", OPENAI_API_KEY="-")
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    asyncio.run(main())

"""The official SDKs, LiteLLM and LangChain talk to our engine through the gateway."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end import clients
from tests.support.tools import script, template
from warmroute_replica.engine.loop import EngineLoop

pytestmark = pytest.mark.slow

TEXT = "The river is cold in winter, and the garden is warm."
CALL = '\n<tool_call>\n{"name": "clock", "arguments": {"city": "Oslo"}}\n</tool_call>'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "clock", "description": "Now", "parameters": CITY, "strict": True},
}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # so that it reads no .env file
}
"""All of their environment, so they find no keys and no proxy."""


async def test_each_client_holds_three_turns_and_each_follow_up_hits(
    servers, llama, monkeypatch, tmp_path
):
    settings = {"chat_template": template("hermes")}
    replicas = [await servers.replica(llama, **settings) for _ in range(2)]
    gateway = await servers.gateway(replicas, **settings)
    answers, run = [], EngineLoop.run

    def run_scripted(loop, generations):
        script(monkeypatch, TEXT + CALL if generations[0].request.tools else TEXT)
        answers.append(generations[0])
        return run(loop, generations)

    monkeypatch.setattr(EngineLoop, "run", run_scripted)
    command = [sys.executable, clients.__file__, gateway.url, json.dumps(TOOL)]
    options = {"env": OFFLINE | {"HOME": str(tmp_path)}, "capture_output": True, "timeout": 500}
    result = await asyncio.to_thread(subprocess.run, command, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    chats = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(answers) == 3 * len(chats) == 3 * 4 * len(clients.CLIENTS), "some were retried"
    for at, chat in zip(range(0, len(answers), 3), chats, strict=True):
        assert chat["answers"] == [[TEXT, int(chat["has_tools"])]] * 3, chat["title"]
        for last, turn in zip(answers[at : at + 2], answers[at + 1 : at + 3], strict=True):
            # All of the last prompt and its answer, whose final token was never computed.
            computed = last.sequence.prompt_tokens + last.generated - 1
            assert turn.sequence.cached_tokens == computed // 16 * 16, chat["title"]


@pytest.mark.parametrize("language", ["python", "node"])
async def test_agent_sdks_hold_three_turns_with_a_tool_call_over_responses(
    servers, llama, monkeypatch, tmp_path, tool, language
):
    settings = {"chat_template": template("hermes")}
    gateway = await servers.gateway(
        [await servers.replica(llama, **settings) for _ in "ab"], **settings
    )
    answers, run = [], EngineLoop.run

    def run_scripted(loop, generations):
        """A chat's four requests are its questions, with the tool's result after the second."""
        script(monkeypatch, CALL.strip() if len(answers) % 4 == 1 else TEXT)
        answers.append(generations[0])
        return run(loop, generations)

    monkeypatch.setattr(EngineLoop, "run", run_scripted)
    chats = await asyncio.to_thread(agent_chats, gateway.url, language, tool, tmp_path)
    assert len(answers) == 4 * len(chats) == 4 * {"python": 6, "node": 2}[language]
    for at, chat in zip(range(0, len(answers), 4), chats, strict=True):
        assert (chat["answers"], chat["cities"]) == ([TEXT] * 3, ["Oslo"]), chat["title"]
        for last, turn in zip(answers[at : at + 3], answers[at + 1 : at + 4], strict=True):
            computed = last.sequence.prompt_tokens + last.generated - 1
            assert turn.sequence.cached_tokens >= computed // 16 * 16, chat["title"]


def agent_chats(url, language, tool, home):
    here = Path(__file__).parent
    options = {"env": OFFLINE | {"HOME": str(home)}, "capture_output": True, "timeout": 500}
    command = [sys.executable, here / "agent_sdks.py", url]
    if language == "node":
        command = [tool("node-with-ai-sdk"), "--input-type=module", "-", url]
        options["cwd"] = Path(command[0]).resolve().parents[1]
        options["input"] = (here / "vercel_ai.mjs").read_text()
    result = subprocess.run(command, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]

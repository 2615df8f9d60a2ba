"""`warmroute up` as a supervisor."""

import json
import signal
import socket
import subprocess
import urllib.request

import openai
import pytest

from tests.support.commands import WARMROUTE, Command, has_ended, wait_until

pytestmark = pytest.mark.slow


def assert_signal_ends_all(up, number):
    children = up.children()
    up.process.send_signal(number)
    status = up.process.wait(30)
    if number == signal.SIGKILL:
        wait_until(lambda: all(map(has_ended, children)), timeout_s=30)
    else:
        assert status == 0
        assert all(map(has_ended, children))
    assert "Traceback" not in up.output


def test_options_reach_the_replicas_a_dead_one_is_restarted_and_sigterm_ends_it(
    llama, adapters, tmp_path
):
    template = tmp_path / "template.jinja"
    text = "{% for m in messages %}\n{{ m.content * 9 }}\n{% endfor %}\n"
    template.write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = [llama, "--lora={}={}".format(*adapters[0]), f"--chat-template={template}"]
    env = {"WARMROUTE_BLOCK_SIZE": "8", "WARMROUTE_REPLICAS": "1", "WARMROUTE_PORT": "1"}
    with Command(tmp_path, "up", *arguments, env=env) as up:
        up.wait_until_ready()
        sdk = openai.OpenAI(base_url=up.url + "/v1", api_key="none", max_retries=0)

        def ask():
            raw = sdk.chat.completions.with_raw_response.create(
                model="red", messages=[{"role": "user", "content": "?"}], max_tokens=1
            )
            usage, predicted = raw.parse().usage, raw.headers["x-warmroute-predicted-cached-tokens"]
            assert (raw.headers["x-warmroute-replica"], usage.prompt_tokens) == ("replica-0", 10)
            return int(predicted), usage.prompt_tokens_details.cached_tokens

        assert [ask(), ask()] == [(0, 0), (8, 8)]
        [child] = up.children()
        child.kill()
        wait_until(lambda: "out of service" in up.output)
        up.wait_until_ready()
        assert "replica-0 was ended by SIGKILL" in up.output
        assert ask() == (0, 0)
        with urllib.request.urlopen(up.url + "/v1/models") as response:
            assert len(json.load(response)["data"]) == 2
        assert_signal_ends_all(up, signal.SIGTERM)


@pytest.mark.parametrize(
    ("number", "when_ready"),
    [(signal.SIGINT, True), (signal.SIGINT, False), (signal.SIGKILL, False)],
)
def test_no_process_is_left_behind(llama, tmp_path, number, when_ready):
    with Command(tmp_path, "up", llama, "--device=cpu") as up:
        wait_until(lambda: len(up.children()) == 2)
        if when_ready:
            up.wait_until_ready()
        assert_signal_ends_all(up, number)


def test_replica_that_cannot_start_ends_it_with_the_reason(llama, tmp_path):
    with Command(tmp_path, "up", llama, "--device=cpu", f"--lora=x={tmp_path}") as up:
        wait_until(lambda: len(up.children()) == 2)
        children = up.children()
        assert up.process.wait(120) == 1
        assert "Cannot load adapter 'x'" in up.output
        assert "Traceback" not in up.output
        assert all(map(has_ended, children))


def test_port_in_use_is_reported_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run(
            [*WARMROUTE, "up", f"--port={port}"], capture_output=True, text=True
        )
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot listen on 127.0.0.1 port {port}")

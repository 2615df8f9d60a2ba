"""Real engines as processes on loopback, each with what the cases need to know of it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.conformance import gguf
from tests.support import tiny
from tests.support.commands import WARMROUTE, wait_until
from tests.support.servers import Client, eventually
from warmroute_core.ports import reserve_ports

BLOCK_TOKENS, CONTEXT_TOKENS, POOL_TOKENS = 16, 2048, 8192
MACROS = Path(__file__).with_name("macros.jinja").read_text()
TINY_MACROS = MACROS.replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|end|>")
_GO_TEMPLATE = (
    "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|start|>{{ .Role }}\n{{ .Content }}"
    "{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}{{ .Function.Name }}{{ end }}{{ end }}"
    "<|end|>\n{{ end }}<|start|>assistant\n{{ if .Tools }}" + gguf.CUE + "{{ end }}"
)


class RealEngine:
    """Runs within its block. A subclass gives the command line, and says where it differs."""

    template = MACROS
    tokenizer = None
    """For an engine that names none to the gateway."""
    keeps_salts = has_events = reports_hits = refuses_long_prompts = True
    generated_metric = running_metric = None
    ready_route = "/health"
    is_given = False
    """Whether its command, and so its model, comes from an option."""

    def __init__(self, request, *flags):
        self.request, self.folder = request, request.getfixturevalue("tmp_path_factory").mktemp("e")
        [self.port] = reserve_ports(1)
        self.url, self.environment = f"http://127.0.0.1:{self.port}", {}
        self.template_file = self.folder / "template.jinja"
        self.template_file.write_text(self.template)
        self._line = [*self.command_line(), *flags]

    def given(self, option):
        command = self.request.config.getoption(option) or pytest.skip(f"needs {option}")
        self.is_given = True
        return shlex.split(command.replace("{port}", str(self.port)))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._line,
                stdout=log,
                stderr=log,
                env=os.environ | self.environment,
                start_new_session=True,
            )
        try:
            wait_until(self._is_ready, timeout_s=500)
            self.prepare()
        except BaseException:
            self.kill()
            raise
        with urllib.request.urlopen(self.url + "/v1/models") as response:
            self.model = json.load(response)["data"][0]["id"]

    def prepare(self):
        pass

    def _is_ready(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()[-4000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(self.url + self.ready_route):
            return True

    def client(self, servers):
        return Client(servers.http, self.url, self.model)

    async def gateway(self, servers, **settings):
        defaults = {"chat_template": self.template, "tokenizer": self.tokenizer}
        gateway = await servers.gateway([self.client(servers)], **defaults | settings)
        await self.is_followed_by(gateway)
        return gateway

    async def is_followed_by(self, gateway):
        async def is_ready():
            [replica] = gateway.replicas
            indexes = [endpoint.index for endpoint in replica.endpoints.values()]
            hears = not self.has_events or all(index.trusts_events for index in indexes)
            return hears and (await gateway.get("/ready")).status == 200

        await eventually(is_ready)


class OurReplica(RealEngine):
    template = TINY_MACROS
    generated_metric, running_metric = "vllm:generation_tokens_total", "vllm:num_requests_running"

    def command_line(self):
        model = self.request.getfixturevalue("llama")
        return [
            *(*WARMROUTE, "replica", model, f"--port={self.port}", "--threads=1"),
            *(f"--kv-blocks={POOL_TOKENS // BLOCK_TOKENS}", f"--max-model-len={CONTEXT_TOKENS}"),
            f"--chat-template={self.template_file}",
        ]


class RealVllm(RealEngine):
    generated_metric, running_metric = "vllm:generation_tokens_total", "vllm:num_requests_running"

    def command_line(self):
        self.environment["VLLM_SERVER_DEV_MODE"] = "1"
        live, replay = reserve_ports(2)
        events = {"enable_kv_cache_events": True, "publisher": "zmq"}
        # It binds only to `*`, and would connect to any other address.
        events |= {"endpoint": f"tcp://*:{live}", "replay_endpoint": f"tcp://127.0.0.1:{replay}"}
        return [
            *self.given("--vllm"),
            *(f"--block-size={BLOCK_TOKENS}", f"--max-model-len={CONTEXT_TOKENS}"),
            f"--num-gpu-blocks-override={POOL_TOKENS // BLOCK_TOKENS}",
            *("--enable-prompt-tokens-details", f"--kv-events-config={json.dumps(events)}"),
            *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
            f"--chat-template={self.template_file}",
        ]


class DefaultSglang(RealEngine):
    """With no metrics, cache report or events."""

    has_events = reports_hits = False

    def command_line(self):
        return [
            *self.given("--sglang"),
            *(f"--context-length={CONTEXT_TOKENS}", f"--max-total-tokens={POOL_TOKENS}"),
            *("--tool-call-parser=qwen", f"--chat-template={self.template_file}"),
        ]


class RealSglang(DefaultSglang):
    has_events = reports_hits = True
    generated_metric, running_metric = "sglang:generation_tokens_total", "sglang:num_running_reqs"

    def command_line(self):
        # A second rank takes each port's next, which is free: Linux hands out the odd ones first.
        live, replay = (f"tcp://127.0.0.1:{port}" for port in reserve_ports(2))
        events = {"publisher": "zmq", "bind": True, "endpoint": live, "replay_endpoint": replay}
        return [
            *super().command_line(),
            *(f"--page-size={BLOCK_TOKENS}", "--enable-metrics", "--enable-cache-report"),
            f"--kv-events-config={json.dumps(events)}",
        ]


class RealLlamaCpp(RealEngine):
    """It serves a tiny random model, unless `--llama-cpp` gives a command."""

    template = TINY_MACROS + "{% if tools and add_generation_prompt %}" + gguf.CUE + "{% endif %}"
    keeps_salts = has_events = False
    generated_metric, running_metric = (
        "llamacpp:tokens_predicted_total",
        "llamacpp:requests_processing",
    )

    def command_line(self):
        flags = ["--metrics", "--parallel", "4", "--ctx-size", str(4 * CONTEXT_TOKENS)]
        if self.request.config.getoption("--llama-cpp"):
            self.template, self.tokenizer = None, self.request.config.getoption("--gguf-tokenizer")
            return [*self.given("--llama-cpp"), *flags]
        self.tokenizer = self.request.getfixturevalue("llama")
        program = self.request.getfixturevalue("tool")("llama-server")
        model = gguf.save(self.folder / "tiny.gguf", CONTEXT_TOKENS, self.template)
        return [program, "-m", model, "--port", str(self.port), "--offline", "-t", "1", *flags]


class RealOllama(RealEngine):
    """Its templates are Go's, so the gateway is given no tokenizer and routes by text."""

    template = tiny.CHAT_TEMPLATE
    keeps_salts = has_events = reports_hits = refuses_long_prompts = False
    ready_route, name = "/api/version", "tiny"

    def command_line(self):
        self.environment |= {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        self.environment |= {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        return [self.request.getfixturevalue("tool")("ollama"), "serve"]

    def prepare(self):
        model = gguf.save(self.folder / "tiny.gguf", CONTEXT_TOKENS, self.template)
        recipe = self.folder / "Modelfile"
        recipe.write_text(f'FROM {model}\nPARAMETER num_thread 1\nTEMPLATE """{_GO_TEMPLATE}"""\n')
        line = [self._line[0], "create", self.name, "-f", recipe]
        subprocess.run(line, env=os.environ | self.environment, check=True, capture_output=True)


class UnknownServer(RealOllama):
    """With a model from someone's own namespace, the gateway takes Ollama for any other server."""

    name = "someone/tiny"


ENGINES = {
    "warmroute": OurReplica,
    "vllm": RealVllm,
    "sglang": RealSglang,
    "llamacpp": RealLlamaCpp,
    "ollama": RealOllama,
    "unknown": UnknownServer,
}
"""By the names of their dialects."""

"""The project as users install it: outside the checkout, into an empty environment."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import openai
import pytest

from tests.support.commands import Command
from warmroute_replica.config import DEMO_MODEL

pytestmark = [pytest.mark.install, pytest.mark.real_model]

CHECKOUT = Path(__file__).parents[2]
# Left to itself, pip would fetch the newest torch and gigabytes of CUDA.
TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]
# Nothing comes from the checkout, and what one process has compiled is kept for the next.
VARIABLES = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.warmroute = [str(folder / "venv/bin/warmroute")]

    def python(self, *arguments):
        command = [self.folder / "venv/bin/python", *arguments]
        env = os.environ | VARIABLES
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def install(self, *requirements):
        result = self.python("-m", "pip", "install", "--no-compile", *requirements)
        assert result.returncode == 0, result.stderr

    def start(self, *arguments):
        return Command(self.folder, *arguments, program=self.warmroute, env=VARIABLES)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Empty for the first test. The next one is spared installing torch again."""
    return Environment(tmp_path_factory.mktemp("install"))


def check_serves(command):
    command.wait_until_ready()
    with openai.OpenAI(base_url=command.url + "/v1", api_key="none") as sdk:
        [model] = sdk.models.list()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        for _ in range(2):
            raw = sdk.chat.completions.with_raw_response.create(
                model=model.id, messages=messages, temperature=0, max_tokens=20
            )
    assert "Paris" in raw.parse().choices[0].message.content
    assert raw.headers["x-warmroute-predicted-cached-tokens"] == "32"


def test_wheel_runs_the_gateway_without_torch_and_everything_with_the_extra(environment, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    scripts = {
        str(each.relative_to(CHECKOUT / "gateway")) for each in CHECKOUT.glob("gateway/**/*.lua")
    }
    assert scripts and scripts <= set(zipfile.ZipFile(wheel).namelist())
    environment.install(str(wheel))
    assert "No module named 'torch'" in environment.python("-c", "import torch").stderr
    for command in ("analyze", "simulate"):
        planned = environment.python(
            "-m", "warmroute_cli", command, "rag", "--requests=50", "--report=a.html"
        )
        assert planned.returncode == 0, planned.stderr
    with environment.start("up") as refused:
        assert refused.process.wait(60) == 1
        assert "`replica` extra" in refused.output
    with Command(tmp_path, "replica", DEMO_MODEL, "--device=cpu") as engine:
        engine.wait_until_ready()
        with environment.start("gateway", engine.url) as gateway:
            check_serves(gateway)
            options = "--requests=2", "--shrink=20", f"--url={gateway.url}"
            assert not environment.python(
                "-m", "warmroute_cli", "replay", "rag", *options
            ).returncode

    environment.install(f"{wheel}[replica]", TORCH)
    with environment.start("up") as up:
        check_serves(up)


@pytest.mark.lengthy
def test_git_url_installs_the_last_commit_and_it_serves(environment):
    environment.python("-m", "pip", "uninstall", "--yes", "warmroute")
    assert "No module named" in environment.python("-c", "import warmroute_cli").stderr
    environment.install(f"warmroute[replica] @ git+file://localhost{CHECKOUT}", TORCH)
    with environment.start("up", "--replicas=1") as up:
        check_serves(up)

"""What can be checked of Compose and the images with no container engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

from deploy.generate import ROOT
from warmroute_cli.main import main

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def test_compose_accepts_the_file_and_warmroute_its_commands_and_variables(tool, monkeypatch):
    secrets = {"WARMROUTE_SECRET": "one", "WARMROUTE_ADMIN_TOKEN": "two"}
    line = [tool("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(line, env=secrets))["services"]
    assert set(services) == {"replica-0", "replica-1", "gateway", "valkey", "prometheus", "grafana"}
    assert {name for name, each in services.items() if "state" in each["networks"]} == {
        "gateway",
        "valkey",
    }
    for service in services.values():
        mounts = [each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"]
        assert all(Path(source).exists() for source in mounts)
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    for service in (services["replica-0"], services["gateway"]):
        assert f" AS {service['build']['target']}\n" in DOCKERFILE
        name, *arguments = service["command"]
        variables = {key: value for key, value in service["environment"].items() if value}
        assert set(variables) <= {each.envvar for each in main.commands[name].params}
        for key, value in variables.items():
            monkeypatch.setenv(key, value)
        assert main.commands[name].make_context(name, arguments).params["secret"] == "one"


def test_build_context_has_every_package_and_manifests_name_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {package.partition("/")[0] for package in packages} <= set(kept)
    manifests = "".join(path.read_text() for path in (ROOT / "k8s/base").iterdir())
    tags = re.findall(r"image: warmroute-\w+:(.*)", manifests)
    assert tags == [project["project"]["version"]] * 2

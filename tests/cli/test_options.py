from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from warmroute_cli import options, resources
from warmroute_cli.main import gateway, main, replica, up
from warmroute_replica.config import ReplicaConfig


def parse(command, *arguments):
    return command.make_context("warmroute", list(arguments)).params


def test_replica_options_survive_the_trip_to_a_child():
    arguments = ["--no-enable-prefix-caching", "--lora=a=/x y=z", "--lora=b=c", "--kv-blocks=7"]
    values = parse(up, "m", *arguments, "--served-model-name=-odd")
    passed_on = parse(replica, *options.to_arguments(options.REPLICA, values), "m")
    expected = ReplicaConfig(
        "m", "-odd", kv_blocks=7, lora=(("a", "/x y=z"), ("b", "c")), enable_prefix_caching=False
    )
    assert options.make_config(ReplicaConfig, passed_on) == expected


def test_every_option_is_a_variable_and_a_flag_wins(monkeypatch):
    monkeypatch.setenv("WARMROUTE_URLS", "a:1 b:2")
    monkeypatch.setenv("WARMROUTE_ADMIN_PORT", "9")
    monkeypatch.setenv("WARMROUTE_POLICY", "round-robin")
    values = parse(gateway, "--policy=least-loaded")
    assert values["urls"] == ("http://a:1", "http://b:2")
    assert (values["admin_port"], values["policy"]) == (9, "least-loaded")


@pytest.mark.parametrize("url", ["host:81", "http://host:81/", "HTTP://Host:81/v1", "host:81/v1/"])
def test_urls_as_people_paste_them_are_one_replica(url):
    assert parse(gateway, url)["urls"] == ("http://host:81",)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gateway"], "URLS"),
        (["gateway", "ftp://host"], "ftp://host"),
        (["gateway", "host:port"], "host:port"),
        (["gateway", "http://a,http://b"], "one URL"),
        (["up", "--block-size=129"], "1<=x<=128"),
        (["up", "./nowhere"], "./nowhere does not exist"),
        (["up", "--lora=folder"], "NAME=PATH"),
        (["up", "--lora=a=x", "--lora=a=y"], "more than once"),
        (["up", "--kv-blocks=1", "--kv-cache-memory-bytes=1"], "not both"),
        (["up", "--chat-template=missing.jinja"], "missing.jinja"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, cause):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert cause in result.output


def test_cores_and_memory_are_divided(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setattr(resources, "default_kv_bytes", lambda replicas: 900 // replicas)
    divided = [each.options for each in resources.divide_machine(ReplicaConfig("m"), 3, gpus=[])]
    assert [(each["threads"], each["kv_cache_memory_bytes"]) for each in divided] == [
        (3, 300),
        (3, 300),
        (2, 300),
    ]
    chosen = resources.divide_machine(ReplicaConfig("m", threads=5, kv_blocks=9), 9, gpus=[])
    assert chosen[8].options == {"threads": 5, "device": "cpu"}


def test_replicas_on_one_gpu_share_its_memory():
    divided = resources.divide_machine(ReplicaConfig("m"), 3, gpus=["4", "6"])
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in divided] == ["4", "6", "4"]
    assert [each.options["gpu_memory_utilization"] for each in divided] == [0.45, 0.9, 0.45]


def test_manual_lists_exactly_the_options_there_are():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    listed = {
        line.split("`")[1].split()[0] for line in page.splitlines() if line.startswith("| `--")
    }
    assert listed == {
        (param.secondary_opts or param.opts)[0]
        for command in main.commands.values()
        for param in command.params
        if isinstance(param, click.Option) and not param.hidden
    }

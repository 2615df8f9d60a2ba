import json

from click.testing import CliRunner

from warmroute_loadtest.benchmarks import fairness, limits


async def test_input_past_each_limit_is_refused_with_its_cause_under_a_memory_cap(llama):
    refusals = await limits.refusals(llama)
    too_large = 413, "The request body is over 64 MiB."
    assert [(each["status"], each["message"]) for each in refusals.values()] == [
        *[too_large] * 3,
        (400, "The request body is nested more than 128 levels deep."),
        (413, "The request body has over 4,000,000 commas and opening brackets."),
        (400, "The prompt must have from 1 to 65,536 tokens."),
        (431, "A header or the URL is over 32,768 bytes."),
        (431, "The request has over 128 headers."),
    ]


async def test_memory_is_read_as_prompts_are_served(llama):
    assert list(await limits.memory_over_time(llama, 160, readings=2)) == ["0", "80", "160"]


def test_fairness_benchmark_runs(llama):
    arguments = [llama, "--tokens=50", "--flood-tokens=50", "--flood=4", "--samples=3"]
    result = CliRunner().invoke(fairness.main, arguments, catch_exceptions=False)
    assert min(json.loads(result.stdout).values()) > 0

"""Gives each case every engine that is at hand, and prints the results as a table."""

import re

import pytest
from tabulate import tabulate

from tests.conformance.launch import ENGINES

_MARKS = {"passed": "yes", "failed": "FAILED", "error": "FAILED", "skipped": "-"}


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        absent = [name for name in ("vllm", "sglang") if not metafunc.config.getoption(name)]
        names = [name for name in ENGINES if name not in absent]
        metafunc.parametrize("engine", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def engine(request):
    with ENGINES[request.param](request) as started:
        yield started


def pytest_terminal_summary(terminalreporter):
    rows = {}
    for outcome, mark in _MARKS.items():
        for report in terminalreporter.stats.get(outcome, ()):
            if case := re.search(r"test_cases\.py::test_(\w+)\[(.+)\]", report.nodeid):
                name = case[1].replace("_", " ").capitalize()
                row = rows.setdefault(report.location[1], {"Case": name})
                row[case[2]] = dict(report.user_properties).get("figure", mark)
                if mark == "FAILED":
                    row[case[2]] = mark
    if rows:
        table = tabulate([rows[line] for line in sorted(rows)], "keys", "github")
        terminalreporter.write_line(f"\n{table}\n")

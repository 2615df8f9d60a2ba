"""The HTML reports, in a real browser."""

import asyncio
import itertools
import random

import pytest

from tests.support.accessibility import check_accessibility
from tests.support.traces import hashed, invoke, write
from warmroute_loadtest.reports import units
from warmroute_loadtest.reports.document import Axis, Bars, Curves
from warmroute_loadtest.reports.log_scale import LogScale
from warmroute_loadtest.reports.plots import as_figure

NAME = "<img src=x onerror=alert(1)> $a^$.jsonl"


@pytest.mark.slow
async def test_each_report_is_legible_loads_nothing_and_keeps_names_as_text(
    servers, llama, browser, axe, tmp_path
):
    rows = [hashed(number / 100, [0, 1 + number % 3], 16) for number in range(12)]
    trace, url = write(tmp_path / NAME, rows), f"--url={(await servers.replica(llama)).url}"
    page, loaded, complaints = await browser.new_page(), [], []
    page.on("request", lambda request: loaded.append(request.url))
    page.on("console", complaints.append)
    for command, *options in (["analyze"], ["simulate", "--ttft-target=1"], ["replay", url, url]):
        report = tmp_path / f"{command}.html"
        result = await asyncio.to_thread(invoke, command, trace, *options, "--report", report)
        await page.goto(report.as_uri())
        assert await page.locator("figure > svg").count() == 2
        assert NAME in await page.inner_text("header")
        for figure in await page.locator(".tile b").all_inner_texts():
            assert figure in result.stdout
        ticks = page.locator(".curves").first.locator("text[y='100%']")
        assert len(set(await ticks.all_text_contents())) >= 2
        await check_accessibility(page, axe)
    assert (len(loaded), complaints) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--replicas=9"]])
async def test_recommendation_comes_first_and_the_plots_are_of_that_fleet(
    browser, tmp_path, options
):
    """Twelve long chats fit in one replica only if it has a host tier."""
    turns = [(turn, chat) for turn in range(30) for chat in range(12)]
    rows = [
        hashed(2 * at, range(100 * c, 100 * c + 99), output=1) for at, (_, c) in enumerate(turns)
    ]
    report, page = tmp_path / "plan.html", await browser.new_page()
    arguments = write(tmp_path / "trace", rows), "--ttft-target=1", "--report", report, *options
    await asyncio.to_thread(invoke, "simulate", *arguments)
    await page.goto(report.as_uri())
    first, second, *_ = await page.locator(".tile").all_inner_texts()
    assert first.split("\n")[:2] == ["Recommended", "1 H100"]
    assert "with 210 GiB of host memory" in first
    assert second.split("\n")[:2] == ["Under round robin", "1 H100"]
    assert await page.locator(".note").count() == 0
    [plotted] = await page.locator("section:has(figure)").all()
    assert (await plotted.locator("h2").inner_text()).endswith("fleet of 1")
    assert await plotted.locator("td").first.inner_text() == "auto + 1.72M host"


def test_report_never_replaces_the_trace_and_its_folder_is_checked_first(tmp_path):
    trace = write(tmp_path / "trace", [hashed(0, [1])])
    assert "would overwrite" in invoke("analyze", trace, "--report", trace).stderr
    assert "does not exist" in invoke("analyze", trace, "--report", tmp_path / "a/b.html").stderr


def test_an_axis_of_any_range_has_ticks_that_differ_and_do_not_crowd():
    rng = random.Random(0)
    for _ in range(300):
        least_s, decades = 10 ** rng.uniform(-4, 2), rng.choice([0, 0.01, 0.3, 1, 3, 6])
        times_s = [least_s * 10 ** rng.uniform(0, decades) for _ in range(rng.choice([1, 5, 101]))]
        scale = LogScale([0, *times_s])
        ticks = scale.ticks(units.seconds)
        assert 2 <= len(set(map(units.seconds, ticks))) == len(ticks) <= 6
        assert all(0 <= scale.share(each) <= 1 for each in (0, *times_s, *ticks))
        assert all(b - a > 0.17 for a, b in itertools.pairwise(map(scale.share, ticks)))


def test_a_plot_draws_every_run_and_keeps_its_name_as_text():
    axes = Axis("Time", "seconds"), Axis("Share", "share")
    curves = as_figure(Curves(*axes, [(NAME, [(0.1, 0), (count, 1)]) for count in range(1, 9)]))
    bars = as_figure(Bars("Hit rate", [(NAME, 0.5)] * 8))
    assert curves.count("<polyline") == bars.count("<rect") == 8
    assert (curves + bars).count("&lt;img") == 16

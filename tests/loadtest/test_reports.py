"""The HTML reports, in a real browser."""

import asyncio

import pytest
from playwright.async_api import async_playwright

from tests.support.traces import hashed, invoke, write

NAME = "<img src=x onerror=alert(1)> $a^$.jsonl"


@pytest.mark.slow
async def test_each_report_has_plots_loads_nothing_and_keeps_names_as_text(
    servers, llama, tool, tmp_path
):
    rows = [hashed(number / 100, [0, 1 + number % 3], 16) for number in range(12)]
    trace, url = write(tmp_path / NAME, rows), f"--url={(await servers.replica(llama)).url}"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=tool("chromium"))
        page, loaded, complaints = await browser.new_page(), [], []
        await page.set_viewport_size({"width": 400, "height": 800})
        page.on("request", lambda request: loaded.append(request.url))
        page.on("console", complaints.append)
        for command, *options in (
            ["analyze"],
            ["simulate", "--ttft-target=1"],
            ["replay", url, url],
        ):
            report = tmp_path / f"{command}.html"
            result = await asyncio.to_thread(invoke, command, trace, *options, "--report", report)
            await page.goto(report.as_uri())
            assert await page.locator("figure svg").count() == 2
            assert NAME in await page.inner_text("header")
            for figure in await page.locator(".tile b").all_inner_texts():
                assert figure in result.stdout
            assert await page.evaluate("document.documentElement.scrollWidth") <= 400
        await browser.close()
    assert (len(loaded), complaints) == (3, [])


def test_report_never_replaces_the_trace_and_its_folder_is_checked_first(tmp_path):
    trace = write(tmp_path / "trace", [hashed(0, [1])])
    assert "would overwrite" in invoke("analyze", trace, "--report", trace).stderr
    assert "does not exist" in invoke("analyze", trace, "--report", tmp_path / "a/b.html").stderr

"""The live page, in headless Chromium."""

import pytest
from playwright.async_api import expect

from tests.support import tiny
from tests.support.servers import cached

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hurried")]

MARKUP = '<img src=x onerror="document.title=1"><b>tiny</b>'


@pytest.fixture
async def page(browser, monkeypatch):
    monkeypatch.setattr("warmroute_gateway.monitoring.model_stats.PERIOD_S", 0.2)
    expect.set_options(timeout=30_000)
    page = await browser.new_page()
    page.asked, page.complaints = [], []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("pageerror", lambda error: page.complaints.append(error.message))
    page.on("console", lambda message: page.complaints.append(message.text))
    return page


async def test_page_follows_the_fleet_and_markup_in_a_name_stays_text(servers, llama, page):
    replicas = [await servers.replica(llama, served_model_name=MARKUP) for _ in range(2)]
    gateway = await servers.gateway(replicas)
    await page.goto(gateway.admin.url)
    rolling = page.locator(".tile b").first
    await expect(rolling).to_have_text("\N{EN DASH}")

    manual = tiny.words(500, seed=1)
    answers = [await gateway.chat(f"At {hour}. {manual}") for hour in (1, 2, 3, 4, 4, 4)]
    rate = sum(map(cached, answers)) / sum(each["usage"]["prompt_tokens"] for each in answers)
    await expect(rolling).to_have_text(f"{rate:.0%}")
    await expect(page.locator(".cause").first).to_contain_text("in messages[0], near character 3")
    await expect(page.locator("#misses .area")).to_have_count(7)
    assert await page.locator("#rates .curve.rolling").get_attribute("d")
    await expect(page.get_by_label("Model").locator("option")).to_have_text(MARKUP)
    assert (await page.locator("img").count(), await page.title()) == (0, "warmroute")

    await replicas[0].stop()
    await expect(page.locator("#replicas .dot")).to_have_text(["unreachable", "serving"])
    await page.set_viewport_size({"width": 380, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 380
    assert set(page.asked) == {f"{gateway.admin.url}/", f"{gateway.admin.url}/stats"}
    assert page.complaints == []

    await gateway.stop()
    await expect(page.get_by_role("status")).to_contain_text("The gateway does not answer")


async def test_each_model_has_its_own_view_and_a_warning_stays_text(servers, page, no_tokenizer):
    async def never(_):
        raise AssertionError

    pages = [{"/v1/models": {"data": [{"id": name}]}} for name in ("first", MARKUP)]
    gateway = await servers.gateway([await servers.stand_in(never, pages=each) for each in pages])
    await page.goto(gateway.admin.url)
    await expect(page.locator("#warnings")).to_contain_text(f"{MARKUP} is routed by text")
    for model, replica in (("first", "r0"), (MARKUP, "r1")):
        await page.get_by_label("Model").select_option(label=model)
        await expect(page.locator("#replicas td:first-child")).to_have_text([replica])
    assert (await page.locator("img").count(), page.complaints) == (0, [])

"""Chromium, driven by Playwright."""

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as own:
        yield own


@pytest.fixture
def visit(browser):
    """Opens a cluster's page, which must raise nothing and ask nobody else for anything."""
    page, errors, asked = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: asked.append(request.url))

    def open_page(cluster):
        page.goto(cluster.url)
        return page

    yield open_page
    assert not errors
    assert all(url.startswith(page.url) for url in asked)
    assert page.evaluate("window.hacked") is None
    page.close()


def ask(page, prompt, max_tokens=8):
    page.fill("#prompt", prompt)
    page.uncheck("#as-chat")
    page.fill("#max-tokens", str(max_tokens))
    page.click("#send")

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    # The tests with the oldest libraries load this file too, and have no Playwright.
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page, which must not raise, log, show a dialog or ask the network for anything."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, surprises = context.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda surprise: surprises.append(surprise))
    page.on("request", lambda ask: ask.url.startswith("file:") or surprises.append(ask.url))

    def open_page(file, view="", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri() + view)
        return page

    yield open_page
    context.close()
    assert not surprises

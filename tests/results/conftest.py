import shutil

import pytest

PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
# Playwright can read the clipboard only in Chromium, so this notes what the page puts there.
NOTE_COPIES = """
const write = navigator.clipboard.writeText.bind(navigator.clipboard);
navigator.clipboard.writeText = (text) => write(text).then(() => { window.copied = text; });
"""


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request):
    # The tests with the oldest libraries load this file too, and have no Playwright.
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, PROGRAMS[request.param])), None)
    if program is None:
        pytest.skip(f"needs {request.param} on the PATH")
    # That channel drives an ordinary Firefox, and not Playwright's own build.
    channel = "moz-firefox" if request.param == "firefox" else None
    with sync_playwright() as playwright:
        launched = playwright[request.param].launch(executable_path=program, channel=channel)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a page, which must not raise, log, show a dialog or ask the network for anything."""
    context = browser.new_context()
    if browser.browser_type.name == "chromium":
        context.grant_permissions(["clipboard-write"])
    page, surprises = context.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda surprise: surprises.append(surprise))
    page.on("request", lambda ask: ask.url.startswith("file:") or surprises.append(ask.url))

    def open_page(file, view="", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri() + view)
        page.evaluate(f"() => {{ {NOTE_COPIES} }}")
        return page

    yield open_page
    context.close()
    assert not surprises

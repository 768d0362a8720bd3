"""Fixtures that show the page in a real Chromium."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # as in the app; Gradio's client reports its use otherwise
PATIENCE_MS = int(os.environ.get("BROWSER_PATIENCE", 240)) * 1000  # a subprocess starts slowly on a busy machine


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop keeps `asyncio.run` from working."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def locale():
    """The browser's language. Parametrise a test with `locale` for another."""
    return "en-US"


@pytest.fixture
def browser_page(browser, locale):
    """An empty browser tab. The test fails if a script in it raises, or it asks anything but loopback."""
    expect.set_options(timeout=PATIENCE_MS)
    faults = []

    def note_foreign(request):
        if urlsplit(request.url).scheme.startswith("http") and urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(f"asked for {request.url}")

    # Without animations the browser needs much less CPU.
    size = {"width": 1280, "height": 900}
    with browser.new_context(viewport=size, locale=locale, reduced_motion="reduce") as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", note_foreign)
        yield page
    assert not faults


@pytest.fixture
def serve():
    """`serve("Data", "Train")` serves these tabs (default: all) from the test's process, and returns the address."""
    from tabs import launcher
    from tabs.server.access import Access

    served = []

    def start(*tabs, access=None, **options):
        served.append(launcher.build(access or Access(), tabs or launcher.TABS))
        return launcher.launch(served[-1], **options)

    yield start
    for blocks in served:
        blocks.close(verbose=False)


@pytest.fixture
def open_app(serve, browser_page):
    """Like `serve`, but returns Playwright's page, which shows the first of the tabs."""

    def start(*tabs, **options):
        browser_page.goto(serve(*tabs, **options))
        wait_for_tab(browser_page)
        return browser_page

    return start


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()
    wait_for_tab(page, name)


def wait_for_tab(page, name=""):
    """Until a tab is open and its fields are filled."""
    page.wait_for_function(
        "name => location.search.includes(`tab=${name}`) && !document.body.dataset.opening", arg=name
    )


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    """Use a button with the keyboard alone: Tab until it has the focus, then Enter."""
    expect(button(page, name)).to_be_enabled()
    for _ in range(100):
        if button(page, name).evaluate("button => button === document.activeElement"):
            return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    pytest.fail(f"The keyboard doesn't reach {name}")


def unfold(page, title, within="body"):
    """A frame after a section's fields first appear, Gradio sets their values again, which undoes what was typed."""
    header = page.locator(f"{within} button.label-wrap:visible").filter(has=page.get_by_text(title, exact=True))
    header.click()
    header.locator("+ * .block").first.wait_for(state="attached")
    page.evaluate("async () => { for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame) }")


def choose(page, label, text):
    """Pick the entry of a dropdown that holds `text`."""
    _dropdown(page, label).click()
    page.get_by_role("option", name=text).first.click()


def type_into(page, label, text):
    """Give a dropdown a value of one's own, such as a model's folder."""
    _dropdown(page, label).fill(str(text))
    _dropdown(page, label).press("Enter")


def _dropdown(page, label):
    return page.get_by_label(label, exact=True).and_(page.locator("input:visible"))

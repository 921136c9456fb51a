from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.chromium import TIMEOUT_MS, chromium
from tests.console.harness import ConsoleHarness
from tests.web.harness import TOKEN


@pytest.fixture
def make_console(tmp_path):
    with ExitStack() as running:
        yield lambda **settings: running.enter_context(ConsoleHarness(tmp_path, **settings))


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    """Shared by a module's tests, so each test must use only the studies that it adds."""
    with ConsoleHarness(tmp_path_factory.mktemp("console")) as harness:
        yield harness


@pytest.fixture(scope="module")
def browser():
    with chromium("--disable-gpu") as running:
        yield running


@pytest.fixture
def open_console(browser):
    """Open signed-in tabs. The test fails if one makes a request to another origin, or has a script error."""
    tabs, problems = [], []

    def open_tab(origin, **options):
        tabs.append(page := browser.new_page(base_url=origin, **options))
        page.set_default_timeout(TIMEOUT_MS)
        page.on(
            "request", lambda request: request.url.startswith(f"{origin}/") or problems.append(request.url)
        )
        page.on("console", lambda note: "Content Security Policy" in note.text and problems.append(note.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto("/")
        expect(page.get_by_label("Name")).to_be_focused()
        for text, key in (("admin", "Tab"), (TOKEN, "Enter")):
            page.keyboard.type(text)
            page.keyboard.press(key)
        page.wait_for_url(f"{origin}/")
        return page

    yield open_tab
    for page in tabs:
        page.close()
    assert problems == []

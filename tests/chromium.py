"""The Chromium on PATH, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.peers import system_program

NO_NETWORK_FLAGS = (
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
TIMEOUT_MS = 90_000


@contextmanager
def chromium(*flags):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=system_program("chromium"), args=[*NO_NETWORK_FLAGS, *flags]
        )

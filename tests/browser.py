"""Chromium, driven by Playwright. It can reach only the loopback address."""

import importlib.util

import pytest

from tests import servers

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@pytest.fixture
async def browser(chromium):
    """The tests of a file share one browser, but no page, cookie or cache."""
    yield chromium
    for context in chromium.contexts:
        await context.close()


@pytest.fixture(scope="module")
async def chromium():
    program = servers.program("chromium", "Chromium")
    if not importlib.util.find_spec("playwright"):
        servers.unavailable("Playwright is not installed: it is in the dependency group `browser`")
    from playwright.async_api import async_playwright, expect

    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield launched
        await launched.close()


def expect(locator):
    from playwright.async_api import expect

    return expect(locator)

"""Chromium, driven by Playwright. It can reach only the loopback address."""

import importlib.util

import pytest

from tests import servers

# Chromium takes only the last list of features, so this one replaces Playwright's.
_DISABLED_FEATURES = [
    # Each window would otherwise draw its toolbar in processes of its own, at twice a page's cost.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxFullPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # These would hold back a page's input, or upset Playwright as it navigates or closes a window.
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "HttpsFirstBalancedModeAutoEnable",
    "HttpsUpgrades",
    "PaintHolding",
    # These would look for services elsewhere.
    "AimEnabled",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PreconnectToSearch",
]
_FLAGS = [
    f"--disable-features={','.join(_DISABLED_FEATURES)}",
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

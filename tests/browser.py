"""Headless Chromium for the tests of pages: `from tests.browser import chromium_page`."""

import shutil

import pytest

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 740}

# Left to itself, Chromium calls home as it starts.
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def launch_chromium(playwright):
    """The system's Chromium, found on PATH."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        raise FileNotFoundError("Chromium is not on PATH: install it, as .ci/run does")
    return playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def chromium_page():
    """A Playwright page. The test fails if it logs an error, throws, or opens a dialog."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright, launch_chromium(playwright) as browser:
        page = browser.new_page(viewport=DESKTOP)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
    assert problems == []


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > window.innerWidth")


def broken_images(page):
    return page.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.alt)")

"""Remake report.png from the page that `make demo` writes: `python -m docs.images.report`."""

from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.browser import launch_chromium

WIDTH = 1000

with sync_playwright() as playwright, launch_chromium(playwright) as browser:
    page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.25)
    page.goto(Path("build/report.html").resolve().as_uri())
    plots = page.locator("#plots").bounding_box()
    top_of_page = {"x": 0, "y": 0, "width": WIDTH, "height": plots["y"] + plots["height"] + 24}
    page.screenshot(path=Path(__file__).with_suffix(".png"), clip=top_of_page, full_page=True)

from tests.browser import chromium_page  # noqa: F401

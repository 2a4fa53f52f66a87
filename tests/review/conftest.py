import os
import shutil
from pathlib import Path

import pytest

# Playwright disables the browser's other background requests itself.
BROWSER_ARGUMENTS = ["--disable-gpu", "--disable-quic"]
# The headless shell needs a third of the CPU time of a whole browser.
BROWSER_NAMES = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
TIMEOUT_MS = 20_000


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. Playwright runs an event loop, which must not outlive the module."""
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with api.sync_playwright() as playwright:
        paths = [*map(shutil.which, BROWSER_NAMES), playwright.chromium.executable_path]
        path = next(filter(os.path.isfile, filter(None, paths)), None)
        if path is None:
            pytest.skip("no browser: put chromium on PATH, or run `playwright install chromium`")
        with playwright.chromium.launch(executable_path=path, args=BROWSER_ARGUMENTS) as browser:
            yield browser


@pytest.fixture
def open_page(browser):
    """Return a function that opens a file. A page must log no error, and request no other URL."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(TIMEOUT_MS)
    errors, requested_urls, page_urls = [], set(), set()
    context.on("request", lambda request: requested_urls.add(request.url))
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda message: errors.append(message.text))

    def open_file(path, init_script=""):
        url = Path(path).absolute().as_uri()
        page_urls.add(url)
        page = context.new_page()
        page.add_init_script(init_script)
        page.goto(url)
        return page

    yield open_file
    context.close()
    assert errors == []
    assert {url for url in requested_urls if not url.startswith("data:")} <= page_urls


@pytest.fixture
def save_download(tmp_path):
    """Return a function that presses a page's key for saving, and returns the saved path."""

    def save_file(page):
        with page.expect_download() as download:
            page.keyboard.press("s")
        path = tmp_path / download.value.suggested_filename
        download.value.save_as(path)
        return path

    return save_file

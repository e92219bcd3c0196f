import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.lab import Lab

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def common(tmp_path_factory, browser):
    """A daemon for all the tests of a file, each of which looks only at its own jobs."""
    lab = Lab(tmp_path_factory.mktemp("common"))
    try:
        yield lab.start()
    finally:
        lab.close()


@pytest.fixture
def visit(browser):
    """Opens a view. No script may fail, break the content security policy, or reach for another host."""
    context, faults = browser.new_context(locale="en-GB", timezone_id="UTC"), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://localhost:") or faults.append(request.url))

    def visit(lab, path=""):
        page.goto(f"http://localhost:{lab.port}/ui{path}")
        return page

    visit.page, visit.faults = page, faults
    yield visit
    context.close()
    assert not faults

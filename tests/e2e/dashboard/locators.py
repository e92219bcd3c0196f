"""Ways to find things on the page, as a reader would."""

from playwright.sync_api import expect


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_ids(page, ids):
    expect(page.locator("td.id")).to_have_text(list(map(str, ids)))

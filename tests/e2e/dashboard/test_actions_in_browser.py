"""Cancel and Redo say what they will do, and then do just that."""

import re

from playwright.sync_api import expect

from tests.e2e.dashboard.locators import button, region
from tests.support.posting import post


def after(lab, *dependencies, command="true", **fields):
    fields = {"auto_cancel_on_dependency_failure": True} | fields
    return post(lab, command, dependencies=list(map(str, dependencies)), **fields)


def expect_named(page, ids):
    expect(page.get_by_role("dialog").locator("li b")).to_have_text(list(map(str, ids)))


def redos_of(lab, job):
    return [each["id"] for each in lab.get("/jobs") if each["redone_from"] == job]


def test_dependents_are_listed_and_offered_with_a_redo(common, visit):
    failed = post(common, "test -e mended", hold=True)
    child = after(common, failed, run_name="plot")
    grandchild = after(common, child)
    page = visit(common, f"/jobs/{failed}")
    dependents = region(page, "Jobs that depend on it").locator("li")
    expect(dependents).to_have_text([f"{child} plotQueued"])
    button(page, f"Release job {failed}").click()
    expect(dependents).to_have_text([f"{child} plotCancelled"])
    (common.work / "mended").touch()
    button(page, f"Redo job {failed}").click()
    expect_named(page, [child, grandchild])
    button(page, "Yes, redo").click()
    expect(page.locator("#toasts")).to_contain_text("Submitted again as 3 jobs")
    assert common.ended(*redos_of(common, grandchild))["state"] == "Finished"


def test_a_sweeps_redo_can_leave_its_dependents_out(common, visit):
    sweep = post(common, "exit {code}", [{"parameters": {"code": code}} for code in "01"], hold=True)
    child = after(common, f"sweep:{sweep}")
    common.http("POST", "/jobs/release", {"ids": f"sweep:{sweep}"})
    common.ended(child)
    page = visit(common, f"/sweeps/{sweep}")
    button(page, "Redo unsuccessful").click()
    expect_named(page, [child])
    page.get_by_label("Also redo 1 dependent job").uncheck()
    button(page, "Yes, redo").click()
    expect(page.locator(".toast")).to_contain_text("Submitted again as job")
    assert [len(redos_of(common, job)) for job in (sweep, sweep + 1, child)] == [0, 1, 0]


def test_cancel_names_exactly_the_jobs_that_it_takes_along(common, visit):
    job, other = post(common, hold=True), post(common, hold=True)
    child = after(common, job)
    taken = [child, after(common, child, other), after(common, f"sweep:{job}")]
    taken.append(after(common, job, child, dependency_mode="Any"))
    spared = [
        after(common, f"afterany:{job}"),
        after(common, job, other, dependency_mode="Any"),
        after(common, job, auto_cancel_on_dependency_failure=False),
        after(common, job, hold=True),
    ]
    page = visit(common, f"/jobs/{job}")
    button(page, f"Cancel job {job}").click()
    expect_named(page, taken)
    button(page, "Yes, cancel").click()
    expect(page.locator(".heading .badge")).to_have_text("Cancelled")
    assert [each for each in taken + spared if common.job(each)["state"] == "Cancelled"] == taken


def test_cancel_names_a_service_and_its_clients(common):
    def affected(job):
        return [each["id"] for each in common.get(f"/dashboard/jobs/{job}/affected?action=cancel")["jobs"]]

    server = common.submit("--hold", "--serve", "--stop-with-dependents", "sleep 600")
    client = after(common, f"ready:{server}")
    assert (affected(server), affected(client)) == ([client], [server])
    common.http("POST", f"/jobs/{client}/cancel")
    assert common.job(server)["state"] == "Cancelled"


def test_redo_asks_first_and_makes_one_job(common, visit):
    job = post(common, "echo {n}", [{"parameters": {"n": n}} for n in "12"])
    common.ended(job)
    page = visit(common, f"/jobs/{job}")
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    for tab in (page, other_tab):
        button(tab, f"Redo job {job}").dblclick()
        expect(tab.get_by_role("dialog")).to_contain_text(re.compile(f"already succeeded.*its place in sweep {job}"))
    assert redos_of(common, job) == []
    button(page, "Yes, redo").click()
    expect(page.get_by_role("link", name="Now job")).to_be_visible()
    expect(button(page, f"Redo job {job}")).to_have_count(0)
    button(other_tab, "Yes, redo").click()
    expect(other_tab.locator(".toast")).to_contain_text("has already been submitted again")
    assert len(redos_of(common, job)) == 1

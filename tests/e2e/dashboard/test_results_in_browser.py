"""Curves, best runs and causes of failure in Chromium, from real jobs."""

import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.e2e.dashboard.locators import region
from tests.support.lab import Lab
from tests.support.posting import post

HTML = "<img src=x onerror=alert(1)>"
TRAIN = """
import sys, time
lr, bs = map(float, sys.argv[1:])
if bs == 256:
    import flash_attn
for step in (1, 2, 3):
    loss = 1e30 ** (step - 1) if lr == 1 else bs / 32 * (0.001 / lr) ** step
    print(f"step={step} loss={loss} acc={1 / (1 + loss)}", flush=True)
if lr == 1:
    print("step=4 loss=nan", flush=True)
    time.sleep(600)
"""
BEST, FAILED, STOPPED = 4, 3, 7


@pytest.fixture(scope="module")
def swept(tmp_path_factory, browser):
    """Jobs 1 to 9 are a sweep that has ended. Tests may add jobs."""
    lab = Lab(tmp_path_factory.mktemp("swept"))
    try:
        lab.start('access.users = ["nobody"]')
        (lab.work / "train.py").write_text(TRAIN)
        lab.run(
            "sh", "-c", "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a; echo >> train.py"
        )
        options = ["--metric", "loss,acc:max", "--stop-if", "loss=nan", "--comment", "Larger batches"]
        grid = ["--param", "lr=0.01,0.1,1", "--param", "bs=32,64,256"]
        lab.submit(*options, *grid, "python", "train.py", "{lr}", "{bs}")
        for job in range(1, 10):
            lab.ended(job)
        yield lab
    finally:
        lab.close()


def curve_requests(page):
    """A list that gains the ids of each request for curves."""
    asked = []

    def note(request):
        if (url := urlsplit(request.url)).path == "/jobs/metrics":
            asked.append(list(map(int, parse_qs(url.query)["ids"][0].split(","))))

    page.on("request", note)
    return asked


def test_a_jobs_curves_grow_while_it_runs(swept, visit):
    steps = "echo loss=8; echo loss=2; cat gate; echo loss=nan; echo loss=0.01; echo loss=0.5; cat gate"
    swept.run("mkfifo", "gate")
    job = swept.submit("--metric", "loss,los", steps)
    page = visit(swept, f"/jobs/{job}")
    loss = page.get_by_role("group", name="loss", exact=True)
    expect(loss.locator("header")).to_have_text("losslatest 2 best 2")
    expect(loss.locator(".curve")).to_have_attribute("d", "M0.0,0.0h0L1000.0,1000.0")
    expect(loss).not_to_contain_text("log scale")

    (swept.work / "gate").write_text("")
    expect(loss.locator("header")).to_have_text("losslatest 0.5 best 0.01")
    expect(page.locator(".heading .badge")).to_have_text("Running")
    expect(loss.locator(".level")).to_have_text(["0.01", "0.1", "1"])
    expect(loss.locator(".gap")).to_have_attribute("title", re.compile("^nan at step 3"))
    assert loss.locator(".curve").get_attribute("d").count("M") == 2
    page.get_by_role("link", name="Linear").click()
    expect(loss.locator(".level")).to_have_text(["2", "4", "6", "8"])

    (swept.work / "gate").write_text("")
    expect(page.locator(".why .warning")).to_contain_text("The metric los never appeared in its output; did you mean")


def test_a_job_says_what_killed_it_and_what_ran(swept, visit):
    page = visit(swept, f"/jobs/{FAILED}")
    cause = region(page, "Cause")
    expect(cause.locator("p").first).to_have_text("No module named 'flash_attn' · It exited with code 1")
    expect(cause.locator("code")).to_have_text("ModuleNotFoundError: No module named 'flash_attn'")
    expect(cause).to_contain_text("Install it there")
    commit = swept.out("git", "rev-parse", "HEAD")[:12]
    for text in ("CommentLarger batches", f"Commit{commit} with uncommitted changes", re.compile(r"Program/\S+python")):
        expect(region(page, "Request")).to_contain_text(text)

    visit(swept, f"/jobs/{STOPPED}")
    expect(page.locator(".heading .badge")).to_have_text("Stopped early")
    expect(cause).to_contain_text("--stop-if loss=nan")

    visit(swept, "/history?sort=id")
    for job, text in ((BEST, "Finished.*loss=1e-6"), (FAILED, "No module named"), (STOPPED, "Stopped early")):
        expect(page.locator(f"tr[data-key='{job}']")).to_contain_text(re.compile(text))


def test_a_sweep_names_its_best_and_groups_its_failures(swept, visit):
    page = visit(swept, "/sweeps/1")
    expect(page.locator(".winner")).to_have_text(
        f"Best: job {BEST} with loss=1e-06 (lr=0.1 bs=32), the lowest last value"
    )
    expect(page.locator(".summary .badge")).to_have_text(["4 finished", "2 stopped early", "3 failed"])
    expect(region(page, "Failures").locator("b")).to_have_text(["3 failed: No module named 'flash_attn'"])
    expect(page.locator("tr", has=page.get_by_role("img", name="the best")).locator("td.id")).to_have_text(str(BEST))
    expect(region(page, "By lr").locator("tbody td:nth-child(2)")).to_have_text(["0.001", "1e-6", ""])
    expect(region(page, "By lr").get_by_role("img").last).to_have_accessible_name("2 stopped early, 1 failed")
    expect(page.get_by_role("button", name="Redo unsuccessful")).to_have_attribute("data-question", re.compile(" 3 "))

    squares = page.locator(".grid .square")
    expect(squares).to_have_text(["0.001", "0.002", "", "1e-6", "2e-6", "", "nan", "nan", ""])
    expect(page.locator(".grid .best")).to_have_accessible_name("Job 4, finished lr=0.1 bs=32, loss=1e-6, the best")
    expect(squares.nth(STOPPED - 1)).to_have_accessible_name("Job 7, stopped early lr=1 bs=32, loss=nan")
    keys = page.locator(".shades .key")
    expect(keys).to_have_text(["1e-6", "2e-6", "0.001", "0.002"])
    colours = "squares => squares.map(square => getComputedStyle(square).backgroundColor)"
    shown, explained = squares.evaluate_all(colours), keys.locator(".square").evaluate_all(colours)
    assert [shown[job - 1] for job in (4, 5, 1, 2)] == explained
    assert len(set(explained)) == 4


def test_a_sweeps_curves_are_laid_over_each_other(swept, visit):
    page = visit(swept, "/sweeps/1")
    curves = region(page, "Curves")
    expect(curves.get_by_role("img")).to_have_accessible_name("loss of 6 jobs, by step")
    expect(curves.locator(".axes")).to_contain_text("log scale · cut off above 10 · ✕ nan or inf")
    expect(curves.locator(".stop")).to_have_count(2)
    expect(curves.locator("li").first).to_have_text("★ Job 4lr=0.1 bs=321e-6")
    page.get_by_label("metric").select_option("acc")
    expect(curves.get_by_role("img")).to_have_accessible_name("acc of 6 jobs, by step")
    assert page.url.endswith("?metric=acc")
    expect(page.locator(".winner")).to_contain_text("loss=1e-06")
    expect(visit(swept, "/sweeps/1?metric=nothing").get_by_label("metric")).to_have_value("loss")


def test_a_large_sweep_fetches_few_curves_and_the_ended_ones_once(queue, visit):
    tasks = [{"parameters": {"n": str(n)}} for n in range(1, 1201)]
    post(queue, "echo acc={n}; test {n} -le 60 || { echo acc=0; sleep 600; }", tasks, gpus=1, metric=["acc:max"])
    for job in (61, 62):
        queue.until_state(job, "Running")
    asked = curve_requests(visit.page)
    page = visit(queue, "/sweeps/1")
    expect(page.locator(".winner")).to_contain_text("so far: job 60 with acc=60 (n=60)")
    expect(region(page, "Curves")).to_contain_text("40 of 1,200 jobs")
    for job in (61, 62):
        expect(page.locator(f".field a[href='/ui/jobs/{job}'] title")).to_contain_text("running")
    with page.expect_request("**/jobs/metrics?*"):
        post(queue, hold=True)
    assert (len(asked[0]), sorted(asked[-1])) == (40, [61, 62])


def test_another_account_sees_less_and_no_error(swept, visit):
    token = swept.http("POST", "/tokens", {"user": "nobody"})[1]["token"]
    visit.page.set_extra_http_headers({"Authorization": f"Bearer {token}"})
    asked = curve_requests(visit.page)
    for path, text in (
        ("/sweeps/1", "3 failed: it exited with code 1"),
        ("/sweeps/1?metric=acc", "2 stopped early"),
        (f"/jobs/{FAILED}", "it exited with code 1"),
        (f"/jobs/{BEST}", "Job 4 finished"),
        ("/history", "It exited with code 1"),
    ):
        main = visit(swept, path).locator("main")
        expect(main).to_contain_text(text)
        expect(main).not_to_contain_text(re.compile("flash_attn|1e-6|Best"))
        expect(main.locator(".plot")).to_have_count(0)
    assert not asked


def test_odd_names_and_values_stay_text_and_fit_a_phone(swept, visit):
    values = {HTML: 1, "constructor": 0, "w" * 90: 1.7e308, "tiny": 5e-324, "never": float("nan")}
    lines = [values, values | {"w" * 90: -1.7e308, "tiny": 1e-323, "never": float("-inf")}]
    (swept.work / "lines").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    command = f"cat lines >> $GFLOW_METRICS; echo loss=1; echo 'ValueError: {HTML}'; exit {{code}}"
    tasks = [{"parameters": {"code": code, "a": HTML * 4}} for code in "01"]
    job = post(swept, command, tasks, metric=["loss"], comment=HTML)
    for each in (job, job + 1):
        swept.ended(each)
    visit.page.set_viewport_size({"width": 360, "height": 700})
    for path in (f"/sweeps/{job}", f"/sweeps/{job}?metric={HTML}", f"/jobs/{job + 1}"):
        page = visit(swept, path)
        expect(page.locator(".cause b")).to_contain_text(f"ValueError: {HTML}")
        expect(page.locator(".plot").first).to_be_visible()
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.locator(".metric b")).to_have_text(["loss", *values])
    assert not re.search("NaN|Infinity|undefined", region(page, "Metrics").inner_html())


def test_a_service_is_linked_once_it_listens_and_its_client_names_it(queue, visit):
    server = queue.submit("--serve", "python -m http.server -b 127.0.0.1 {port}")
    client = queue.submit("--hold", "--depends-on", f"ready:{server},after:{server}+10", "true")
    link = region(visit(queue, f"/jobs/{server}"), "Service").get_by_role("link")
    expect(link).to_be_visible()
    assert link.get_attribute("href") == f"http://localhost:{queue.job(server)['port']}/"
    expect(region(visit(queue, f"/jobs/{client}"), "Dependencies")).to_contain_text("must be ready")

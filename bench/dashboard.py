"""The dashboard with a long queue and a long history."""

from statistics import median

from playwright.sync_api import Browser

from bench.figures import duration, print_table, ratio, verdict
from bench.load import add_history, others_wait
from bench.queues import Ours, busy
from tests.support.browser import chromium

_TARGET_SECS = 1
_REPEATS = 5
_ENDED = "state=Finished,Failed,Timeout,Cancelled"
_VIEWS = {"Overview": ("", ".bar"), "Queue": ("/queue", "td.id"), "History": ("/history", "td.id, .empty")}
_ROUTES = {
    "Counts": "summary",
    "Timeline of 12 hours": "timeline",
    "Timeline of 7 days": "timeline?back=302400&ahead=302400",
    "Queue": "jobs?sort=queue",
    "Queue of the user who has all its jobs": "jobs?sort=queue&user=u1",
    "History": f"jobs?{_ENDED}&sort=ended&order=desc",
    "History of one user": f"jobs?{_ENDED}&sort=ended&order=desc&user=u3",
    "History, sorted by run time": f"jobs?{_ENDED}&sort=runtime&order=desc",
    "History, searched for a name that is not there": f"jobs?{_ENDED}&sort=ended&order=desc&search=missing",
    "The sweep that the queued jobs form": "sweeps/{last}",
}
# By the page's own clock, which begins with the navigation.
_UNTIL_PAINTED = """selector => new Promise(resolve => {
    const look = () => document.querySelector(selector) && requestAnimationFrame(
        () => setTimeout(() => resolve(performance.now() / 1000)));
    look() || new MutationObserver(look).observe(document, {childList: true, subtree: true});
})"""


def _opening_secs(browser: Browser, queue: Ours, path: str, selector: str) -> float:
    """With an empty cache each time."""
    samples = []
    for _ in range(_REPEATS):
        with browser.new_page(viewport={"width": 1920, "height": 1080}) as page:
            page.goto(f"http://localhost:{queue.lab.port}/ui{path}", wait_until="commit")
            samples.append(page.evaluate(_UNTIL_PAINTED, selector))
    return median(samples)


def _route_row(queue: Ours, what: str, path: str) -> tuple[str, str, str]:
    samples, wait = others_wait(queue, lambda: [queue.time_get(path) for _ in range(3)])
    return what, duration(median(samples)), duration(wait)


def run(quick: bool) -> None:
    queued, ended = (5000, 20_000) if quick else (100_000, 1_000_000)
    with chromium() as browser, busy(Ours) as queue:
        empty = [_opening_secs(browser, queue, *view) for view in _VIEWS.values()]
        add_history(queue, ended)
        queue.time(*queue.submit, "--time", "1h", "--param", "a=1:100", "--param", f"b=1:{queued // 100}", "true")
        queue.expect(last := 1 + ended + queued, "Queued")
        full = [_opening_secs(browser, queue, *view) for view in _VIEWS.values()]
        print_table(
            ["Opening", "One job", f"{queued:,} queued, {ended:,} ended", "Ratio", "Target"],
            (
                (name, duration(base), duration(secs), ratio(secs, base), verdict("under 1 s", secs < _TARGET_SECS))
                for name, base, secs in zip(_VIEWS, empty, full, strict=True)
            ),
        )
        print()
        rows = [_route_row(queue, what, f"/dashboard/{path.format(last=last)}") for what, path in _ROUTES.items()]
        print_table(["Request", "Takes", "Others wait at most"], rows)

"""What notifications cost the daemon."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import psutil

from bench.figures import duration, print_table, ratio
from tests.support.lab import Lab
from tests.support.receivers import HANG, MailServer, Receiver

_WEBHOOKS = {"none": None, "one that answers, and mail": 200, "one that hangs, and mail": HANG}


def _costs(answer: int | str | None, many: int, few: int) -> list[tuple[float, float]]:
    """The wall time and the daemon's processor time of each piece of work."""
    with ExitStack() as stack:
        lab = stack.enter_context(closing(Lab(stack.enter_context(tempfile.TemporaryDirectory()))))
        receiver, mail = stack.enter_context(closing(Receiver(answer))), stack.enter_context(closing(MailServer()))
        lab.start(
            f"[notifications]\nenabled = {'true' if answer else 'false'}\n"
            f'[[notifications.webhooks]]\nurl = "{receiver.url}"\n'
            f'[[notifications.emails]]\nsmtp_url = "smtp://127.0.0.1:{mail.port}"\nfrom = "queue@example.org"\n'
        )
        daemon = psutil.Process(lab.pid)

        def cost(work: Callable[[], object]) -> tuple[float, float]:
            began, used = time.perf_counter(), sum(daemon.cpu_times()[:2])
            work()
            return time.perf_counter() - began, sum(daemon.cpu_times()[:2]) - used

        submit = ("gbatch", "--notify-email", "u1@example.org", "--array")
        return [
            cost(lambda: lab.run(*submit, f"1-{few}%1", "--wait", "true")),
            cost(lambda: lab.run(*submit, f"1-{many}", "--hold", "true")),
            cost(lambda: lab.run("gcancel", "sweep:@")),
        ]


def run(quick: bool) -> None:
    many, few = (10_000, 100) if quick else (100_000, 500)
    costs = {name: _costs(answer, many, few) for name, answer in _WEBHOOKS.items()}
    print_table(
        ["Work", "Webhook for every event", "Takes", "/ none", "Daemon's CPU", "/ none"],
        [
            [work, name, duration(wall), ratio(wall, base[0]), duration(cpu), ratio(cpu, base[1])]
            for column, work in enumerate([f"Run {few} jobs in series", f"Submit {many:,}", f"Cancel {many:,}"])
            for base in [costs["none"][column]]
            for name, (wall, cpu) in ((name, each[column]) for name, each in costs.items())
        ],
    )

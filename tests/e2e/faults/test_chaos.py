"""The short form of `make chaos`, and proof that each of its checks can fail."""

import asyncio
import copy
import os
import shutil
import subprocess
from itertools import pairwise

import pytest

from chaos import checks
from chaos.run import Run
from chaos.stage import Stage, database_faults, lay_out, read_journal
from chaos.workload import Order
from gflow.store.database import Store
from tests.support.lab import until


def plain(seen):
    """A lone job that ran once on a GPU and succeeded: its order, the job, and its two lines."""
    for order in seen.orders:
        job, lines = seen.jobs[order.ids[0]], [line for line in seen.journal if line.mark == order.mark]
        if job["state"] == "Finished" and job["gpus"] and len(lines) == 2 and job["id"] not in seen.bereft:
            return order, job, lines
    raise AssertionError("no such job ran")


def _all_at_once(seen):
    seen.journal.sort(key=lambda line: line.kind)


def _in_reverse(seen):
    seen.journal.reverse()


def _never_ran(seen):
    for line in plain(seen)[2]:
        seen.journal.remove(line)


def _with_line(**changes):
    return lambda seen: seen.journal.append(plain(seen)[2][0]._replace(**changes))


FORGERIES = [
    ("none_lost", lambda seen: seen.jobs.pop(plain(seen)[1]["id"])),
    ("none_lost", lambda seen: plain(seen)[1].update(state="Cancelled")),
    ("none_lost", _never_ran),
    ("none_run_twice", _with_line()),
    ("none_submitted_twice", _with_line(job=10**6)),
    ("results_are_true", lambda seen: plain(seen)[1].update(exit_code=1)),
    ("metrics_are_true", lambda seen: [job.update(metrics={}) for job in seen.jobs.values()]),
    ("commands_ran_inside_their_jobs", lambda seen: seen.entered.append((1, "owner", "2 0"))),
    ("none_started_on_a_drained_card", lambda seen: seen.drained.append((plain(seen)[1]["gpu_ids"][0], 0, 1e18))),
    ("no_gpu_or_core_shared", _with_line(kind="clash")),
    ("no_gpu_or_core_shared", _with_line(value="-")),
    ("dependencies_came_first", _in_reverse),
    ("quotas_held", _all_at_once),
    ("run_as_their_owners", _with_line(uid=12345)),
    ("nothing_left_over", lambda seen: seen.left_over.append("a process")),
    ("database_is_sound", lambda seen: seen.database_faults.append("a page")),
    ("no_mishap", lambda seen: seen.mishaps.append("a traceback")),
]


def test_promises_hold_under_faults_and_each_check_notices_forged_evidence():
    stage = Stage()
    try:
        seen = asyncio.run(Run(stage, seed=1, jobs=200, kills=6).go())
        assert checks.breaches(seen) == {}
        stray = stage.spawn("owner", "sleep", "600")
        until(lambda: any(f"process {stray.pid}" in text for text in stage.left_over()), "a stray to be noticed")
    finally:
        stage.close()
    stray.wait()
    assert seen.tally["daemon kills"] == 6
    assert seen.tally["retries"]
    assert {name for name, _ in FORGERIES} == {check.__name__ for check in checks.CHECKS}
    for name, forge in FORGERIES:
        forge(forged := copy.deepcopy(seen))
        assert name in checks.breaches(forged)


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
def test_job_notices_another_on_its_gpu_even_if_only_a_stray_of_that_is_left(lab):
    lay_out(directory := lab.root / "chaos")

    def clashes(gpus, act="succeed", **fields):
        variables = dict.fromkeys(("GFLOW_JOB_ID", "GFLOW_ARRAY_TASK_ID", "GFLOW_ATTEMPT"), "1")
        words = Order("mark", "u1", act, fields=fields).words(directory)
        subprocess.run(words, env=lab.env | variables | {"GFLOW_GPU_IDS": gpus}, check=True)
        return [line.value for line, _ in pairwise(read_journal(directory)[-2:]) if line.kind == "clash"]

    assert clashes("0,1", "litter") == clashes("2", "litter", gpu_sharing_mode="Shared") == []
    assert clashes("3") == clashes("2", gpu_sharing_mode="Shared") == []
    assert clashes("1") == clashes("1", gpu_sharing_mode="Shared") == ["gpu-1"]
    assert clashes("2") == ["gpu-2"]


def test_database_check_notices_missing_rows_and_damage(tmp_path):
    Store(path := str(tmp_path / "gflow.db")).close()
    assert "of 1 jobs" in next(database_faults(path, 1))
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 4096, 4096)
    assert "of 1 jobs" not in next(database_faults(path, 1))

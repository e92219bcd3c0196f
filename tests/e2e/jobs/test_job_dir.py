"""A job's own directory, for its checkpoints and results."""

import subprocess
from pathlib import Path

COUNTS = 'echo run >> {job_dir}/runs; wc -l < "$GFLOW_JOB_DIR/runs"'


def test_it_is_kept_by_retries_and_restarts_and_by_a_redo_only_with_continue(queue):
    first = queue.submit("--max-retries", 1, f"{COUNTS}; false")
    queue.ended(first + 1)
    queue.run("gflowd", "restart")
    queue.run("gjob", "redo", "--continue", "--max-retries", 0, first + 1)
    queue.ended(first + 2)
    queue.run("gjob", "redo", "--hold", first + 2)
    assert "has not ended" in queue.refused("gjob", "redo", "--continue", first)
    queue.run("gjob", "release", first + 3)
    queue.ended(first + 3)
    assert [queue.log(first + later) for later in range(4)] == ["1\n", "2\n", "3\n", "1\n"]
    directory = Path(queue.job(first)["job_dir"])
    assert (directory.parent, directory.name[:2]) == (queue.work / "gflow-jobs", "1-")
    assert f"JobDir={directory}\n" in queue.out("gjob", "show", first + 2)


def test_it_is_made_only_for_a_job_that_names_it(queue):
    job = queue.submit("echo $GFLOW_JOB_DIR")
    assert queue.output(job) == f"{queue.job(job)['job_dir']}\n"
    assert queue.output(queue.submit("--param", "job_dir=mine", "echo", "{job_dir}")) == "mine\n"
    assert not (queue.work / "gflow-jobs").exists()
    (odd := queue.work / "it's $odd").mkdir()
    (odd / "job.sh").write_text('test -d "$1" && echo "$1"')
    job = queue.submit("--output", "{job_dir}/log", "job.sh", "{job_dir}", cwd=odd)
    directory = queue.ended(job)["job_dir"]
    assert Path(directory, "log").read_text() == queue.out("gjob", "log", job) == f"{directory}\n"


def test_under_a_snapshot_it_is_in_the_live_tree_and_later_snapshots_do_not_copy_it(queue):
    subprocess.run(["git", "init", "-q", queue.work], check=True)
    saves = 'mkdir -p "$GFLOW_JOB_DIR"; echo weights > "$GFLOW_JOB_DIR/model"'
    directory = Path(queue.ended(first := queue.submit("--snapshot", saves))["job_dir"])
    assert (directory.parent, (directory / "model").read_text()) == (queue.work / "gflow-jobs", "weights\n")
    assert queue.output(second := queue.submit("--snapshot", "test -L gflow-jobs")) == ""
    assert queue.job(second)["snapshot"]["dirty"] is False
    queue.run("gjob", "fetch", first, "--into", queue.root / "fetched")
    assert (queue.root / "fetched" / "gflow-jobs" / directory.name / "model").read_text() == "weights\n"
    queue.output(queue.submit("touch {job_dir}/model"))
    assert queue.out("git", "status", "--porcelain") == ""

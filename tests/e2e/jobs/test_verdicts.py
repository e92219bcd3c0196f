"""The run that is called best is the best, or none is."""

import csv
import json
import sys

import pytest

from tests.support.lab import until

WAIT = "until [ -e go ]; do sleep 0.02; done"


def sweep(lab, *options, code=0):
    lab.run("gbatch", "--wait", *options, code=code)


def best(lab, *options):
    return int(lab.out("gjob", "sweep", 1, "--best", *options))


def test_the_direction_is_known_or_asked_for_and_can_be_given_afterwards(queue):
    sweep(queue, "--metric", "score,accuracy", "--param", "x=0.7,0.9", "echo score={x} accuracy={x}")
    shown = queue.out("gjob", "sweep", 1)
    assert ("Best:" in shown, "The lowest is 0.7 (job 1), and the highest 0.9 (job 2)" in shown) == (False, True)
    assert "'score:min' or 'score:max'" in queue.refused("gjob", "sweep", 1, "--best")
    assert "'score:min' or" in queue.refused("gbatch", "--metric", "score", "--early-stop", "median", "true")
    assert "Best: job 2 with accuracy=0.9 (x=0.9), the highest" in queue.out("gjob", "sweep", 1, "-m", "accuracy")
    assert best(queue, "--metric", "score:min") == 1
    queue.run("gjob", "update", "sweep:1", "--metric", "score:max")
    queue.run("gflowd", "restart")
    assert (best(queue), "best: job 2" in queue.out("gqueue", "--summary")) == (2, True)


def test_a_diverged_run_ranks_last_and_a_sweep_of_them_fails(queue):
    trainer = """echo "{'loss': '3', 'grad_norm': 'inf'}"; echo "{'loss': '{loss}', 'grad_norm': '{norm}'}" """
    (queue.work / "runs.csv").write_text("loss,norm\n0,nan\n0.5,1.2\n")
    sweep(queue, "--metric", "loss", "--param-file", "runs.csv", trainer)
    assert (best(queue), "Diverged" in queue.out("gjob", "sweep", 1)) == (2, True)
    assert queue.ended(queue.submit("-d", "sweep:1", "true"))["state"] == "Finished"
    assert queue.ended(queue.submit("-d", "1", "true"))["state"] == "Cancelled"

    first = queue.submit("--metric", "loss", "--param", "loss=0,nan", "--param", "norm=nan", f"{WAIT}; {trainer}")
    deploy = queue.submit("-d", f"sweep:{first}", "true")
    (queue.work / "go").touch()
    assert "No run is sound" in queue.run("gjob", "wait", f"sweep:{first}", code=1).stderr
    for job in (deploy, queue.submit("-d", f"sweep:{first}", "true")):
        assert "every run diverged" in queue.ended(job)["detail"]
    stopped = queue.submit("--stop-if", "loss=nan", "--param", "loss=0", "--param", "norm=nan", f"{trainer}; sleep 600")
    assert queue.ended(stopped)["stopped_early"]


def test_best_waits_for_unfinished_runs(queue):
    queue.submit("--metric", "loss", "--param", "x=2,1", f"[ {{x}} = 2 ] || {WAIT}; echo loss={{x}}")
    queue.ended(1)
    assert "1 run is unfinished" in queue.refused("gjob", "sweep", 1, "--best")
    assert (best(queue, "--so-far"), "Best so far: job 1" in queue.out("gjob", "sweep", 1)) == (1, True)


def test_seeds_are_averaged_and_the_best_value_is_shown_beside_the_last(queue):
    losses = {"a1": 0.2, "a2": 0.6, "a3": 0.7, "b1": 0.3, "b2": 0.31, "b3": 0.29}
    for name, loss in losses.items():
        (queue.work / name).write_text(f"step 1 loss={0.1 if name < 'b' else 1}\nstep 2 loss={loss}\n")
    sweep(queue, "--metric", "loss", "--param", "lr=a,b", "--param", "seed=1:3", "cat {lr}{seed}")
    shown = queue.out("gjob", "sweep", 1)
    assert ["b", "0.3", "±0.01", "3", "6"] in map(str.split, shown.splitlines())
    assert ("Best: job 6" in shown, "within the noise" in shown, "--by best" in shown) == (True, True, True)
    row = next(csv.DictReader(queue.out("gjob", "sweep", 1, "-o", "csv").splitlines()))
    assert (row["loss"], row["loss_best"], row["loss_best_step"]) == ("0.2", "0.1", "1")
    assert best(queue, "--by", "best") == 1
    queue.run("gjob", "update", "sweep:1", "--rank-by", "best")
    assert json.loads(queue.out("gjob", "sweep", 1, "-o", "json"))["best"] == 1


def test_files_outrank_the_console_while_the_job_runs_and_are_read_as_their_owner(server):
    server.start()
    writes = "printf 'step,val/loss\\n7,{x}\\n' > %s; echo val_loss=9"
    for options, path in (((), "{job_dir}/m.csv"), (("--metric-file", "m{x}.csv"), "m{x}.csv")):
        command = f"{writes % path}; {WAIT}"
        job = server.submit("--metric", "val_loss", *options, "--param", "x=0.25", command, user="owner")
        until(lambda: server.job(job)["metrics"].get("val_loss", {}).get("last") == 0.25, "the file's value")  # noqa: B023
    secret = server.write("other", "m.csv", "step,val_loss\n1,123\n")
    job = server.submit("--metric", "val_loss", "--metric-file", secret, "true", user="owner")
    server.run("gjob", "wait", job)
    assert server.job(job)["metrics"] == {}
    assert "same file" in server.refused("gbatch", "--metric-file", "m.csv", "--param", "x=1,2", "echo {x}")


def test_a_pattern_is_read_and_a_slow_one_stalls_nothing(queue):
    sweep(queue, "--metric-pattern", r"wins:max=game (?P<step>\d+): we won (\d+)", "echo game 4: we won 3, they 1")
    assert queue.get("/jobs/metrics?ids=1")[0]["curves"] == {"wins": [[4, 3]]}
    assert "brackets" in queue.refused("gbatch", "--metric-pattern", r"wins=\d+", "true", code=None)
    slow = queue.submit("--metric-pattern", "x=(a+)+(b)", "echo " + "a" * 60)
    assert queue.output(queue.submit("echo served")) == "served\n"
    queue.run("gjob", "wait", slow)
    assert "takes too long" in queue.out("gjob", "show", slow)


def test_a_forgotten_metric_is_read_afterwards(queue):
    command = "echo epoch 1 val_loss={x}; printf 'epoch,f1\\n1,{x}\\n' > {job_dir}/m.csv"
    sweep(queue, "--param", "x=0.5,0.25", command)
    assert (best(queue, "--metric", "val_loss"), best(queue, "--metric", "f1")) == (2, 1)
    assert "did you mean val_loss?" in queue.refused("gjob", "sweep", 1, "--best", "--metric", "val_los")
    (queue.state / "logs" / "1.log").unlink()
    assert "1,val_loss,1,0.5" in queue.out("gjob", "metrics", 1, "-m", "val_loss", "-o", "csv")
    running = queue.submit(f"echo loss=3; {WAIT}")
    queue.until_logged(running, "loss")
    assert f"{running},loss,1,3" in queue.out("gjob", "metrics", running, "-m", "loss", "-o", "csv")


@pytest.mark.parametrize("where", ["", "| sed 's/loss=\\(.*\\)/{\"loss\": \\1}/' >>$GFLOW_METRICS"])
def test_a_restart_while_an_ended_jobs_output_is_read_drops_nothing(queue, where):
    job = queue.submit("--metric", "loss", f"(yes loss=9 | head -n 400000; echo loss=0.5) {where}")
    queue.ended(job)
    queue.kill_daemon()
    queue.run("gflowd", "start")
    assert "loss=0.5" in queue.out("gjob", "sweep", job)
    until(lambda: not list(queue.state.glob("logs/*.metrics")), "the kept file to go")


def test_a_mistyped_parameter_is_refused_but_other_braces_are_not(queue):
    assert "{learning_rate}" in queue.refused("gbatch", "--param", "lr=1,2", "echo", "{learning_rate}")
    for command in (
        "awk '{print}' /dev/null",
        "echo ${HOME}",
        "echo {lr} {other}",
        "python -c 'x = 1; print(f\"{x}\")'",
    ):
        queue.submit("--hold", "--param", "lr=1", command)


def test_runs_that_share_a_file_or_differ_in_their_code_are_warned_of(queue):
    program = f"import os; log = open('shared.log', 'w'); os.system({WAIT!r})"
    (queue.work / "train.py").write_text(program)
    queue.submit("--param", "x=1,2,3", "--max-concurrent", 2, sys.executable, "train.py", "{x}")
    until(lambda: "both wrote to" in queue.run("gjob", "sweep", 1).stderr, "the warning")
    (queue.work / "train.py").write_text("print('changed')")
    (queue.work / "go").touch()
    queue.run("gjob", "wait", "sweep:1")
    assert "Jobs 1 and 3 ran different code, as train.py changed" in queue.run("gjob", "sweep", 1).stderr

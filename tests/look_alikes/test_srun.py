import signal

from tests.support.lab import until
from tests.support.look_alikes import WAIT, variables_in
from tests.support.screen import Screen

LISTENER = """
cat > listener.py <<'END'
import os, signal
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, frame: os.write(1, f"task {signal.Signals(number).name}\\n".encode()))
os.write(1, b"ready\\n")
while True:
    signal.pause()
END
"""


def test_ranks_get_their_share(node):
    show = "sh -c 'echo $SLURM_STEP_ID $SLURM_PROCID/$SLURM_NTASKS gpu=$CUDA_VISIBLE_DEVICES omp=$OMP_NUM_THREADS'"
    script = f"srun {show} | sort; srun -n1 -c4 -G2 {show}; srun -n4 -c1 --ntasks-per-gpu=2 -G2 {show} | sort"
    script += f"; srun --gpu-bind=none {show} | sort"
    assert node.result("-n2", "-c2", "--gpus-per-task=1", script=script).splitlines() == [
        "0 0/2 gpu=0 omp=2", "0 1/2 gpu=1 omp=2",
        "1 0/1 gpu=0,1 omp=4",
        "2 0/4 gpu=0 omp=1", "2 1/4 gpu=0 omp=1", "2 2/4 gpu=1 omp=1", "2 3/4 gpu=1 omp=1",
        "3 0/2 gpu=0,1 omp=2", "3 1/2 gpu=0,1 omp=2",
    ]  # fmt: skip


def test_the_job_is_found_from_its_id_alone_and_without_the_daemon(own_node):
    node = own_node.start()
    kept = "SLURM_JOB_ID=$SLURM_JOB_ID XDG_DATA_HOME=$XDG_DATA_HOME"  # the latter keeps its files in the lab
    script = f'{WAIT}\nenv -i {kept} "$(command -v srun)" /usr/bin/env > found; touch done'
    job_id = node.sbatch("-n2", "-G2", "-J", "mine", script=f"echo up; {script}")
    node.until_printed(job_id, "up")
    node.kill_daemon()
    node.unblock(job_id)
    until((node.work / "done").exists)
    text = (node.work / "found").read_text()
    assert text.count("SLURM_PROCID=") == 2
    assert variables_in(text)["SLURM_JOB_NAME"] == "mine"
    assert "\nCUDA_VISIBLE_DEVICES=0,1\n" in text
    assert "is not in that job" in node.refused("srun", "true", env={"SLURM_JOB_ID": str(job_id)})


def test_streams(node):
    script = """
echo old | tee kept-0 > emptied
srun -o 'deep/%J/%2t' -e deep/err sh -c 'echo out $SLURM_PROCID; echo err >&2'
srun -n1 -o kept-%t echo new
srun --open-mode=truncate -o emptied echo new
echo 'echo script' | srun -n1 sh -s
head -c 3000000 /dev/zero | srun sh -c '[ $SLURM_PROCID = 1 ] && until [ -e read ]; do sleep .05; done; wc -c; :>read'
echo only | srun -i 1 -l cat
srun -l sh -c 'printf "a\\nb"; echo c >&2' 2>labelled-errors | sort
srun -l yes 2>/dev/null | head -1 | cut -c4-
"""
    job_id = node.sbatch("-n2", "--open-mode=append", script=script)
    node.ended(job_id)
    assert node.printed(job_id).splitlines() == [
        "script", "3000000", "3000000", "1: only", "0: a", "0: b", "1: a", "1: b", "y",
    ]  # fmt: skip
    expected = {
        f"deep/{job_id}.0/00": "out 0\n", f"deep/{job_id}.0/01": "out 1\n", "deep/err": "err\nerr\n",
        "kept-0": "old\nnew\n", "emptied": "new\nnew\n",
    }  # fmt: skip
    assert {name: (node.work / name).read_text() for name in expected} == expected
    assert sorted((node.work / "labelled-errors").read_text().splitlines()) == ["0: c", "1: c"]


def test_exit_codes(node):
    script = """
exec 2>errors
srun sh -c 'exit $((SLURM_PROCID + 2))'; echo $?
srun sh -c '[ $SLURM_PROCID = 0 ] && exit 3; kill -9 $$'; echo $?
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 600'; echo $?
srun no-such-program; echo $?
srun -G1 true; echo $?
srun -n1 sh -c 'touch up; sleep 600' & until [ -e up ]; do sleep 0.02; done; kill $!; wait $!; echo $?
"""
    assert node.result("-n2", script=script).split() == ["3", "137", "143", "2", "1", "143"]
    errors = (node.work / "errors").read_text()
    for text in ("task 1: Exited with exit code 3", "task 1: Killed", "no-such-program", "and the job has 0"):
        assert text in errors


def test_steps_side_by_side_get_different_gpus_and_take_turns(node):
    task = f"sh -c 'echo has $CUDA_VISIBLE_DEVICES; {WAIT}'"
    job_id = node.sbatch("-G2", script=f"for step in 1 2 3; do srun -G1 {task} & done; srun echo free; wait")
    node.until_printed(job_id, "waiting for other steps")
    node.until_printed(job_id, "free")
    node.until_printed(job_id, "has ", times=2)
    assert sorted(line for line in node.printed(job_id).splitlines() if line.startswith("has")) == ["has 0", "has 1"]
    node.unblock(job_id)
    assert node.ended(job_id)["state"] == "Finished"
    assert node.printed(job_id).count("has ") == 3


def test_exact_steps_take_turns_at_the_cpus(node):
    task = "sh -c 'mkdir busy && sleep 0.1 && rmdir busy && echo alone'"
    output = node.result("-c2", script=f"for step in 1 2 3; do srun -n1 -c2 --exact {task} & done; wait")
    assert output.count("alone") == 3


def test_under_a_root_daemon_steps_run_as_their_owner_and_are_signalled(server):
    server.start()
    directory = server.root / "look-alikes"
    server.run("gflow", "slurm", "install", directory, umask=0o022)
    mine = {"user": "owner", "env": {"PATH": f"{directory}:{server.env['PATH']}"}}
    script = f"#!/bin/sh\n{LISTENER}\nsrun -n1 id -un\nsrun -n1 printenv SLURM_STEP_ID\nsrun python listener.py"
    assert server.out("sbatch", "--parsable", "-n2", input=script, **mine) == "1\n"
    output = server.home("owner") / "slurm-1.out"
    until(lambda: output.exists() and output.read_text().count("ready") == 2)
    assert "only its owner" in server.refused(directory / "scancel", 1, user="other")
    server.run("scancel", "-s", "USR1", 1, **mine)
    until(lambda: output.read_text().count("task SIGUSR1") == 2)
    assert output.read_text().startswith("owner\n1\n")


def test_signals_reach_the_tasks_or_the_batch_shell_and_each_only_once(node):
    script = f"""{LISTENER}
trap 'echo shell USR1' USR1
trap 'echo shell USR2; kill -USR2 $!' USR2
srun python listener.py &
while :; do wait; done
"""
    job_id = node.sbatch("-n2", "-t", "10", "--signal=USR1@120", script=script)
    node.until_printed(job_id, "ready", times=2)
    steps = [
        (("gjob", "update", job_id, "--time", "121s"), "task SIGUSR1", 2),
        (("scancel", job_id, "--signal", "SIGUSR1"), "task SIGUSR1", 4),
        (("scancel", "-b", "-s", "USR2", job_id), "task SIGUSR2", 2),
        (("scancel", "-f", "-s", "10", job_id), "task SIGUSR1", 6),
    ]
    for command, text, times in steps:
        node.run(*command)
        node.until_printed(job_id, text, times)
    node.until_printed(job_id, "shell USR1")
    node.run("scancel", job_id)
    assert node.ended(job_id)["state"] == "Cancelled"
    counts = {"task SIGUSR1": 6, "task SIGUSR2": 2, "shell USR1": 1, "shell USR2": 1}
    assert {text: node.printed(job_id).count(text) for text in counts} == counts


def test_a_signal_for_the_batch_shell_reaches_the_tasks_of_an_srun_that_replaced_it(node):
    job_id = node.sbatch(script=f"{LISTENER}\nexec srun python listener.py")
    node.until_printed(job_id, "ready")
    node.run("scancel", "-bs", "USR1", job_id)
    node.until_printed(job_id, "task SIGUSR1")


def test_outside_a_job_it_queues_and_blocks(node):
    blocker = node.blocker("-g2")
    show = "read word; echo $word $SLURM_JOB_NAME $SLURM_NTASKS $CUDA_VISIBLE_DEVICES; exit 5"
    with node.spawn("srun", "-n2", "--gpus-per-task=1", "-l", "sh", "-c", show, stdin=-1) as process:
        assert process.stderr.readline().startswith(f"srun: Job {blocker + 1} waits")
        node.unblock(blocker)
        output = process.communicate("hello\n")[0]
    assert (sorted(output.splitlines()), process.returncode) == (["0: hello sh 2 0", "1: hello sh 2 1"], 5)
    assert node.out("sacct", "-nPj", blocker + 1, "-o", "State,ExitCode") == "FAILED|5:0\n"

    with node.spawn("srun", "sh", "-c", "echo up; exec sleep 600") as process:
        assert process.stdout.readline() == "up\n"
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert "only inside a running job" in node.refused("srun", "--jobid", blocker, "true")


def test_a_shell_with_a_gpu(node):
    screen = Screen(node, "srun", "--gres=gpu:1", "--pty", "bash", "--norc")
    screen.type("echo gpu=$CUDA_VISIBLE_DEVICES name=$SLURM_JOB_NAME; sh -c 'echo a$0; exec sleep 60' sleep\n")
    screen.expect("gpu=0 name=bash")
    screen.expect("asleep")
    screen.type("\x03")
    screen.expect("^C")
    screen.type("echo code=$?; exit 4\n")
    assert screen.finish() == 4
    assert "code=130" in screen.text

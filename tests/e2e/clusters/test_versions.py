"""Later versions of Slurm, as wrappers around the real one; and the command that tries a cluster."""

import json
import sys

from tests.support.clusters import cluster_table, send, shim, slurm_id
from tests.support.lab import until
from tests.support.slurm_versions import VERSIONS, imitate


def test_each_version_runs_a_job_and_tells_how_one_without_a_record_ended(lab, slurm):
    lab.start(cluster_table(lab, slurm))
    for version in VERSIONS:
        imitate(lab, version)
        killed = send(lab, "kill -KILL 0")  # the batch script too, so only squeue knows
        steps = [line.split(maxsplit=2) for line in lab.out("gctl", "cluster", "test", "hpc").splitlines()]
        passed = {step: detail for step, verdict, detail in steps if verdict == "ok"}
        assert " ".join(passed) == "login version queue state_dir submit start end log variables metrics"
        assert (passed["version"], steps[-1]) == (f"slurm {version}.1", ["Cluster", "hpc", "works."])
        assert lab.until_state(killed, "Failed")["signal"] == 9, version


def test_the_test_names_the_step_that_fails_and_leaves_no_job(lab, slurm):
    lab.start(cluster_table(lab, slurm))

    def failed_step(*options):
        return lab.run("gctl", "cluster", "test", "hpc", *options, code=1).stdout.splitlines()[-1]

    assert "Unknown cluster 'other'; use hpc" in lab.refused("gctl", "cluster", "test", "other")
    assert "with units" in lab.refused("gctl", "cluster", "test", "hpc", "--timeout", "5")
    assert failed_step("--gpus", 5).split()[:2] == ["submit", "FAILED"]
    slurm.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    assert failed_step("--timeout", "2s").split()[:2] == ["start", "FAILED"]
    lab.until_state(2, "Cancelled")
    shim(lab, "squeue", "echo 'no answer' >&2; exit 1")
    assert failed_step().split() == ["queue", "FAILED", "no", "answer"]


def test_the_job_has_its_variables_and_sbatch_has_none_of_them(lab, slurm):
    lab.start(cluster_table(lab, slurm, setup="greet"), env={"DAEMONS_OWN": "x", "CUDA_VISIBLE_DEVICES": "7"})
    shim(lab, "sbatch", f'env -0 >{lab.root}/variables; echo "$@" >{lab.root}/words; tee {lab.root}/script | real')
    (lab.work / "hook").write_text(f'echo "$0" >>{lab.root}/hooked\n')
    own = {"SECRET": "s3cret\n'$(x)' é=", "EMPTY": "", "BASH_ENV": str(lab.work / "hook")}
    own |= {"LD_LIBRARY_PATH": "/nowhere", "TMPDIR": str(lab.work / "new")}
    steering = {"SLURM_CONF": "/nowhere", "SBATCH_PARTITION": "none", "BASH_FUNC_greet%%": "() { echo hello; }"}
    job_id = send(
        lab,
        "--gpus",
        1,
        sys.executable,
        "-c",
        "import json, os; print(json.dumps(dict(os.environ)))",
        env=own | steering,
    )
    greeting, listed = lab.output(job_id).splitlines()
    got = json.loads(listed)
    assert (greeting, {name: got[name] for name in own}, got["PATH"]) == ("hello", own, lab.env["PATH"])
    assert (got["CUDA_VISIBLE_DEVICES"], got["SLURM_CONF"]) == ("0", slurm.env["SLURM_CONF"])
    unwanted = ("DAEMONS_OWN", "GFLOW_VARIABLE_", "GFLOW_REAL_SLURM", "SLURM_TIME_FORMAT", "SBATCH_")
    assert not [name for name in got if name.startswith(unwanted)]
    sbatch_had = (lab.root / "variables").read_text().split("\0")
    assert not {f"{name}={value}" for name, value in (own | steering).items()} & set(sbatch_had)
    assert "s3cret" not in (lab.root / "words").read_text() + (lab.root / "script").read_text()
    assert "sbatch" not in (lab.root / "hooked").read_text()

    shim(lab, "sbatch", "arguments+=(--export=NIL); real")
    assert "its variables did not reach the node" in lab.until_state(send(lab, "true"), "Failed")["detail"]


def test_a_state_out_of_the_ordinary_is_shown(lab, slurm):
    lab.start(cluster_table(lab, slurm))
    running, waiting = send(lab, "--gpus", 8, "--nodes", 2, "sleep 600"), send(lab, "--gpus", 1, "true")
    lab.until_state(running, "Running")
    shim(lab, "squeue", "real | sed 's/|RUNNING|/|EXPEDITING|/; s/|PENDING|/|REVOKED|/'")
    until(lambda: "Its state there is EXPEDITING" in lab.out("gjob", "why", running))
    until(lambda: "REVOKED" in lab.out("gqueue", "-j", waiting))
    assert "EXPEDITING" in lab.out("gjob", "show", running)
    shim(lab, "squeue", f"real | sed '/^{slurm_id(lab, waiting)}|/d'")
    assert "its last state was REVOKED" in lab.until_state(waiting, "Failed")["detail"]
    until(lambda: lab.job(running)["remote"]["reason"] is None)

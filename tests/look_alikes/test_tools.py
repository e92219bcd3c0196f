"""The real tools, unmodified. They come with the dependency group slurm-tools."""

import importlib.util
import sys
from textwrap import dedent

import pytest

from tests.support.lab import seconds

pytestmark = pytest.mark.skipif(
    not all(
        map(
            importlib.util.find_spec, ("submitit", "hydra", "dask_jobqueue", "parsl", "snakemake_executor_plugin_slurm")
        )
    ),
    reason="the dependency group slurm-tools is not installed",
)


@pytest.fixture
def new_jobs(node):
    """Lists the jobs of this test."""
    before = max((job["id"] for job in node.get("/jobs?order=desc&limit=1")), default=0)
    return lambda: node.get(f"/jobs?cursor={before}")


def run_python(node, text, *arguments):
    (node.work / "main.py").write_text(dedent(text))
    return node.out(sys.executable, "main.py", *arguments)


def test_submitit_maps_ten_calls_over_two_gpus(node, new_jobs):
    output = run_python(
        node,
        """
        import os, submitit

        def square(n):
            return n * n, submitit.JobEnvironment().array_task_id, os.environ["CUDA_VISIBLE_DEVICES"]

        executor = submitit.AutoExecutor(folder="logs/%j")
        executor.update_parameters(gpus_per_node=1, mem_gb=1, timeout_min=10, slurm_partition="dev", name="my job")
        print(executor.cluster)
        for job in executor.map_array(square, range(10)):
            print(job.job_id, *job.result())
        """,
    ).splitlines()
    jobs = new_jobs()
    assert output == ["slurm", *(f"{jobs[0]['id']}_{n} {n * n} {n} {jobs[n]['gpu_ids'][0]}" for n in range(10))]
    spans = [(seconds(job["started_at"]), seconds(node.ended(job["id"])["finished_at"])) for job in jobs]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 2


def test_submitit_ranks_failure_and_cancel(node, new_jobs):
    output = run_python(
        node,
        """
        import pathlib, time, submitit

        def rank():
            job = submitit.JobEnvironment()
            return job.global_rank, job.num_tasks

        def linger():
            pathlib.Path("started").touch()
            time.sleep(600)

        executor = submitit.AutoExecutor(folder="logs")
        failing, lingering = executor.submit(divmod, 1, 0), executor.submit(linger)
        executor.update_parameters(tasks_per_node=2)
        print(executor.submit(rank).results())
        print("ZeroDivisionError" in str(failing.exception()))
        while not pathlib.Path("started").exists():
            time.sleep(0.05)
        lingering.cancel()
        while not lingering.done(force_check=True):
            time.sleep(0.2)
        print(lingering.state)
        """,
    )
    assert output.splitlines() == ["[(0, 2), (1, 2)]", "True", "CANCELLED"]
    assert [node.ended(job["id"])["state"] for job in new_jobs()] == ["Failed", "Cancelled", "Finished"]


def test_submitit_checkpoints_and_requeues_on_its_warning(node, new_jobs):
    output = run_python(
        node,
        """
        import os, subprocess, time, submitit

        def set_limit(minutes):
            job = os.environ["SLURM_JOB_ID"]
            subprocess.run(["scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}"], check=True)

        class Training(submitit.helpers.Checkpointable):
            epochs = 0

            def __call__(self):
                self.epochs += 1
                if self.epochs == 1:
                    set_limit(2)  # so that the warning comes now that its handler is there
                    time.sleep(600)
                return self.epochs, os.environ["SLURM_RESTART_COUNT"]

            def checkpoint(self):
                set_limit(60)
                return super().checkpoint()

        executor = submitit.AutoExecutor(folder="logs")
        executor.update_parameters(timeout_min=60, slurm_signal_delay_s=119)
        print(*executor.submit(Training()).result())
        """,
    )
    (job,) = new_jobs()
    assert (output, job["restarts"], node.ended(job["id"])["state"]) == ("2 1\n", 1, "Finished")


def test_hydra_multirun(node, new_jobs):
    run_python(
        node,
        """
        import os, pathlib, hydra

        @hydra.main(version_base=None)
        def train(config):
            pathlib.Path(f"result-{config.lr}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])

        if __name__ == "__main__":
            train()
        """,
        *("--multirun", "+lr=1,2,3", "hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1"),
    )
    jobs = new_jobs()
    assert [(node.work / f"result-{lr}").read_text() for lr in (1, 2, 3)] == [str(job["gpu_ids"][0]) for job in jobs]
    assert len(list(node.work.glob(f"multirun/*/*/.submitit/{jobs[0]['id']}_?/*_0_log.out"))) == 3


def test_dask_scales_up_computes_and_scales_down(node, new_jobs):
    output = run_python(
        node,
        """
        import os, subprocess, time
        from dask.distributed import Client
        from dask_jobqueue import SLURMCluster

        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        worker = ["--host", "127.0.0.1", "--no-dashboard"]
        settings = {"cores": 1, "memory": "1GB", "nanny": False, "log_directory": "logs", "local_directory": "."}
        with SLURMCluster(**settings, scheduler_options=local, worker_extra_args=worker) as cluster:
            with Client(cluster) as client:
                cluster.scale(jobs=2)
                client.wait_for_workers(2, timeout=100)
                print(*sorted(client.run(os.getenv, "SLURM_JOB_ID").values(), key=int))
                print(client.submit(sum, client.map(abs, range(-10, 0))).result())
                cluster.scale(0)
                while subprocess.check_output(["squeue", "-h"]):
                    time.sleep(0.2)
        """,
    )
    first, second = new_jobs()
    assert output.splitlines() == [f"{first['id']} {second['id']}", "55"]
    assert {first["state"], second["state"]} <= {"Cancelled", "Finished"}


def test_parsl_runs_its_apps_in_a_block_and_gives_it_up(node, new_jobs):
    output = run_python(
        node,
        """
        import parsl
        from parsl.executors import HighThroughputExecutor
        from parsl.launchers import SrunLauncher
        from parsl.providers import SlurmProvider

        @parsl.python_app
        def where():
            import os
            return os.environ["SLURM_JOB_ID"], os.environ["CUDA_VISIBLE_DEVICES"]

        provider = SlurmProvider(
            exclusive=False, cores_per_node=1, scheduler_options="#SBATCH --gpus=1", launcher=SrunLauncher()
        )
        executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=1)
        with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
            print(*where().result())
        """,
    )
    (job,) = new_jobs()
    assert (output, job["gpus"], job["cpus"]) == (f"{job['id']} 0\n", 1, 1)
    assert node.ended(job["id"])["state"] in ("Cancelled", "Finished")


def snakemake(node, rules, code):
    (node.work / "Snakefile").write_text(dedent(rules))
    # Each poll that finds no job completed adds 10 s to the gap, so a shorter one makes it slower.
    polling = ("--slurm-init-seconds-before-status-checks=7",)
    command = ("snakemake", "--executor", "slurm", "--jobs", "2", "--scheduler", "greedy", "--latency-wait=1", *polling)
    return node.run(*command, code=code).stderr


def test_snakemake_runs_three_rules(node, new_jobs):
    rules = """
        rule report:
            input: "prepared", "trained"
            output: "report"
            shell: "cat {input} > {output}"
        rule prepare:
            output: "prepared"
            resources: runtime=5, slurm_account="vision"
            shell: "echo step $SLURM_STEP_ID > {output}"
        rule train:
            output: "trained"
            resources: gpu=2
            shell: "echo gpus $CUDA_VISIBLE_DEVICES > {output}"
        """
    snakemake(node, rules, code=0)
    assert (node.work / "report").read_text() == "step 0\ngpus 0,1\n"
    jobs = new_jobs()
    assert [job["state"] for job in jobs] == ["Finished"] * 3
    assert {(job["gpus"], job["project"]) for job in jobs} == {(0, "vision"), (2, None), (0, None)}


def test_snakemake_learns_of_a_failure(node, new_jobs):
    log = snakemake(node, 'rule broken:\n    output: "never"\n    shell: "exit 7"\n', code=1)
    (job,) = new_jobs()
    assert f"SLURM-job '{job['id']}' failed, SLURM status is: 'FAILED'" in log

"""What jobs do on their GPUs, and which GPUs they get, over the stand-in NVML."""

import itertools
import json

import pytest

from tests.support.lab import is_alive, until
from tests.support.nvml import Nvml


@pytest.fixture
def nvml(tmp_path):
    return Nvml(tmp_path / "nvml", gpus=4)


def start(lab, nvml, toml=""):
    lab.start(f"daemon.gpu_poll_interval_secs = 1\n{toml}", gpus=None, env=nvml.env)


def running(lab, *options):
    """A job, and the pid of a grandchild of its shepherd."""
    job = lab.submit(*options, "sleep 600 & echo $!; wait")
    return job, int(lab.until_logged(job, "\n"))


def test_use_is_recorded_and_each_fault_only_warns_for_as_long_as_it_lasts(lab, nvml):
    start(lab, nvml, "gpu_watch.idle_after_secs = 1")
    (busy, one), (idle, two) = running(lab, "-g1"), running(lab, "-g1")
    shared, three = running(lab, "-g1", "--shared", "--gpu-memory", "1G")
    nvml.gpu(0, compute={one: 3000}, load=80)
    nvml.gpu(2, compute={three: 2048}, load=50)
    nvml.gpu(3, compute={two: 500})
    until(lambda: len(lab.job(idle)["warnings"]) == 2 and lab.job(busy)["usage"]["gpu_load_percent"], "warnings")
    assert lab.job(idle)["warnings"][0].startswith("It has left GPU 1 idle for ")
    assert lab.job(idle)["warnings"][1] == "It uses GPU 3, which it was not given."
    assert lab.job(shared)["warnings"] == ["It uses 2G of GPU 2, above its --gpu-memory of 1G."]
    assert lab.job(busy)["warnings"] == []
    assert "which it was not given" in lab.out("gjob", "why", idle)
    assert "which it was not given" in lab.out("gqueue")
    assert "PeakGPUMemory=2.9G" in lab.out("gjob", "show", busy)
    waiting = lab.submit("-g1", "echo $CUDA_VISIBLE_DEVICES")
    assert f"GPU 3 is used without leave by job {idle}" in lab.job(waiting)["detail"]

    nvml.gpu(3, compute={})
    nvml.gpu(1, load=30)
    assert lab.output(waiting) == "3\n"
    until(lambda: not lab.job(idle)["warnings"], "the warnings to go")
    lab.run("gflowd", "restart")
    lab.run("gcancel", busy)
    usage = lab.ended(busy)["usage"]
    assert (usage["peak_gpu_memory_mb"], 0 < usage["gpu_load_percent"] <= 80) == (3000, True)
    [user] = json.loads(lab.out("gstats", "--by", "user", "-o", "json"))["groups"]
    assert 0 < user["used_gpu_hours"] < user["measured_gpu_hours"] <= user["total_gpu_hours"]


def test_cancel_ends_the_job_at_fault_and_never_a_process_outside_it(lab, nvml):
    start(lab, nvml, 'gpu_watch.on_wrong_gpu = "cancel"')
    (stray, pid), (innocent, _) = running(lab, "-g1"), running(lab, "-g1")
    outsider = lab.spawn("sleep", "600")
    nvml.gpu(1, compute={pid: 100, outsider.pid: 100})
    assert (
        lab.until_state(stray, "Cancelled")["detail"]
        == "it was cancelled because it uses GPU 1, which it was not given"
    )
    assert (lab.job(innocent)["state"], is_alive(outsider.pid), is_alive(pid)) == ("Running", True, False)


def test_topology_and_models_decide_which_gpus_a_job_gets(lab, nvml):
    for one, other in itertools.permutations(range(4), 2):
        nvml.gpu(one, **{f"level.{other}": 50, f"nvlink.{other}": 0 if {one, other} == {0, 2} else 5})
    nvml.gpu(3, name="NVIDIA A100-SXM4-80GB")
    start(lab, nvml, 'daemon.gpu_allocation_strategy = "topology"')
    given = [lab.output(lab.submit("-g", wanted, "echo $CUDA_VISIBLE_DEVICES")) for wanted in ("2", "1", "a100:1")]
    assert given == ["0,2\n", "1\n", "3\n"]
    assert "has 3 Stand-in 24GB, 1 NVIDIA A100-SXM4-80GB" in lab.refused("gbatch", "-g", "a10:1", "true")
    assert (lab.get("/info")["gpu_allocation_strategy"], lab.get("/info")["placement"]) == ("sequential", "topology")

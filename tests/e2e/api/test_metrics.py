"""/metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.lab import seconds
from tests.support.nvml import MEMORY_MB, NOT_SUPPORTED, Nvml


def scrape(lab):
    """Each sample's value, by its name followed by its labels' values."""
    families = text_string_to_metric_families(lab.get("/metrics"))
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_counters_gauges_and_histograms(queue):
    for command in ("true", "true", "false"):
        queue.ended(queue.submit(command))
    queue.http("POST", "/jobs", {"command": "sleep 60", "time_limit": [1, 0], "submitted_by": "u2"})
    queue.ended(4)
    queue.until_logged(queue.submit("-g2", "--preemptible", "echo up; sleep 60"), "up")
    first_start = queue.job(5)
    queue.until_state(queue.blocker("-g1", "-m", "100", "-p", "20"), "Running")
    queue.run("gcancel", queue.submit("--hold", "true"))
    queue.submit("--hold", "true"), queue.submit("--hold", "true")

    found, memory = scrape(queue), queue.get("/info")["memory_total_mb"]
    kinds = ("submitted", "finished", "failed", "cancelled", "timed_out", "preempted")
    assert [found[f"gflow_jobs_{kind}_total", "u1"] for kind in kinds] == [8, 2, 1, 1, 0, 1]
    assert [found[f"gflow_jobs_{kind}_total", "u2"] for kind in kinds] == [1, 0, 0, 0, 1, 0]
    gauges = {
        "jobs_queued": 1, "jobs_running": 1, "jobs_held": 2, "gpus_available": 1, "gpus_total": 2,
        "memory_available_mb": memory - 100, "memory_total_mb": memory, "gpu_utilization_ratio": 0.5,
        "memory_utilization_ratio": pytest.approx(100 / memory), "job_wait_seconds_count": 6,
    }  # fmt: skip
    assert {name: found[(f"gflow_{name}",)] for name in gauges} == gauges
    started = [first_start, *(job for job in queue.get("/jobs") if job["started_at"])]
    waited = sum(seconds(job["started_at"]) - seconds(job["submitted_at"]) for job in started)
    assert found[("gflow_job_wait_seconds_sum",)] == pytest.approx(waited, abs=1e-4)
    buckets = {key[1]: value for key, value in found.items() if key[0] == "gflow_scheduler_latency_seconds_bucket"}
    assert list(buckets) == ["0.001", "0.005", "0.01", "0.05", "0.1", "0.5", "1", "2", "5", "+Inf"]
    assert list(buckets.values()) == sorted(buckets.values())
    passes = found["gflow_scheduler_latency_seconds_count", "trigger_scheduling"]
    assert buckets["+Inf"] == passes >= found[("gflow_commit_seconds_count",)] >= 9
    assert found[("gflow_commit_seconds_sum",)] > 0


def test_a_users_name_cannot_forge_a_sample(queue):
    name = 'é\\"} 1\ngflow_gpus_total 99\n#'
    assert queue.http("POST", "/jobs", {"command": "true", "hold": True, "submitted_by": name})[0] == 201
    found = scrape(queue)
    assert (found["gflow_jobs_submitted_total", name], found[("gflow_gpus_total",)]) == (1, 2)


def test_gpu_load_is_given_where_the_driver_knows_it(lab):
    nvml = Nvml(lab.root / "nvml")
    nvml.gpu(0, load=37, memory=f"{MEMORY_MB} 512")
    nvml.gpu(1, load=NOT_SUPPORTED)
    found = scrape(lab.start(gpus=None, env=nvml.env))
    assert {key: value for key, value in found.items() if key[0].endswith(("_load_ratio", "_used_mb"))} == {
        ("gflow_gpu_load_ratio", "0"): 0.37,
        ("gflow_gpu_memory_used_mb", "0"): 512,
        ("gflow_gpu_memory_used_mb", "1"): 0,
    }

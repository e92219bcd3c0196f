import json
import os
import re

from tests.support.nvml import GPU_IS_LOST, MEMORY_MB, VERSION_MISMATCH, Nvml


def sections(lab):
    return [[re.split(r" {2,}", line.strip()) for line in part.splitlines()] for part in lab.out("ginfo").split("\n\n")]


def reserve(lab, user, *gpus):
    lab.run("gctl", "reserve", "create", "--user", user, *gpus, "--start", "now", "--duration", "2d30m")


def test_the_first_table_is_gflows(lab):
    lab.start(gpus=4)
    lab.until_state(lab.submit("-g", "2", "-n", "train", "sleep", "600"), "Running")
    assert lab.out("ginfo").splitlines() == [
        " PARTITION  GPUS  NODES  STATE      JOB(REASON)      ",
        " gpu        2     2,3    idle                        ",
        " gpu        2     0,1    allocated  1 (gjob-1-train) ",
        "",
        " GPU  MODEL     MEMORY  LOAD  HOLDER",
        " 0    declared  -       -     job 1 (gjob-1-train, u1)",
        " 1    declared  -       -     job 1 (gjob-1-train, u1)",
        " 2    declared  -       -     -",
        " 3    declared  -       -     -",
    ]
    assert json.loads(lab.out("ginfo", "-o", "JSON")) == lab.get("/info")
    assert "use table or json" in lab.refused("ginfo", "-o", "csv")


def test_only_a_free_gpu_is_idle(lab):
    nvml, outsider = Nvml(lab.root / "nvml", gpus=7), os.getpid()
    nvml.gpu(1, compute={outsider: 1536}, memory=f"{MEMORY_MB} 1536", load=87)
    nvml.gpu(2, compute=GPU_IS_LOST)
    nvml.gpu(6, compute={outsider: 100})
    lab.start(gpus=None, env=nvml.env)
    for claim, user in (("4G", "u1"), ("512M", "u2")):
        job = lab.submit("-g1", "--shared", "--gpu-memory", claim, "sleep", "600", env={"USER": user})
        assert lab.until_state(job, "Running")["gpu_ids"] == [0]
        lab.run("gctl", "set-gpus", "0-2")
    lab.run("gctl", "set-gpus", "0-2,4-6")
    lab.run("gctl", "gpu-process", "ignore", "--gpu", "6", "--pid", outsider)
    reserve(lab, "u\x1b2", "--gpu-spec", "4")

    summary, details = sections(lab)
    assert [row[1:] for row in summary[1:]] == [
        ["2", "5,6", "idle"],
        ["1", "0", "allocated", "1 (gjob-1), 2 (gjob-2) (shared)"],
        ["1", "1", "allocated", f"(unmanaged(pid={outsider}))"],
        ["1", "2", "down", "(nvml_query_failed)"],
        ["1", "3", "restricted", "(not_in_allowed_set)"],
        ["1", "4", "reserved", r"(reservation(id=1,user=u\x1b2))"],
    ]
    assert details[2][:4] == ["1", "Stand-in 24GB", "1.5G/24G", "87%"]
    assert [row[-1] for row in details[1:]] == [
        "job 1 (gjob-1, u1, shared, claims 4G); job 2 (gjob-2, u2, shared, claims 512M)",
        f"outside process (pid {outsider})",
        f"unreadable: {lab.get('/info')['gpus'][2]['fault']}",
        "restricted: not in the allowed set",
        r"reserved for u\x1b2 for another 2d (reservation 1)",
        "-",
        f"ignored process (pid {outsider})",
    ]


def test_holds_counts_and_draining(queue):
    queue.until_state(queue.submit("-g1", "sleep", "600"), "Running")
    wide = queue.submit("-g2", "true")
    summary, details = sections(queue)
    assert summary[2] == ["gpu", "1", "1", "held", "(held_for(job=2))"]
    assert details[2][-1] == "held for job 2"

    queue.run("gcancel", wide)
    reserve(queue, "u2", "--gpus", "1")
    summary, _, notes = sections(queue)
    assert summary[1] == ["gpu", "1", "1", "idle", "(reserved_by_count(u2=1))"]
    assert notes == [["Reserved by count: 1 GPU for u2 for another 2d (reservation 1)."]]

    queue.run("gctl", "drain")
    summary, _, notes = sections(queue)
    assert summary[2] == ["gpu", "1", "1", "drained", "(draining)"]
    assert notes[1] == ["The queue is draining: no job starts until gctl resume."]


def test_a_broken_driver_is_named(lab):
    nvml = Nvml(lab.root / "nvml")
    nvml.driver(init=VERSION_MISMATCH)
    lab.start(gpus=None, env=nvml.env)
    fault = lab.get("/info")["gpu_fault"]
    assert "mismatch" in fault.lower()
    assert lab.out("ginfo") == f"The GPUs cannot be read: {fault}. Jobs that need one wait; others run.\n"
    assert fault in lab.run("gctl", "show-gpus").stderr


def test_without_gpus_it_says_how_to_declare_some(lab):
    assert "Could not connect to gflowd server" in lab.refused("ginfo")
    lab.start(gpus=0)
    assert "resources.gpus" in lab.refused("ginfo", code=0)
    assert json.loads(lab.out("ginfo", "-o", "json"))["gpus"] == []

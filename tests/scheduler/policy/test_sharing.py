"""The order of jobs, quotas, groups, shared GPUs and the allowed set."""

import pytest

from gflow.model.errors import Invalid, NotFound
from gflow.model.gpus import ProcessOnGpu
from gflow.model.quotas import QuotaLimits, Quotas, Scope
from gflow.scheduler import events
from gflow.scheduler.events import Launch, RemoveQuota, SetQuota
from tests.support.core import DAY, HOUR, Core


def order_of_starts(core):
    order = []
    while core.running:
        core.exit(next(iter(core.running)))
        order += core.running
    return order


def test_order_is_priority_then_fair_share_then_time_bonus_then_id():
    core = Core(gpus=1)
    core.submit(gpus=1, user="heavy")
    core.advance(HOUR)
    specs = [
        {"user": "heavy", "time_limit": 60},
        {},
        {"time_limit": 3 * DAY},
        {"time_limit": DAY},
        {"time_limit": HOUR},
        {"user": "heavy", "priority": 11},
        {"priority": 9, "time_limit": 60},
    ]
    ids = [core.submit(gpus=1, **spec) for spec in specs]
    expected = [ids[at] for at in (5, 4, 2, 3, 1, 0, 6)]
    explainer = core.scheduler.explainer(core.now)
    assert [explainer.position(core.job(job_id)) for job_id in expected] == [1, 2, 3, 4, 5, 6, 7]
    assert order_of_starts(core) == expected


@pytest.mark.parametrize(("fair_share", "pause", "first"), [(True, 0, "b"), (True, 2 * DAY, "a"), (False, 0, "a")])
def test_usage_decays_survives_a_restart_and_can_be_switched_off(fair_share, pause, first):
    core = Core(gpus=1, half_life_secs=DAY, fair_share=fair_share)
    core.submit(gpus=1, user="a")
    core.advance(3 * HOUR)
    core.exit(1)
    core.advance(pause)
    core.restart()
    core.submit(gpus=1, user="b")
    core.advance(HOUR)
    core.submit(gpus=1, user="a")
    core.submit(gpus=1, user="b")
    core.exit(2)
    assert [core.job(job_id).spec.user for job_id in core.running] == [first]


def test_limits_resolve_field_by_field_and_one_name_can_be_unlimited():
    core = Core(quotas=Quotas(default_user=QuotaLimits(1, 2, 3), users={"a": QuotaLimits(max_running_gpus=20)}))
    core.do(SetQuota(Scope.DEFAULT_USER, "", QuotaLimits(max_running_gpus=5, max_queued_jobs=6)))
    core.do(SetQuota(Scope.USER, "a", QuotaLimits(max_running_jobs=7)))
    core.do(SetQuota(Scope.USER, "a", QuotaLimits(max_queued_jobs="unlimited")))
    core.restart()
    assert core.queue.quota_tracker.limits(Scope.USER, "a") == QuotaLimits(7, 20, "unlimited")
    assert core.queue.quota_tracker.limits(Scope.USER, "b") == QuotaLimits(1, 5, 6)
    assert len(core.submit(50, user="a")) == 50
    core.do(RemoveQuota(Scope.USER, "a"))
    assert core.queue.quota_tracker.limits(Scope.USER, "a") == QuotaLimits(1, 20, 6)
    with pytest.raises(NotFound, match="no matching quota override"):
        core.do(RemoveQuota(Scope.USER, "a"))


def test_running_quota_applies_to_each_user_and_project_and_raising_it_starts_jobs():
    core = Core(gpus=8, quotas=Quotas(default_user=QuotaLimits(max_running_gpus=2), projects={"p": QuotaLimits(3)}))
    a, b = (core.submit(3, gpus=1, user=user, project="p") for user in "ab")
    assert list(core.running) == [a[0], a[1], b[0]]
    assert "user 'a'" in core.wait(a[2]).cause
    assert "project 'p'" in core.wait(b[1]).cause
    assert core.state(core.submit(user="a")) == "Running"
    core.do(SetQuota(Scope.PROJECT, "p", QuotaLimits("unlimited")))
    assert core.effects == [Launch(b[1], (3,))]


def test_queue_quota_counts_the_submission_itself_and_refuses_it_whole():
    core = Core(quotas=Quotas(default_user=QuotaLimits(max_queued_jobs=3)))
    core.submit(hold=True)
    with pytest.raises(Invalid, match="quota exceeded for user 'u1': 3/3 queued jobs"):
        core.submit(3)
    assert core.submit(2) == [2, 3]


def test_job_that_its_quota_could_never_admit_says_so_and_holds_nothing():
    core = Core(gpus=4, quotas=Quotas(default_user=QuotaLimits(max_running_gpus=2)))
    core.submit(gpus=1, user="other")
    outcome = core.do(events.Submit([core.request(gpus=4, priority=99)]))
    assert "can never start unless it is raised" in outcome.warnings[0]
    assert core.state(core.submit(gpus=2)) == "Running"


def test_group_limit_pauses_at_zero_and_reaches_retries_and_redos():
    core = Core()
    core.submit(4, group="g", max_concurrent=2, max_retries=1)
    assert (list(core.running), core.wait(3).rule) == ([1, 2], "group")
    core.exit(2)
    assert len(core.do(events.SetGroupLimit("g", 0)).done) == 4
    core.exit(1, code=1)
    core.exit(3)
    core.redo(2)
    assert core.running == {}
    core.do(events.SetGroupLimit("g", 9))
    assert list(core.running) == [4, 5, 6]


def test_shared_jobs_pack_by_declared_memory_and_never_meet_an_exclusive_one():
    core = Core(gpus=2, queue="greedy")
    core.submit(3, gpus=1, shared=True, gpu_memory_mb=10_000)
    exclusive = core.submit(gpus=1)
    assert core.running == {1: (0,), 2: (0,), 3: (1,)}
    core.exit(3)
    assert core.running[exclusive] == (1,)
    assert core.state(core.submit(gpus=1, shared=True, gpu_memory_mb=4001)) == "Queued"
    assert core.state(core.submit(gpus=1, shared=True, gpu_memory_mb=4000)) == "Running"


@pytest.mark.parametrize("process", [ProcessOnGpu(9, 18_000, outside=True), ProcessOnGpu(9, 20_000)])
def test_shared_gpu_counts_outsiders_and_what_cannot_be_attributed(process):
    core = Core(gpus=1, queue="greedy")
    core.submit(gpus=1, shared=True, gpu_memory_mb=2000)
    core.see(0, process)
    too_large, small = (core.submit(gpus=1, shared=True, gpu_memory_mb=size) for size in (4001, 4000))
    assert core.state(too_large, small) == ["Queued", "Running"]


def test_unified_memory_counts_gpu_memory_against_the_host():
    core = Core(gpus=1, memory_mb=16_000, gpu_memory_mb=None, unified=True)
    core.submit(2, gpus=1, shared=True, gpu_memory_mb=7000, memory_mb=2000)
    assert (list(core.running), core.wait(2).rule) == ([1], "memory")
    with pytest.raises(Invalid, match="lower --memory"):
        core.submit(gpus=1, gpu_memory_mb=15_000, memory_mb=2000)


def test_strategies_and_gpu_order():
    ordered = Core(gpus=4, gpu_order=(3, 2))
    ordered.submit(4, gpus=1)
    assert list(ordered.running.values()) == [(3,), (2,), (0,), (1,)]
    shuffled, chosen = Core(gpus=4, strategy="random"), set()
    for _ in range(40):
        job = shuffled.submit(gpus=1)
        chosen.add(shuffled.running[job])
        shuffled.exit(job)
    assert len(chosen) == 4


def test_allowed_set_limits_new_placements_and_widening_it_starts_jobs():
    core = Core(gpus=3)
    core.submit(gpus=1)
    core.do(events.AllowGpus((2,)))
    core.submit(2, gpus=1)
    assert core.running == {1: (0,), 2: (2,)}
    assert "not in the allowed set" in core.wait(3).cause
    with pytest.raises(Invalid, match=r"Invalid GPU indices \[3\] \(only 3 GPUs detected\)"):
        core.do(events.AllowGpus((0, 3)))
    core.do(events.AllowGpus(None))
    assert core.effects == [Launch(3, (1,))]


def test_a_flag_or_a_changed_setting_beats_the_saved_set_and_an_unchanged_one_does_not():
    core = Core(gpus=4)

    def start_with(*arguments):
        core.restart()
        core.do(events.Configure(*arguments))
        return core.queue.controls.allowed_gpus

    assert start_with((0, 1)) == (0, 1)
    core.do(events.AllowGpus((3,)))
    assert start_with((0, 1)) == (3,)
    assert start_with((0, 1), (2,)) == (2,)
    assert start_with((0, 1), ()) is None
    assert start_with((1, 9)) == (1,)
    assert start_with((9,)) is None

import pytest

from gflow.model.access import Actor
from gflow.model.errors import Forbidden
from gflow.model.quotas import QuotaLimits, Quotas
from gflow.scheduler.events import AllowGpus, Cancel, Launch, Terminate, Update
from tests.support.core import DAY, HOUR, Core, after


def with_a_held_job(limit=2 * HOUR, **policy):
    """Job 1 runs on GPUs 0 and 1. Job 2 needs all four."""
    core = Core(gpus=4, **policy)
    core.submit(gpus=2, time_limit=limit, user="a")
    core.submit(gpus=4, time_limit=HOUR, user="b", priority=20)
    return core


def test_later_job_starts_only_if_its_limit_ends_in_time():
    core = with_a_held_job()
    endless, long, brief = (core.submit(gpus=1, time_limit=limit) for limit in (None, 2 * HOUR + 1, 2 * HOUR))
    assert core.state(endless, long, brief) == ["Queued", "Queued", "Running"]
    assert core.wait(long).cause == "GPU 3 is held for job 2"
    assert core.state(core.submit()) == "Running"
    core.exit(brief)
    core.exit(1)
    assert core.effects == [Launch(2, (0, 1, 2, 3))]


def test_greedy_holds_nothing():
    core = with_a_held_job(queue="greedy")
    assert core.state(core.submit(gpus=1)) == "Running"


def test_gpus_that_the_held_job_will_not_need_are_free_for_anyone():
    core = Core(gpus=4)
    core.submit(gpus=2, time_limit=HOUR)
    core.submit(gpus=3, priority=20)
    assert core.state(*core.submit(2, gpus=1)) == ["Running", "Queued"]
    core.exit(1)
    assert core.state(2) == "Running"


def test_memory_is_held_too():
    core = Core(memory_mb=1000)
    core.submit(memory_mb=500, time_limit=HOUR)
    core.submit(memory_mb=900, priority=20)
    small, second = core.submit(2, memory_mb=100)
    brief = core.submit(memory_mb=400, time_limit=60)
    assert core.state(small, second, brief) == ["Running", "Queued", "Running"]
    core.exit(brief)
    assert core.wait(second).cause == "the free memory is held for job 2"


def test_the_quota_that_the_held_job_needs_is_held_and_lent_like_its_gpus():
    core = Core(gpus=4, quotas=Quotas(users={"b": QuotaLimits(max_running_gpus=4)}))
    core.submit(gpus=2, time_limit=HOUR, user="a")
    core.submit(gpus=4, user="b", priority=20)
    long, brief = (core.submit(gpus=1, time_limit=limit, user="b") for limit in (DAY, 600))
    assert "quota or group limit is held for job 2" in core.wait(long).cause
    assert core.state(brief) == "Running"
    stranger = core.submit(gpus=1, user="c")
    core.exit(1)
    assert core.state(2, stranger) == ["Queued", "Queued"]
    core.exit(brief)
    assert core.state(2) == "Running"


def test_place_is_kept_once_a_gpu_stands_idle_but_not_against_a_higher_priority():
    core = Core(gpus=2)
    core.submit(2, gpus=1, time_limit=DAY, user="heavy")
    core.advance(HOUR)
    wide = core.submit(gpus=2, user="heavy")
    first_by_share = core.submit(gpus=1, user="light")
    core.exit(1)
    assert core.state(first_by_share) == "Running"  # nothing had stood idle, so the order was worked out afresh
    core.exit(first_by_share)
    core.restart()
    newcomer = core.submit(gpus=1, user="newcomer")
    assert core.wait(newcomer).cause == f"GPU 0 is held for job {wide}"
    assert core.scheduler.explainer(core.now).position(core.job(newcomer)) == 2
    urgent = core.submit(gpus=1, priority=11)
    assert core.state(urgent) == "Running"
    core.exit(urgent)
    core.exit(2)
    assert core.state(wide, newcomer) == ["Running", "Queued"]


def test_while_the_start_is_unknown_short_jobs_fill_in_and_the_hold_lapses_for_longer_each_time():
    core = with_a_held_job(limit=None)
    core.submit(gpus=4, user="c", priority=20)
    brief, long = (core.submit(gpus=1, time_limit=limit) for limit in (HOUR, HOUR + 1))
    assert (core.state(brief, long), core.starts_in(2)) == (["Running", "Queued"], None)
    core.exit(brief)
    core.advance(2 * HOUR - 1)
    assert core.state(long) == "Queued"
    core.advance(1)
    assert core.state(long) == "Running"  # the next wide job does not take over the hold
    core.exit(long)

    def is_held():
        probe = core.submit(gpus=1)
        held = core.state(probe) == "Queued"
        core.do(Cancel([probe]) if held else core.exit_event(probe))
        return held

    core.advance(HOUR)
    seen = []
    for _ in range(5):
        seen.append(is_held())
        core.advance(2 * HOUR)
    assert seen == [False, True, False, False, True]


def test_job_that_waits_for_its_own_children_does_not_deadlock():
    core = Core(gpus=1, memory_mb=1000)
    core.submit(gpus=1, memory_mb=100)
    core.submit(gpus=1, memory_mb=1000, priority=20)
    child = core.submit(memory_mb=100)
    assert core.state(child) == "Queued"
    core.advance(2 * HOUR)
    assert core.state(child) == "Running"


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda core: core.see(3, 4242),
        lambda core: core.see(3, fault="lost"),
        lambda core: core.do(AllowGpus((0, 1, 2))),
        lambda core: core.reserve("other", 0, DAY, indices=(3,)),
        lambda core: core.reserve("other", 0, DAY, count=1),
        lambda core: core.do(Update([2], {"group": "g", "max_concurrent": 0})),
    ],
)
def test_job_that_waits_on_something_else_holds_nothing(obstacle):
    core = with_a_held_job()
    later = core.submit(gpus=1)
    obstacle(core)
    assert core.running[later] == (2,)


def test_overdue_job_goes_out_of_turn_but_seniority_gets_only_half_the_machine():
    core = Core(gpus=1)
    core.submit(gpus=1, user="heavy")
    backlog = core.submit(50, gpus=1, user="heavy")
    core.advance(DAY)
    light = core.submit(50, gpus=1, user="light")
    order = []
    for _ in range(16):
        core.exit(next(iter(core.running)))
        order += core.running
        core.advance(2 * HOUR)
    assert order[:4] == backlog[:4]  # the first six hours are on credit
    assert [job in light for job in order[4:]] == [True, False] * 6


def test_estimates_follow_limits_dependencies_and_begin_times():
    core = with_a_held_job()
    third = core.submit(gpus=3, time_limit=3 * HOUR)
    dependent = core.submit(gpus=1, dependencies=after(third))
    timed = core.submit(begin_at=core.now + 500)
    behind_endless = core.submit(gpus=4, dependencies=after(dependent))
    assert [core.starts_in(job) for job in (2, third, dependent, timed)] == [2 * HOUR, 3 * HOUR, 6 * HOUR, 500]
    assert core.starts_in(behind_endless) is None
    assert core.state(2) == "Queued"


def test_extending_into_the_held_jobs_start_or_a_reservation_needs_an_administrator():
    core = with_a_held_job()
    filler = core.submit(gpus=1, time_limit=600)
    owner = Actor(0, "u1")
    assert core.do(Update([filler], {"time_limit": HOUR}, by=owner)).refused == {}
    for limit in (3 * HOUR, None):
        refusal = core.do(Update([filler], {"time_limit": limit}, by=owner)).refused[filler]
        assert (type(refusal), "delays job 2" in str(refusal)) == (Forbidden, True)
    assert "delays job 2" in core.do(Update([filler], {"time_limit": 3 * HOUR})).warnings[0]

    core = Core(gpus=1)
    core.reserve("other", 2 * HOUR, HOUR, count=1)
    core.submit(gpus=1, time_limit=600)
    assert core.do(Update([1], {"time_limit": HOUR}, by=owner)).refused == {}
    assert "runs into reservation 1" in str(core.do(Update([1], {"time_limit": 2 * HOUR}, by=owner)).refused[1])


def test_preempted_job_returns_under_its_id_with_its_budget_and_dependents():
    core = Core(gpus=1)
    core.submit(gpus=1, preemptible=True, max_retries=1)
    dependent = core.submit(dependencies=after(1))
    assert (core.state(core.submit(gpus=1)), core.effects) == ("Queued", [])
    urgent = core.submit(gpus=1, priority=11)
    assert (core.effects, core.wait(urgent).rule) == ([Terminate(1)], "preemption")
    core.advance(5)
    core.exit(1, code=0)
    assert core.effects == [Launch(urgent, (0,))]
    job = core.job(1)
    assert (core.state(1, dependent), job.preemptions, job.attempt) == (["Queued", "Queued"], 1, 1)
    assert core.queue.usage["u1"].gpu_seconds == 5
    core.exit(urgent)
    assert core.effects == [Launch(1, (0,))]


def test_job_that_finished_before_the_stop_reached_it_is_not_run_again():
    core = Core(gpus=1)
    core.submit(gpus=1, preemptible=True)
    core.submit(gpus=1, priority=11)
    core.exit(1, stopped=False)
    assert core.state(1) == "Finished"


def test_cancel_during_a_preemption_wins():
    core = Core(gpus=1)
    core.submit(gpus=1, preemptible=True)
    core.submit(gpus=1, priority=11)
    core.do(Cancel([1]))
    core.exit(1)
    assert core.state(1) == "Cancelled"


@pytest.mark.parametrize(("needed", "victims"), [(1, {4}), (2, {2}), (3, {2, 4}), (4, {2, 3, 4}), (6, set())])
@pytest.mark.parametrize("queue", ["backfill", "greedy"])
def test_fewest_and_youngest_victims_and_none_in_vain(needed, victims, queue):
    core = Core(gpus=6, queue=queue)
    for gpus, preemptible in ((1, True), (2, True), (1, True), (1, True), (1, False)):
        core.submit(gpus=gpus, preemptible=preemptible)
        core.advance(1)
    core.submit(gpus=needed, priority=11)
    assert core.stopping == victims


def test_what_victims_free_one_by_one_is_kept_and_no_more_are_taken():
    core = Core(gpus=3, queue="greedy")
    core.submit(3, gpus=1, preemptible=True)
    urgent = core.submit(gpus=2, priority=11)
    core.exit(3)
    assert (core.effects, core.stopping) == ([], {2})
    core.exit(2)
    assert core.effects == [Launch(urgent, (1, 2))]


def test_preemptible_job_fills_a_hold_and_gives_way_whatever_its_priority():
    core = Core(gpus=2)
    core.submit(gpus=1, time_limit=HOUR)
    wide = core.submit(gpus=2)
    filler = core.submit(gpus=1, preemptible=True)
    assert core.state(filler) == "Running"
    core.restart()
    core.exit(1)
    assert core.effects == [Terminate(filler)]
    core.exit(filler)
    assert core.effects == [Launch(wide, (0, 1))]


@pytest.mark.parametrize("what", [{"indices": (2, 3)}, {"count": 2}])
def test_idle_reserved_gpus_do_not_switch_off_the_hold_on_the_others(what):
    core = Core(gpus=4)
    core.reserve("owner", 0, 7 * DAY, **what)
    core.submit(gpus=1, time_limit=HOUR)
    wide = core.submit(gpus=2, priority=20, time_limit=HOUR)
    later = core.submit(gpus=1, time_limit=5 * DAY)
    assert (core.state(later), core.starts_in(wide)) == ("Queued", HOUR)
    assert core.state(core.submit(gpus=2, user="owner")) == "Running"
    core.exit(1)
    assert core.state(wide) == "Running"


def test_held_memory_does_not_keep_an_owner_from_their_reservation():
    core = Core(gpus=4)
    core.submit(gpus=2, time_limit=10 * HOUR, memory_mb=10_000)
    core.reserve("owner", 0, 20 * HOUR, indices=(3,))
    core.submit(gpus=3, memory_mb=50_000, time_limit=HOUR)
    own = core.submit(gpus=1, user="owner", memory_mb=20_000, time_limit=12 * HOUR)
    assert core.running[own] == (3,)


def test_one_child_at_a_time_passes_a_hold_that_waits_for_its_parent():
    core = with_a_held_job(limit=7 * DAY)
    driver = core.submit()
    stranger = core.submit(gpus=1, parent=driver)
    first, second = core.submit(2, gpus=1, parent=1)
    assert core.state(stranger, first, second) == ["Queued", "Running", "Queued"]
    core.exit(first)
    assert core.state(second) == "Running"


def test_parents_that_fill_every_slot_do_not_deadlock_on_their_children():
    core = Core(max_cpu_jobs=2)
    core.submit(3)
    children = core.submit(2, parent=1)
    assert core.state(3, *children) == ["Queued", "Running", "Queued"]


def test_filler_gives_way_to_the_next_held_job_too():
    core = Core(gpus=4)
    core.submit(gpus=3, time_limit=HOUR)
    first, second = core.submit(2, gpus=4, time_limit=HOUR)
    filler = core.submit(gpus=1, preemptible=True, user="light")
    core.do(Cancel([first]))
    core.advance(HOUR)
    core.exit(1)
    core.exit(filler)
    assert core.state(second, filler) == ["Running", "Queued"]


def test_own_preemptible_job_gives_way_when_the_quota_is_what_is_short():
    core = Core(gpus=4, quotas=Quotas(default_user=QuotaLimits(max_running_gpus=2)))
    core.submit(2, gpus=1, preemptible=True, priority=1)
    core.submit(gpus=1, preemptible=True, priority=1, user="other")
    urgent = core.submit(gpus=1, priority=200)
    assert core.stopping == {2}
    core.exit(2)
    assert core.state(urgent, 2) == ["Running", "Queued"]


def test_hold_behind_a_job_that_outlives_its_kill_lapses():
    core = with_a_held_job()
    later = core.submit(gpus=1)
    core.advance(4 * HOUR)
    assert core.state(later) == "Queued"
    core.advance(HOUR)
    assert core.state(later) == "Running"

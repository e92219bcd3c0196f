"""Jobs that were submitted from inside a job."""

from tests.support.core import DAY, HOUR, Core


def test_one_child_at_a_time_passes_a_reservation_that_waits_for_its_parent():
    core = Core(gpus=4)
    parent = core.submit(gpus=2, time_limit=2 * HOUR)
    core.submit(gpus=4, priority=20)
    stranger = core.submit(gpus=1, parent=core.submit())
    first, second = core.submit(2, gpus=1, parent=parent)
    core.advance(5)
    assert core.state(stranger, first, second) == ["Queued", "Running", "Queued"]
    core.exit(first, code=1)
    assert core.state(second) == "Running"


def test_whichever_child_fits_passes():
    core = Core(gpus=2)
    parent = core.submit(gpus=1)
    core.submit(gpus=2, priority=20)
    too_wide, fitting = (core.submit(gpus=gpus, parent=parent) for gpus in (2, 1))
    core.advance(5)
    assert core.state(too_wide, fitting) == ["Queued", "Running"]


def test_parents_that_fill_every_slot_do_not_deadlock_however_deep_they_nest():
    core = Core(max_cpu_jobs=2)
    parent, _, other = core.submit(3)
    for _ in range(5):
        parent = core.submit(parent=parent)
        core.restart()
        core.do()
        core.advance(HOUR)
        assert core.state(parent, other) == ["Running", "Queued"]


def test_a_job_of_unknown_parentage_fills_in_after_a_day():
    core = Core(gpus=1, memory_mb=1000)
    core.submit(gpus=1, memory_mb=100)
    core.submit(gpus=1, memory_mb=1000, priority=20)
    child = core.submit(memory_mb=100)
    assert core.state(child) == "Queued"
    core.advance(DAY + 2 * HOUR)
    assert core.state(child) == "Running"


def test_a_successor_that_is_submitted_just_before_the_end_does_not_pass():
    core = Core(gpus=2)
    link = core.submit(gpus=1)
    wide = core.submit(gpus=2, priority=255)
    core.advance(HOUR)
    successor = core.submit(gpus=1, parent=link)
    core.advance(1)
    core.exit(link)
    assert core.state(wide, successor) == ["Running", "Queued"]


def test_a_chain_whose_links_overlap_stops_passing():
    core = Core(gpus=2)
    link = core.submit(gpus=1)
    wide = core.submit(gpus=2, priority=255)
    for _ in range(4):
        core.advance(HOUR)
        successor = core.submit(gpus=1, parent=link)
        core.advance(120)
        core.exit(link)
        link = successor
    assert core.state(wide, link) == ["Running", "Queued"]


def test_chains_do_not_pile_up_beyond_the_cap_on_jobs_without_a_gpu():
    core = Core(max_cpu_jobs=2)
    core.submit(2)
    have_submitted, most = set(), 0
    for _ in range(120):
        for job_id in list(core.running):
            if job_id not in have_submitted:
                have_submitted.add(job_id)
                core.submit(parent=job_id)
            elif core.now - core.job(job_id).started_at >= 4:
                core.exit(job_id)
        core.advance(1)
        most = max(most, len(core.running))
    assert (most, len(have_submitted) > 50) == (2, True)

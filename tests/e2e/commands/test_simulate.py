"""gflow simulate"""

import pytest

from tests.support.lab import seconds

HEADER = "submit,user,gpus,runtime,limit,resumable\n"
TRACE = HEADER + "0,a,1,36000,,1\n7200,b,1,600,900,0\n"
RUNS = "row,start,end\n1,0.000,7200.000\n1,7800.000,36900.000\n2,7200.000,7800.000\n"


def simulate(lab, trace, *options, encoding="utf-8", **settings):
    (lab.work / "trace.csv").write_text(trace, encoding)
    return lab.run("gflow", "simulate", "trace.csv", "--gpus", 1, "--runs", "runs.csv", *options, **settings)


def test_it_needs_no_daemon_and_reads_no_config_but_the_one_named(lab):
    lab.configure('[scheduler]\npolicy = "greedy"\n')
    lines = simulate(
        lab, TRACE, "--restart-cost", "300s", env={"GFLOW_SCHEDULER__POLICY": "greedy"}
    ).stdout.splitlines()
    assert (lab.work / "runs.csv").read_text() == RUNS
    by_user = {line.split()[0]: line.split()[1:] for line in lines if line.startswith((" a ", " b "))}
    assert by_user == {
        "a": ["1", "15m", "15m", "15m", "0s", "0s", "0s", "-"],
        "b": ["1", "0s", "0s", "0s", "8h", "8h", "8h", "0.00"],
    }
    assert "Utilisation: 100.0% under backfill, 100.0% under greedy." in lines
    assert not lab.state.exists()


@pytest.mark.parametrize(
    ("trace", "encoding"),
    [
        (TRACE.replace("\n", "\r\n"), "utf-8-sig"),
        (TRACE.replace(",", ";"), "utf-16"),
        (TRACE.replace(HEADER, HEADER.title()).replace(",", ", "), "utf-8"),
        ("," + HEADER + "0,0.0,a,1.0,36000.0,,True\n1,7200.0,b,1.0,600.0,900.0,False\n", "utf-8"),  # from pandas
    ],
)
def test_a_trace_as_people_save_it_gives_the_same_runs(lab, trace, encoding):
    simulate(lab, trace, "--restart-cost", "300s", encoding=encoding)
    assert (lab.work / "runs.csv").read_text() == RUNS


def test_rows_need_not_be_in_order_and_no_job_is_cut_off_at_its_limit(lab):
    simulate(lab, HEADER + "1700000100,a,1,50,,\n1700000000,a,1,500,60,\n", "--policy", "greedy")
    runs = (lab.work / "runs.csv").read_text().splitlines()[1:]
    assert runs == ["1,1700000500.000,1700000550.000", "2,1700000000.000,1700000500.000"]


def test_a_quota_can_be_tried(lab):
    (lab.work / "try.toml").write_text("[quota.users.b]\nmax_running_gpus = 0\n")
    assert (
        "1 job would never start within the quotas, first row 2" in simulate(lab, TRACE, "--config", "try.toml").stderr
    )


@pytest.mark.parametrize(
    ("trace", "options", "cause"),
    [
        ("submit,user,gpus\n0,a,1\n", (), "has no column runtime"),
        (HEADER + "0,a,1,1h,,\n", (), "row 1: runtime is '1h'; give a number of seconds"),
        (HEADER + "0,a,1,5,,\nnan,a,1,5,,\n", (), "row 2: submit is 'nan'"),
        (HEADER + "0,a,0.5,5,,\n", (), "gpus is '0.5'"),
        (HEADER + "0,a,2,5,,\n", (), "row 1 asks for 2 GPUs, and --gpus is 1"),
        (HEADER + "0,a,1,5,,maybe\n", (), "resumable is 'maybe'"),
        (HEADER, (), "no rows"),
        (TRACE, ("--config", "missing.toml"), "does not exist"),
    ],
)
def test_bad_input_is_refused_with_its_cause(lab, trace, options, cause):
    assert cause in simulate(lab, trace, *options, code=1).stderr
    assert (lab.work / "trace.csv").read_text() == trace
    assert not (lab.work / "runs.csv").exists()


def test_the_runs_never_replace_the_trace(lab):
    (lab.work / "runs.csv").write_text(TRACE)
    assert "names the trace itself" in lab.refused("gflow", "simulate", "runs.csv", "--gpus", 1, "--runs", "./runs.csv")
    assert (lab.work / "runs.csv").read_text() == TRACE


def test_it_replays_the_queues_own_past_on_another_number_of_gpus(queue):
    assert "has run and ended" in queue.refused("gflow", "simulate", "--history", "90d")
    blocker = queue.blocker("-g", 2)
    queue.run("gbatch", "-g", 1, "--array", "1-2", "true")
    queue.unblock(blocker)
    queue.run("gjob", "wait", "1-3")
    assert "on 2 GPUs" in queue.out("gflow", "simulate", "--history", "90d")
    queue.run("gflow", "simulate", "--history", "90d", "--gpus", 4, "--runs", "runs.csv")
    starts = [float(line.split(",")[1]) for line in (queue.work / "runs.csv").read_text().splitlines()[1:]]
    assert starts == pytest.approx([seconds(queue.job(job)["submitted_at"]) for job in (1, 2, 3)], abs=0.002)
    assert "1 job would be refused" in queue.run("gflow", "simulate", "--history", "90d", "--gpus", 1).stderr

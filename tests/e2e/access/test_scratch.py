"""What keeps one job from filling the machine: its scratch directory and its limit on processes."""

from tests.support.lab import until


def test_scratch_is_private_and_goes_without_following_a_link_also_after_a_crash(server):
    parent = server.root / "scratch"
    parent.mkdir(0o755)
    kept = server.write("owner", "kept", "data")
    server.start(f'scratch.dir = "{parent}"\nscratch.as_tmpdir = true')
    fills = f'cd $TMPDIR; stat -c "%U %a" $GFLOW_TMPDIR; mkdir -p a/b; ln -s {kept.parent} a/home; chmod 0 a/b a'
    assert server.output(server.submit(fills, user="owner")) == "owner 700\n"
    until(lambda: not list(parent.iterdir()), "its removal")

    job = server.submit(f"{fills}; until [ -e {kept.parent}/go ]; do sleep 0.02; done; test -d a", user="owner")
    server.until_logged(job, "700")
    server.kill_daemon()
    (left_over := next(parent.iterdir()).with_name(next(parent.iterdir()).name.replace(".2.", ".1."))).mkdir()
    (left_over / "file").touch()
    server.run("gflowd", "start")
    until(lambda: not left_over.exists(), "the removal of what a crash left")
    (kept.parent / "go").touch()
    assert server.ended(job)["state"] == "Finished"
    until(lambda: not list(parent.iterdir()), "its removal")
    assert kept.read_text() == "data"


def test_a_job_fails_with_the_cause_if_its_scratch_cannot_be_made(lab):
    lab.start('scratch.dir = "/nowhere"')
    assert "/nowhere (scratch.dir)" in lab.ended(lab.submit("true"))["detail"]


def test_a_fork_storm_stops_at_the_limit(server):
    server.start("limits.max_processes = 20")
    storm = (
        "import os, time\nfor n in range(100):\n try: os.fork() or time.sleep(600)\n except OSError: break\nprint(n)"
    )
    assert server.output(server.submit("/usr/bin/python3", "-c", storm, user="owner")) == "19\n"

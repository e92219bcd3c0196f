import shutil
from pathlib import Path

import pytest

GATE = "until [ -e go ]; do sleep 0.02; done\n"
SCRIPTS = {
    "plain.sh": f'echo begun\n{GATE}cat "$(dirname "$0")/word" "$(dirname "${{BASH_SOURCE[0]}}")/word"\necho "$1"\n',
    "posix.sh": f'#!/bin/sh\necho begun\n{GATE}{"#" * 20000}\ncd "$(dirname "$0")"; cat word word\necho "$1"\n',
    "tool.py": """\
#!/usr/bin/env python
import os, pathlib, sys, time
print("begun", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
import sibling
print(sibling.WORD, pathlib.Path(__file__).with_name("word").read_text() + sys.argv[1], sep="\\n")
""",
}


@pytest.mark.parametrize("change", ["edited while queued", "deleted while queued", "edited while running"])
def test_a_script_runs_as_submitted_and_finds_its_neighbours(queue, change):
    home = queue.work / "my scripts"
    home.mkdir()
    for name, text in (SCRIPTS | {"word": "near\n", "sibling.py": "WORD = 'near'"}).items():
        (home / name).write_text(text)
    ids = [queue.submit("--hold", home / name, "a b", env={"PYTHONDONTWRITEBYTECODE": "1"}) for name in SCRIPTS]
    if "running" in change:
        queue.run("gjob", "release", *ids)
        for job_id in ids:
            queue.until_logged(job_id, "begun")
    for name in SCRIPTS:
        (home / name).write_text("exit 9\n" * 5000) if "edited" in change else (home / name).unlink()
    before = set(home.iterdir())
    (queue.work / "go").touch()
    if "queued" in change:
        queue.run("gjob", "release", *ids)
    assert [queue.output(job_id) for job_id in ids] == ["begun\nnear\nnear\na b\n"] * 3
    assert set(home.iterdir()) == before
    assert not list(queue.state.rglob("*.script"))


def test_scripts_from_windows_and_scripts_whose_directory_is_gone(queue):
    text = '#!/bin/sh\r\n# GFLOW --gpus=1\r\necho "café $CUDA_VISIBLE_DEVICES"\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (queue.work / "job.sh").write_bytes(text.encode(encoding))
        assert queue.output(queue.submit("job.sh")) == "café 0\n"
    assert [path.name for path in queue.work.iterdir()] == ["job.sh"]
    (queue.work / "gone").mkdir()
    (queue.work / "gone" / "job.sh").write_text('echo "$0"')
    job_id = queue.submit("--hold", "gone/job.sh")
    shutil.rmtree(queue.work / "gone")
    queue.run("gjob", "release", job_id)
    assert queue.output(job_id) == f"{queue.work}/gone/job.sh\n"


@pytest.mark.parametrize("check", ['[ "$BASH_SOURCE" != "$0" ]', "(return 0 2>/dev/null)"])
def test_a_script_does_not_take_itself_for_sourced(queue, check):
    (queue.work / "job.sh").write_text(f"{check} || echo main")
    assert queue.output(queue.submit("job.sh")) == "main\n"


def test_a_retry_runs_the_same_text_and_a_redo_reads_the_file(queue):
    (queue.work / "job.sh").write_text("echo old; echo 'echo mended' > job.sh; exit 1")
    queue.run("gbatch", "--wait", "--max-retries", "1", "job.sh", code=1)
    queue.run("gjob", "redo", "2")
    assert [queue.log(1), queue.log(2), queue.output(3)] == ["old\n", "old\n", "mended\n"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not on PATH")
def test_a_snapshot_freezes_the_code_and_links_the_data(queue):
    assert "needs a git repository" in queue.refused("gbatch", "--snapshot", "true")
    work = queue.work
    (work / "data").mkdir()
    files = {
        ".gitignore": "data/\n",
        "code.txt": "frozen\n",
        "job.sh": 'cat "$(dirname "$0")/code.txt" data/set; touch data/model result',
    }
    for name, text in files.items():
        (work / name).write_text(text)
    queue.run("git init -q && git add . && git -c user.name=u -c user.email=u@example.org commit -qm one", shell=True)
    commit = queue.out("git", "rev-parse", "HEAD").strip()
    assert "does not exist" in queue.refused("gbatch", "--snapshot", "-d", "9", "job.sh")
    assert not list((queue.state / "snapshots").iterdir())

    submitted = queue.run("gbatch", "--snapshot", "--hold", "--parsable", "-o", "log.txt", "job.sh")
    frozen = Path(queue.job(1)["snapshot"]["path"])
    assert submitted.stdout == "1\n"
    assert f"runs in {frozen}\n  New files stay there" in submitted.stderr
    (work / "code.txt").write_text("edited\n")
    (work / "data" / "set").write_text("live\n")
    queue.run("gjob", "release", "1")
    queue.run("gjob", "wait", "1")
    assert (work / "log.txt").read_text() == "frozen\nlive\n"
    assert [path.exists() for path in (work / "data" / "model", frozen / "result", work / "result")] == [1, 1, 0]
    assert f"  Snapshot={frozen}\n  Commit={commit}\n" in queue.out("gjob", "show", "1")
    assert "old snapshot" in queue.run("gjob", "redo", "1").stderr
    dirty = queue.submit("--snapshot", "cat", "code.txt")
    assert queue.output(dirty) == "edited\n"
    assert f"Commit={commit} (with uncommitted changes)" in queue.out("gjob", "show", dirty)

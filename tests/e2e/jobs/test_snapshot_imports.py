"""A snapshot's jobs import its frozen code from a real editable install, and leave the live environment alone."""

import subprocess
import sys

import pytest

from tests.support import releases

BACK_ENDS = {
    "uv_build": ("uv_build", "src/p"),
    "setuptools": ("setuptools.build_meta", "p"),  # with no src/, it installs a finder in place of a path
}
SHOW = "import p.part; print(p.part.WORD)"


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_each_job_runs_its_own_frozen_code_and_the_live_environment_runs_the_live(queue, back_end):
    module, package = BACK_ENDS[back_end]
    project, uv = queue.root / "p", releases.uv()
    (project / package).mkdir(parents=True)
    (project / package / "__init__.py").write_text(f"def main():\n    {SHOW}\n")
    (project / ".gitignore").write_text("*.egg-info\n__pycache__\n")
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "p"\nversion = "1"\nscripts.word = "p:main"\n'
        f'[build-system]\nrequires = ["{back_end}"]\nbuild-backend = "{module}"\n'
    )
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    subprocess.run([uv, "sync", "-q", "--python", sys.executable], cwd=project, check=True)
    live = project / ".venv" / "bin"
    ways = (
        f"{uv} run word; {live}/word; .venv/bin/word; . .venv/bin/activate; PYTHONPATH= python -c '{SHOW}';"
        f" {uv} sync -q; {uv} run word"
    )
    jobs = {}
    for word in ("first", "second"):
        (project / package / "part.py").write_text(f"WORD = {word!r}")
        jobs[word] = queue.submit(
            "--snapshot", "--hold", "--env", "PYTHONPATH=/nowhere", ways, cwd=project, env=releases.index_variables()
        )
    (project / package / "part.py").write_text("WORD = 'live'")
    for word, job in jobs.items():
        queue.run("gjob", "release", job)
        assert queue.output(job).split() == [word] * 5
    assert subprocess.check_output([live / "word"], text=True) == "live\n"

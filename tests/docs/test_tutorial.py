"""The tutorial and the README print what they show, on a machine without a GPU."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BETWEEN = "=== next command ==="


def steady(text):
    """Without what differs from run to run: process ids, running times, and the padding of tables."""
    text = re.sub(r"PID \d+|\d\d:\d\d:\d\d| ○", "", text)
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def follow(lab, page):
    """Types each command of the page into one shell, and compares what it prints."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.MULTILINE)
    assert any("Best: job" in shown for _, shown in steps)

    script = "".join(f"{command} 2>&1\necho {_BETWEEN}\n" for command, _ in steps)
    printed = lab.out("bash", "-c", script, env={"LD_LIBRARY_PATH": lab._hide_nvml()}).split(_BETWEEN)[:-1]
    for (command, shown), output in zip(steps, printed, strict=True):
        pattern = ".*".join(map(re.escape, steady(shown).split("...")))
        assert re.fullmatch(pattern, steady(output), re.DOTALL), f"{command} printed:\n{output}"


def test_the_tutorial_prints_what_it_shows(lab):
    shutil.copytree(ROOT / "examples", lab.work / "examples")
    follow(lab, "docs/tutorial.md")
    assert lab.run("gflowd", "status", code=None).returncode == 1


def test_the_readme_prints_what_it_shows(queue):
    shutil.copy(ROOT / "examples" / "train.py", queue.work)
    follow(queue, "README.md")
    assert set(queue.states().values()) == {"Finished"}

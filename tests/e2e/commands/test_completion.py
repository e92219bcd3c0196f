"""Completion, by pressing Tab in real shells."""

import os
import re
import select
import shutil

import pytest

from tests.support.lab import until

PROGRAMS = ("galloc", "gbatch", "gcancel", "gctl", "gflowd", "ginfo", "gjob", "gqueue", "grun", "gstats")
CASES = {
    **{f"{program} --conf": "--config" for program in PROGRAMS},
    "gbatch --snaps": "--snapshot",
    "gbatch -g 1 trai": "train.sh",
    "gbatch --param-file trai": "train.sh",
    "gbatch python -u trai": "train.sh",
    "gbatch -g 1 --snaps": "--snapshot",
    "grun trai": "train.sh",
    "gcancel --dry": "--dry-run",
    "gctl reser": "reserve",
    "gctl reserve cre": "create",
    "gctl reserve create --dura": "--duration",
    "gctl backup trai": "train.sh",
    "gjob upd": "update",
    "gjob show --conf": "--config",
    "gjob log 7 --foll": "--follow",
    "gcancel 7 --dry": "--dry-run",
    "gctl set-gpus --conf": "--config",
    "gjob sweep --output js": "json",
    "gflowd fence st": "status",
    "gflowd service unin": "uninstall",
    "gflowd service install --sys": "--system",
    "gflowd start --gpu-allocation-strategy ran": "random",
    "gflow doc": "doctor",
}


def needs(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")


def press_tab(lab, shell, set_up, lines):
    """The last word of each line once it is completed."""
    needs(shell[0])
    ours, theirs = os.openpty()
    process = lab.spawn(
        *shell, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True, env={"TERM": "dumb"}
    )
    screen = ""

    def type_in(keys, pattern):
        nonlocal screen

        def look():
            nonlocal screen
            while select.select([ours], [], [], 0)[0]:
                screen += os.read(ours, 1 << 16).decode(errors="replace")
            return re.search(pattern, screen, re.DOTALL)

        screen = ""
        os.write(ours, keys.encode())
        return until(look, f"an answer to {keys!r}")

    try:
        type_in(f"{set_up}; PS1=ready$((1+1)):\n", "ready2:")
        # Ctrl-A goes to the start of the line, which then becomes the arguments of echo.
        return {
            line: type_in(f"{line}\t\x01echo got$((1+1)) \n", r"got2 (.*?)\r.*ready2:")[1].split()[-1] for line in lines
        }
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.fixture(autouse=True)
def a_file(lab):
    (lab.work / "train.sh").touch()


def test_bash(lab):
    assert press_tab(lab, ["bash", "--norc", "-i"], 'eval "$(gflow completion bash)"', CASES) == CASES


def test_zsh(lab):
    set_up = "bindkey -e; autoload -U compinit; compinit -u -D; source <(gflow completion zsh)"
    assert press_tab(lab, ["zsh", "-f", "-i"], set_up, CASES) == CASES


def test_zsh_from_a_file_on_its_path(lab):
    (lab.work / "_gctl").write_text(lab.out("gctl", "completion", "zsh"))
    set_up = "bindkey -e; fpath=($PWD $fpath); autoload -U compinit; compinit -u -D"
    cases = {line: word for line, word in CASES.items() if line.startswith("gctl")}
    assert press_tab(lab, ["zsh", "-f", "-i"], set_up, cases) == cases


def test_fish(lab):
    needs("fish")
    script = "gflow completion fish | source; for line in $argv; echo (complete -C $line | cut -f1); end"
    result = lab.run("fish", "--no-config", "-c", script, "--", *CASES)
    assert (dict(zip(CASES, result.stdout.splitlines(), strict=True)), result.stderr) == (CASES, "")


def test_an_unknown_shell_is_refused(lab):
    assert "bash" in lab.refused("gflow", "completion", "cmd", code=2)

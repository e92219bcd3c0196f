"""gflowd fence, against systemd's own device policy."""

import re

import pytest

from vm.programs import LISTS_GPUS

ALL, NONE, FIRST = "gpus: 0 1 2 3\n", "gpus:\n", "gpus: 0\n"
UNIT_FILES = "cd /etc/systemd; find . -printf '%p %y %m %u %l\\n' -type f -exec sha256sum {} + | sort"
# Answers each request with the GPUs that it can open at that moment.
ANSWERS = "while read -r < ~/ask; do gpus > ~/answer; done"


def prepare(server, settings=""):
    server.write("/usr/local/bin/gpus", LISTS_GPUS)
    server.run("groupadd keepers; usermod -aG keepers admin; mkdir -p /etc/gflow")
    server.write("/etc/gflow/gflow.toml", f'access.admins = ["@keepers"]\n{settings}')
    server.install_service()
    return server


def stay_logged_in(server, user):
    """Returns a function that says which GPUs this login can open."""
    server.ssh(user, "mkfifo ask answer")
    server.run(f"ssh {user}@localhost '{ANSWERS}' > /dev/null 2>&1 &")
    return lambda: server.run(f"echo > /home/{user}/ask; cat /home/{user}/answer")


def test_the_only_way_to_a_gpu_is_the_queue(guest):
    server = prepare(guest)
    leaves = "gbatch --wait -g1 'gpus; systemd-run --user --scope -q gpus; systemd-run --user --pipe -q gpus'"
    server.ssh("u1", leaves)
    assert server.log(1) == FIRST + ALL + ALL
    assert re.search(r"(?m)^off +fence: .*sudo gflowd fence on", server.ssh("u1", "gflow doctor"))
    assert "sudo gflowd fence on" in server.ssh("u1", "gflowd fence on", 1)

    assert "Exempt: root, admin\n" in server.ssh("admin", "sudo gflowd fence on")
    assert server.ssh("u1", "gpus; systemd-run --user --pipe -q gpus") == NONE * 2
    assert "Operation not permitted" in server.ssh("u1", "cat /dev/nvidia0", 1)
    assert server.ssh("admin", "gpus; sudo gpus; systemd-run --user --pipe -q gpus") == ALL * 3
    server.ssh("u1", leaves)
    assert server.log(3) == FIRST + NONE + NONE
    assert server.ssh("u2", "grun -g1 gpus 2> /dev/null") == FIRST
    server.ssh("u2", "galloc --detach -g2 -t 1h")
    server.until_state(5, "Running")
    assert server.ssh("u2", "gjob exec 5 gpus; gpus; gcancel 5 > /dev/null") == "gpus: 0 1\n" + NONE
    server.until_state(5, "Cancelled")
    assert FIRST in server.run("echo 'gpus; exit' | ssh -tt u2@localhost galloc -g1 -t 1h").replace("\r", "")
    server.ssh("u2", "gcancel 6")
    assert "idle" in server.ssh("u1", "ginfo")
    assert re.search(r"(?m)^ok +fence: .*ginfo", server.ssh("u1", "gflow doctor"))

    # A service of the user's own that starts with the machine.
    unit = "[Service]\\nExecStart=sh -c 'gpus > at-boot'\\n[Install]\\nWantedBy=default.target\\n"
    server.ssh("u3", f'mkdir -p .config/systemd/user; printf "{unit}" > .config/systemd/user/own.service')
    server.ssh("u3", "systemctl --user enable own")
    server.run("loginctl enable-linger u3")
    server.reboot()
    server.until("test -s /home/u3/at-boot")
    assert server.run("cat /home/u3/at-boot") == NONE
    assert (server.ssh("u1", "gpus"), server.ssh("admin", "gpus")) == (NONE, ALL)
    server.get("/health")
    assert server.ssh("u1", "grun -g4 gpus 2> /dev/null") == ALL
    assert "The fence is on" in server.ssh("u1", "gflowd fence status")
    assert "fence is still on" in server.ssh("admin", "sudo gflowd service uninstall --system")


@pytest.mark.parametrize("version", [2, 1])
def test_open_logins_follow_each_change_and_off_leaves_the_files_as_they_were(powered_off, version):
    server = prepare(powered_off.boot(f"systemd.unified_cgroup_hierarchy={version - 1}"))
    server.run("cd /etc/systemd/system; mkdir user-0.slice.d")
    before = server.run(UNIT_FILES)
    user, admin = stay_logged_in(server, "u1"), stay_logged_in(server, "admin")
    assert (user(), admin()) == (ALL, ALL)
    server.ssh("admin", "umask 077; sudo gflowd fence on")
    assert (user(), admin(), server.ssh("u2", "gpus")) == (NONE, ALL, NONE)
    assert "Exempt: root, admin\n" in server.ssh("u2", "gflowd fence status")
    assert server.ssh("u2", "grun -g1 gpus 2> /dev/null") == FIRST

    server.run("gpasswd -M u1 keepers")
    assert "not exempt: u1" in server.run("gflowd fence status")
    server.run("gflowd fence on")
    assert (user(), admin()) == (ALL, NONE)

    server.run("gflowd fence off")
    assert (user(), admin(), server.ssh("u2", "gpus")) == (ALL, ALL, ALL)
    assert server.run(UNIT_FILES) == before
    assert server.run("systemctl show -p DevicePolicy -p DeviceAllow user-$(id -u u1).slice") == "DevicePolicy=auto\n"
    assert "The fence is off" in server.ssh("u1", "gflowd fence status", 1)


def test_other_devices_work_even_if_their_driver_comes_later(guest):
    server = prepare(guest)
    server.run("gflowd fence on; loginctl enable-linger u1")
    server.until("systemctl is-active user@$(id -u u1).service")
    # The slice has its policy by now. Nodes with no driver stand in for KVM, sound, InfiniBand, a screen and UVM.
    nodes = {"kvm": "10 232", "sound": "116 0", "ib": "231 192", "dri": "226 0", "uvm": "511 0", "nvidiactl": "195 255"}
    server.run("mkdir /dev/t; " + "; ".join(f"mknod -m 666 /dev/t/{name} c {at}" for name, at in nodes.items()))
    server.run("! grep -w loop /proc/devices; modprobe -a loop fuse; udevadm settle; chmod 666 /dev/loop0 /dev/vda")
    said = server.ssh("u1", "for node in /dev/t/*; do head -c 0 $node 2>&1 && echo opened; done || true")
    assert len(said.splitlines()) == len(nodes)
    assert "not permitted" not in said
    server.ssh("u1", "for node in fuse loop0 vda ptmx null urandom; do : <> /dev/$node; done")
    assert server.run("ssh -tt u1@localhost 'echo typed > /dev/tty; gpus'").replace("\r", "") == "typed\n" + NONE
    assert server.run("journalctl -q -p warning --grep 'gflow-fence|[Dd]evice control|stat device' || true") == ""


def test_a_tmux_server_that_the_daemon_starts_is_fenced(guest):
    server = prepare(guest, 'executor.type = "tmux"')
    server.run("gflowd fence on; usermod -aG users u1")
    server.ssh("u1", "gbatch -g1 'gpus; exec sleep 999'")
    server.until_logged(1, "gpus")
    server.until("runuser -u u1 -- tmux has-session")
    server.ssh("u1", "tmux new-window '(id; gpus) > draft; mv draft in-tmux'")
    server.until("test -e /home/u1/in-tmux")
    assert (server.log(1), server.run("cat /home/u1/in-tmux")) == (FIRST, server.ssh("u1", "id") + NONE)


def test_cron_jobs_are_fenced_only_if_cron_makes_logins_of_them(guest):
    server = prepare(guest)
    server.run("gflowd fence on")
    server.ssh("u1", "echo '* * * * * /usr/local/bin/gpus >> from-cron' | crontab -")
    server.until("test -s /home/u1/from-cron")
    assert server.run("head -n 1 /home/u1/from-cron") == ALL
    server.run("echo 'session optional pam_systemd.so' >> /etc/pam.d/cron")
    server.until("grep -x gpus: /home/u1/from-cron")

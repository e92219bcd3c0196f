"""Builds the guest's disk: Debian 12 with its defaults, three accounts, this checkout and the last release."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from tests.support import nvml, releases

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".tools" / "vm"
ACCOUNTS = ("u1", "u2", "u3")
GPUS = 4

_PACKAGES = (
    "systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,python3,python3-venv,sudo,openssh-server,"
    "openssh-client,procps,iproute2,kmod,e2fsprogs,curl,cron,tmux,nftables,linux-image-cloud-amd64"
)
_AGENT_UNIT = """\
[Unit]
After=multi-user.target
[Service]
User=root
ExecStart=/usr/bin/python3 /usr/local/sbin/agent.py
KillMode=process
OOMScoreAdjust=-999
OOMPolicy=continue
[Install]
WantedBy=graphical.target
"""
# `install-gflow NAME` is also how a test upgrades.
_INSTALLER = """\
#!/bin/sh -e
uv pip install --quiet --offline --no-cache --no-deps --reinstall --python /opt/gflow/bin/python /opt/wheels/$1/*.whl
/opt/gflow/bin/python -m compileall -q /opt/gflow/lib/python3.11/site-packages/gflow
ln -sf /opt/gflow/bin/g* /usr/local/bin/
"""


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, umask=0o022)


def _write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _debian(root):
    _run("mmdebstrap", "--quiet", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
    _write(root / "etc/hostname", "lab\n")
    _write(root / "etc/hosts", "127.0.0.1 localhost lab\n")
    _write(root / "etc/fstab", "/dev/vda / ext4 defaults 0 1\n")
    _run("chroot", root, "systemd-machine-id-setup")
    _run("chroot", root, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    _write(root / "root/.ssh/config", "StrictHostKeyChecking no\nLogLevel ERROR\nKexAlgorithms curve25519-sha256\n")
    for name in (*ACCOUNTS, "admin"):
        _run("chroot", root, "useradd", "--create-home", "--shell=/bin/bash", "--password=*", name)
        _write(root / f"home/{name}/.ssh/authorized_keys", (root / "root/.ssh/id_ed25519.pub").read_text())
    _write(root / "etc/sudoers.d/admin", "admin ALL=(ALL) NOPASSWD: ALL\n", 0o440)
    timers = ("apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_all.timer", "e2scrub_reap.service", "fstrim.timer")
    _run("chroot", root, "systemctl", "--quiet", "mask", *timers)
    _run("chroot", root, "python3", "-m", "venv", "--without-pip", "/opt/gflow")
    packages = root / "opt/gflow/lib/python3.11/site-packages"
    options = ("--python-version=3.11", "--target", packages, "--constraints", ROOT / "constraints.txt")
    _run(releases.uv(), "pip", "install", "--quiet", "--link-mode=copy", *options, "-r", ROOT / "pyproject.toml")
    _run("chroot", root, "python3", "-m", "compileall", "-q", "/opt/gflow/lib")  # which would be slow in the guest


def _cached_debian():
    recipe = Path(__file__).read_bytes() + (ROOT / "constraints.txt").read_bytes()
    root, stamp = CACHE / "root", CACHE / f"{hashlib.sha256(recipe).hexdigest()[:16]}.built"
    if not stamp.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        CACHE.mkdir(parents=True)
        _debian(root)
        stamp.touch()
    return root


def _add_gpus(root, scratch):
    """Device nodes with no driver behind them: one that a job may not open gives EPERM, and any other ENXIO."""
    nodes = "".join(f"c /dev/nvidia{n} 0666 root root - 195:{n}\n" for n in range(GPUS))
    _write(root / "etc/tmpfiles.d/nvidia.conf", nodes)
    driver = nvml.Nvml(scratch / "nvml", GPUS)
    for index in range(GPUS):
        driver.gpu(index, minor=index)
    _write(root / "etc/nvml-scene", Path(driver.env["NVML_SCENE"]).read_text())
    shutil.copy(nvml.build(), root / "usr/lib/x86_64-linux-gnu" / nvml.LIBRARY)
    _run("chroot", root, "ldconfig")


def build(scratch):
    """Puts `disk`, `kernel` and `initrd` into the directory."""
    root = _cached_debian()
    _add_gpus(root, scratch)
    shutil.copy(Path(__file__).with_name("agent.py"), root / "usr/local/sbin")
    _write(root / "etc/systemd/system/agent.service", _AGENT_UNIT)
    _run("chroot", root, "systemctl", "--quiet", "enable", "agent")
    shutil.copy(releases.uv(), root / "usr/local/bin")
    _write(root / "usr/local/sbin/install-gflow", _INSTALLER, 0o755)
    shutil.rmtree(root / "opt/wheels", ignore_errors=True)
    releases.build_wheel(ROOT, root / "opt/wheels/checkout")
    releases.build_wheel(releases.source(scratch / "released"), root / "opt/wheels/released")
    _run("unshare", "--mount", "sh", "-c", 'mount -t proc none "$0/proc" && chroot "$0" install-gflow checkout', root)
    shutil.copy(next(root.glob("boot/vmlinuz-*")), scratch / "kernel")
    shutil.copy(next(root.glob("boot/initrd.img-*")), scratch / "initrd")
    _run("mkfs.ext4", "-q", "-d", root, scratch / "disk", "2G")

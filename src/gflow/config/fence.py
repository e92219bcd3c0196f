"""The fence's files: drop-ins for systemd that keep users' logins and services off the GPUs.

logind puts all that an account runs, its logins and its own services, into `user-UID.slice`. One drop-in in
`user-.slice.d` gives each such slice a device policy. A drop-in of the same name in `user-UID.slice.d` takes its
place, and so exempts that account. Jobs are in `gflow.slice`, which neither reaches.
"""

import os

from gflow.config import paths

FILE_NAME = "50-gflow-fence.conf"
EVERY_CHARACTER_DEVICE = "char-*"


def slice_of(uid: int) -> str:
    return f"user-{uid}.slice"


def policy_file() -> str:
    return os.path.join(paths.SYSTEM_UNIT_DIR, "user-.slice.d", FILE_NAME)


def exemption_file(uid: int) -> str:
    return os.path.join(paths.SYSTEM_UNIT_DIR, f"{slice_of(uid)}.d", FILE_NAME)


def is_on() -> bool:
    """Not if an interrupted `gflowd fence off` has left a policy that allows everything."""
    try:
        with open(policy_file(), errors="replace") as file:
            return f"DeviceAllow={EVERY_CHARACTER_DEVICE} " not in file.read()
    except OSError:
        return False


def exempt_uids() -> set[int]:
    names = os.listdir(paths.SYSTEM_UNIT_DIR) if os.path.isdir(paths.SYSTEM_UNIT_DIR) else []
    numbers = (name.removeprefix("user-").removesuffix(".slice.d") for name in names)
    return {int(number) for number in numbers if number.isdecimal() and os.path.exists(exemption_file(int(number)))}

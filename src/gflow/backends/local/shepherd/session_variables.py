"""Variables that name something of the submitter's login session, which may have ended before the job starts."""

import os

_DIRECTORIES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR", "XDG_RUNTIME_DIR")
# Each with what comes before the path in its value.
_FILES = {"SSH_AUTH_SOCK": "", "XAUTHORITY": "", "KRB5CCNAME": "FILE:", "DBUS_SESSION_BUS_ADDRESS": "unix:path="}


def repair(environment: dict[str, str], spare_directory: str) -> bool:
    """Needs the owner's rights. Returns whether it made the spare directory, which is then for the caller to remove.

    A directory that is gone is made again, or else replaced. Its variable is never dropped, because a script may
    run `rm -rf $TMPDIR/*`. A variable that names a socket or a file that is gone is dropped, so that defaults apply.
    """
    for name, prefix in _FILES.items():
        value = environment.get(name, "")
        if value.startswith(f"{prefix}/") and not os.path.exists(value.removeprefix(prefix).partition(",")[0]):
            del environment[name]
    gone = [name for name in _DIRECTORIES if os.path.isabs(path := environment.get(name, "")) and not _make(path)]
    if not gone:
        return False
    try:
        os.mkdir(spare_directory, 0o700)
    except OSError:
        return False
    environment.update(dict.fromkeys(gone, spare_directory))
    return True


def _make(directory: str) -> bool:
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
    except OSError:
        return False
    return True

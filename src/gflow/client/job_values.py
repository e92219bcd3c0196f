"""Values of job options, which the commands and the Python API read alike."""

from __future__ import annotations

import os

from gflow.model.errors import Invalid
from gflow.model.text.encoding import to_wire
from gflow.model.text.references import parse_dependency, split_list
from gflow.model.text.units import is_count, parse_seconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def dependency_list(text: str) -> list[str]:
    """A kind holds for the words after it too, so that `afterany:1,2` means what it seems to."""
    words, kind = [], ""
    for word in split_list(text):
        if word.strip().startswith("after"):
            kind = f"{parse_dependency(word)[0]}:"
        else:
            word = kind + word  # noqa: PLW2901
            parse_dependency(word)
        words.append(word)
    return words


def plain_text(text: str) -> str:
    """For a value that is a name to the daemon, and not bytes for a program."""
    if not isinstance(to_wire(text), str):
        raise Invalid(f"{text!r} is not valid UTF-8; choose another name")
    return text


def warning_signal(text: str) -> Json:
    import signal

    name, at, lead = text.strip().upper().removeprefix("B:").partition("@")
    number = int(name) if is_count(name) else getattr(signal.Signals, f"SIG{name.removeprefix('SIG')}", 0)
    if number not in signal.valid_signals():
        raise Invalid(f"Invalid --signal {text!r}; use a signal's name or number and seconds, such as USR1@60")
    lead_secs = parse_seconds(lead, "lead time") if at else 60
    return {"signal": int(number), "lead_secs": lead_secs, "main_only": text.strip().upper().startswith("B:")}


def working_directory() -> str:
    """By the name that the shell uses for it, through symbolic links."""
    try:
        physical, logical = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise Invalid("The current directory no longer exists; change to one that does") from None
    return logical if os.path.isabs(logical) and os.path.realpath(logical) == physical else physical

"""What everybody is told while the machine is being emptied, or starts nothing."""

from gflow.model.rules import Controls
from gflow.model.text.units import format_span


def state_of_drain(controls: Controls, now: float) -> str | None:
    reason = f" ({controls.drain_reason})" if controls.drain_reason else ""
    if controls.drain_by is not None:
        return f"the machine is to be empty in {format_span(max(0, controls.drain_by - now))}{reason}"
    return f"the queue is draining{reason}" if controls.draining else None


def drain_notice(controls: Controls, now: float, disk_fault: str | None) -> str | None:
    if disk_fault is not None:
        return f"No job starts, because {disk_fault}."
    if (state := state_of_drain(controls, now)) is None:
        return None
    rule = "no job starts until gctl resume" if controls.draining else "only jobs that end by then, or resume, start"
    return f"{state[0].upper()}{state[1:]}: {rule}."

"""What the driver's reports mean for a card."""

from gflow.model.gpus import Health

_RESET, _REBOOT = "it needs a reset", "the machine needs a reboot"
# After NVIDIA's catalog. Any other Xid is a program's own fault, or passes. A program may cause 109 too, and would then
# close one card after another, and most kinds of 144 to 150 are harmless, so those are left to the recovery action.
_SERIOUS_XIDS = {
    **dict.fromkeys((46, 62, 64, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158), _RESET),
    48: "its memory has an error that cannot be corrected",
    74: "an NVLink has failed",
    79: f"it has fallen off the bus, and {_REBOOT}",
}
CONTAINED_MEMORY_XID = 94
_RECOVERY_ACTIONS = {1: _RESET, 2: _REBOOT, 3: "its traffic to other GPUs must stop", 4: _RESET, 6: _RESET, 7: _REBOOT}


def damage_by_xid(xid: int) -> str | None:
    return f"Xid {xid}: {_SERIOUS_XIDS[xid]}" if xid in _SERIOUS_XIDS else None


def damage(health: Health) -> str | None:
    """Why somebody must attend to the card. It is drained until they have."""
    if health.remapping_failed:
        return "a row remapping has failed, so its memory cannot be repaired"
    if action := health.recovery_action:
        return f"recovery action {action}: {_RECOVERY_ACTIONS.get(action, 'see nvidia-smi -q')}"
    return f"the driver says that {_RESET}" if health.needs_reset else None


def hindrance(health: Health) -> str | None:
    """Why no job can run there just now. The card is used again as soon as that is over."""
    if not health.fabric_is_ready:
        return "its NVLink fabric is not set up; check nvidia-fabricmanager"
    return "its compute mode is Prohibited; nvidia-smi -c sets that" if health.max_processes == 0 else None

"""GPUs set aside for one user for a while."""

from enum import StrEnum

from msgspec import Struct


class ReservationStatus(StrEnum):
    PENDING = "Pending"
    ACTIVE = "Active"
    COMPLETED = "Completed"
    CANCELLED = "Cancelled"


class Reservation(Struct, frozen=True, omit_defaults=True, kw_only=True):
    id: int
    user: str
    start: float
    end: float
    created_at: float
    count: int = 0
    """Any GPUs of this number. Either this or `indices` is set."""
    indices: tuple[int, ...] = ()
    cancelled_at: float | None = None

    def status(self, now: float) -> ReservationStatus:
        if self.cancelled_at is not None:
            return ReservationStatus.CANCELLED
        if now < self.start:
            return ReservationStatus.PENDING
        return ReservationStatus.ACTIVE if now < self.end else ReservationStatus.COMPLETED

"""What administrators change, and what the machine reports."""

from msgspec import structs

from gflow.model.errors import Conflict, Invalid, NotFound
from gflow.model.gpus import Machine
from gflow.model.limits import MAX_RESERVATIONS
from gflow.model.quotas import NO_LIMITS, Scope
from gflow.model.reservations import Reservation
from gflow.scheduler import calendar, events
from gflow.scheduler.books import Books

_CLOCK_SLACK_SECS = 60  # so that "now", said a moment ago, is not in the past


def machine_seen(books: Books, event: events.MachineSeen, now: float) -> None:
    old, books.machine = books.machine, event.machine
    if books.outbound and _inventory(old) != _inventory(event.machine):
        books.refile_roaming(now)
    present = {(gpu.index, process.pid) for gpu in event.machine.gpus for process in gpu.processes}
    unread = {gpu.index for gpu in event.machine.gpus if gpu.fault}
    books.ignored = {entry for entry in books.ignored if entry in present or entry[0] in unread}


def _inventory(machine: Machine) -> list[object]:
    return [machine.fault is None, *((gpu.model, gpu.memory_mb) for gpu in machine.gpus)]


def configure(books: Books, event: events.Configure, now: float) -> None:
    """A flag or a changed setting beats the set that was saved; an unchanged setting does not."""
    changed = event.gpus != books.controls.configured_gpus
    if event.from_flag is None and not changed:
        return
    wanted = event.gpus if event.from_flag is None else event.from_flag
    if wanted and books.machine.fault is None:
        present = tuple(index for index in wanted if index < len(books.machine.gpus))
        if present != wanted:
            missing = sorted(set(wanted) - set(present))
            books.out.warn(f"GPUs {missing} do not exist; {'using the rest' if present else 'all GPUs are allowed'}")
        wanted = present
    books.set_controls(allowed_gpus=wanted or None, configured_gpus=event.gpus)


def allow_gpus(books: Books, event: events.AllowGpus, now: float) -> None:
    total = len(books.machine.gpus)
    if missing := [index for index in event.indices or () if index >= total]:
        raise Invalid(f"Invalid GPU indices {missing} (only {total} GPUs detected)")
    books.set_controls(allowed_gpus=None if event.indices is None else tuple(sorted(set(event.indices))))


def ignore_process(books: Books, event: events.IgnoreProcess, now: float) -> None:
    entry = (event.gpu, event.pid)
    if not event.ignore:
        if entry not in books.ignored:
            raise NotFound(f"Ignore override for PID {event.pid} on GPU {event.gpu} was not found")
        books.ignored.remove(entry)
    elif event.gpu >= len(books.machine.gpus):
        raise Invalid(f"Invalid GPU index {event.gpu} (scheduler does not manage that GPU)")
    elif all(process.pid != event.pid for process in books.machine.gpus[event.gpu].processes):
        raise Invalid(f"PID {event.pid} is not currently running on GPU {event.gpu}")
    else:
        books.ignored.add(entry)


def drain(books: Books, event: events.Drain, now: float) -> None:
    books.set_controls(draining=event.draining)


def shutting_down(books: Books, event: events.ShuttingDown, now: float) -> None:
    books.is_shutting_down = True


def _check_named(scope: Scope, name: str) -> None:
    if scope in (Scope.USER, Scope.PROJECT) and not name:
        raise Invalid(f"'name' is required for scope '{scope.capitalize()}'")


def set_quota(books: Books, event: events.SetQuota, now: float) -> None:
    _check_named(event.scope, event.name)
    if event.limits == NO_LIMITS:
        raise Invalid("at least one limit field must be provided")
    quotas = books.controls.quotas
    merged = event.limits.over(quotas.entry(event.scope, event.name))
    books.set_controls(quotas=quotas.with_entry(event.scope, event.name, merged))


def remove_quota(books: Books, event: events.RemoveQuota, now: float) -> None:
    _check_named(event.scope, event.name)
    quotas = books.controls.quotas
    if quotas.entry(event.scope, event.name) == NO_LIMITS:
        raise NotFound("no matching quota override")
    books.set_controls(quotas=quotas.with_entry(event.scope, event.name, NO_LIMITS))


def _check_reservation(event: events.Reserve, total: int, now: float) -> None:
    if event.count is None and event.indices is None:
        raise Invalid("Must specify either gpu_count or gpu_indices")
    if event.count is not None and event.indices is not None:
        raise Invalid("Cannot specify both gpu_count and gpu_indices")
    if event.indices == ():
        raise Invalid("gpu_indices cannot be empty")
    if event.count == 0:
        raise Invalid("GPU count must be greater than 0")
    if event.count is not None and event.count > total:
        raise Invalid(f"Requested {event.count} GPUs but only {total} GPUs available")
    for position, index in enumerate(event.indices or ()):
        if index >= total:
            raise Invalid(f"GPU index {index} is out of range (available: {f'0-{total - 1}' if total else 'none'})")
        if event.indices and index in event.indices[:position]:
            raise Invalid(f"GPU index {index} is given twice")
    if event.duration <= 0:
        raise Invalid("Duration must be greater than 0")
    if event.start < now - _CLOCK_SLACK_SECS or event.start + event.duration <= now:
        raise Invalid("Start time cannot be in the past")
    if not event.user.strip():
        raise Invalid("A reservation needs a user")


def reserve(books: Books, event: events.Reserve, now: float) -> None:
    total = len(books.machine.gpus)
    _check_reservation(event, total, now)
    new = Reservation(
        id=books.controls.next_reservation_id,
        user=event.user,
        start=event.start,
        end=event.start + event.duration,
        created_at=now,
        count=event.count or 0,
        indices=tuple(sorted(event.indices or ())),
    )
    current = [reservation for reservation in books.controls.reservations if reservation.end > now]
    if sum(reservation.cancelled_at is None for reservation in current) >= MAX_RESERVATIONS:
        raise Invalid(f"At most {MAX_RESERVATIONS:,} reservations can be in force or ahead; join or cancel some")
    calendar.check_fits(new, current, total)
    books.set_controls(
        reservations=tuple(sorted([*current, new], key=lambda reservation: (reservation.start, reservation.id))),
        next_reservation_id=new.id + 1,
    )
    books.out.reservation = new
    for tenant in books.tenants.values():
        if tenant.shape.user != new.user and tenant.end > new.start and set(tenant.gpus) & set(new.indices):
            books.out.warn(f"job {tenant.job.id} of {tenant.shape.user} may still run on these GPUs; it is not stopped")


def cancel_reservation(books: Books, event: events.CancelReservation, now: float) -> None:
    reservations = books.controls.reservations
    old = next((reservation for reservation in reservations if reservation.id == event.reservation), None)
    if old is None:
        raise NotFound(f"Reservation {event.reservation} not found")
    if old.cancelled_at is not None or old.end <= now:
        raise Conflict(f"Reservation already {old.status(now).lower()}")
    cancelled = books.out.reservation = structs.replace(old, cancelled_at=now)
    books.set_controls(reservations=tuple(cancelled if other is old else other for other in reservations))

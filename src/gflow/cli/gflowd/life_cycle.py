"""Starting, stopping and asking after the daemon."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from contextlib import suppress

from gflow import sockets
from gflow.cli import program
from gflow.cli.gflowd import systemd
from gflow.cli.gflowd.overrides import daemon_arguments, given_overrides
from gflow.cli.gflowd.units import NAME, Installed
from gflow.client import daemon_control
from gflow.client.client import Client
from gflow.client.transport import ConnectionLost, NoDaemon
from gflow.config import lock, premises
from gflow.config.paths import StateDir
from gflow.config.sources import NO_TOKENS
from gflow.model.errors import Conflict, Invalid, NotFound, Unavailable
from gflow.model.text import printable
from gflow.model.units import format_span


def _client(options: Namespace) -> Client:
    """These commands ask how things stand, so they do not wait for a daemon to come back."""
    client = program.client_for(options)
    client.transport.wait_secs = 0
    return client


def foreground(options: Namespace) -> int:
    os.execv(sys.executable, daemon_control.daemon_command(daemon_arguments(options)))


def start(options: Namespace) -> int:
    return _start(options, systemd.hosting_unit())


def _check_unit(options: Namespace, unit: Installed) -> None:
    """A unit's options are fixed, and starting without the ones given could put jobs on the wrong GPUs."""
    if given_overrides(options) or (hasattr(options, "config") and os.path.abspath(options.config) != unit.config):
        raise Conflict(f"systemd starts gflowd with the options in {unit.path}; give these to gflowd service install")
    daemon_control.check_configuration([f"--config={unit.config}"] if unit.config else [])


def _start(options: Namespace, unit: Installed | None) -> int:
    if unit is not None and lock.holder(StateDir()) is None:
        _check_unit(options, unit)
        manager = systemd.Manager()
        manager.do("start", NAME)
        manager.until_answering(unit.config)
        print("gflowd started (systemd user service).")
        return 0
    pid = daemon_control.start(_client(options), daemon_arguments(options))
    print("gflowd is already running." if pid is None else f"gflowd started (direct mode, PID {pid}).")
    if pid is None and given_overrides(options):
        program.warn(["its options are unchanged; gflowd restart applies new ones"])
    return 0


def _check_may_stop(options: Namespace) -> None:
    if lock.holder(StateDir()) is None:
        with suppress(Invalid):  # a broken configuration must not keep anyone from stopping
            daemon_control.check_not_roots(_client(options))


def stop(options: Namespace) -> int:
    _check_may_stop(options)
    _stop(systemd.hosting_unit())
    if lock.holder(state := StateDir()) is None:
        premises.remove_sockets(state)
    return 0


def _stop(unit: Installed | None) -> int:
    if unit is not None:
        systemd.Manager().do("stop", NAME)
    daemon_control.stop()
    print("gflowd stopped.")
    return 0


def _check_has_tokens(client: Client) -> None:
    """So that a working daemon is not stopped for one that would refuse to start."""
    if not sockets.is_loopback(client.config.host):
        with suppress(Unavailable, NotFound):
            if not client.call("GET", "/tokens"):
                raise Invalid(NO_TOKENS.format(host=client.config.host))


def restart(options: Namespace) -> int:
    _check_may_stop(options)
    if (unit := systemd.hosting_unit()) is not None:
        _check_unit(options, unit)
    else:
        daemon_control.check_configuration(daemon_arguments(options))
    _check_has_tokens(_client(options))
    return _stop(unit) or _start(options, unit)


def reload(options: Namespace) -> int:
    client = _client(options)
    program.warn(daemon_control.reload(client, given_overrides(options)))
    print("gflowd reloaded successfully.")
    return 0


def status(options: Namespace) -> int:
    client = _client(options)
    try:
        status = client.call("GET", "/status")
    except (NoDaemon, ConnectionLost):
        holder = lock.holder(StateDir())
        print("Status: Not running" if holder is None else "Status: Not Running")
        if holder is not None:
            print(f"PID {holder.pid} on {holder.host} has the state directory, and port {holder.port}.")
        return 1
    fault = status.get("store_fault")
    print("Status: Unhealthy" if fault else "Status: Running")
    lines = {
        "Hosting": f"{client.transport.address}, state in {status.get('state_dir', 'an unknown directory')}",
        "Version": status["version"],
        "PID": status["pid"],
        "Uptime": format_span(status["uptime_secs"]),
        "Executor": status["executor"],
        "GPUs": f"{status['gpu_total']} total, {status['gpu_available']} available",
        "Problem": fault or status.get("gpu_fault"),
        "Draining": status.get("draining") and "no job starts until gctl resume",
    }
    print("".join(f"{name + ':':<11}{printable(str(value))}\n" for name, value in lines.items() if value), end="")
    return 1 if fault else 0

"""The daemon's process, from its lock to its last reply."""

import asyncio
import gc
import json
import logging
import logging.handlers
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from io import TextIOWrapper

import uvloop
from aiohttp import web

from gflow import __version__
from gflow.backends.local.backend import is_inside_a_job
from gflow.config import lock, premises
from gflow.config.paths import StateDir
from gflow.config.sources import NO_TOKENS
from gflow.daemon import importing, listeners, settings, stock_lock
from gflow.daemon import options as process_options
from gflow.daemon.api.app import make_app
from gflow.daemon.doorway import Doorway
from gflow.daemon.service import Service
from gflow.machine import open_files
from gflow.model.errors import GflowError, Invalid
from gflow.model.text import printable
from gflow.store import damage

log = logging.getLogger("gflow.daemon")

_LOG_BYTES, _LOGS_KEPT = 16 << 20, 4
_FAREWELL_SECS = 0.25


class _PrivateLog(logging.handlers.RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", errors=self.errors, opener=premises.open_private)


def _set_up_logging(state: StateDir, options: Namespace) -> None:
    handlers: list[logging.Handler] = [
        _PrivateLog(state.daemon_log, maxBytes=_LOG_BYTES, backupCount=_LOGS_KEPT, errors="backslashreplace")
    ]
    if not options.detached:
        handlers.append(logging.StreamHandler())
    logging.raiseExceptions = False
    level = logging.INFO - 10 * max(-2, min(1, options.verbosity))
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)


def _report(options: Namespace, **report: object) -> None:
    """Tells whoever started the daemon. Anything but progress is the last word."""
    if options.report_fd is not None:
        with suppress(OSError):
            os.write(options.report_fd, json.dumps(report).encode() + b"\n")
        if "progress" not in report:
            os.close(options.report_fd)
            options.report_fd = None
    elif "error" in report:
        print(f"Error: {printable(str(report['error']))}", file=sys.stderr)


def _check_exposure(endpoints: listeners.Endpoints, service: Service) -> list[str]:
    if endpoints.is_public and not service.engine.books.controls.tokens:
        raise Invalid(NO_TOKENS.format(host=endpoints.host))
    if endpoints.is_public and endpoints.tls is None:
        return [f"tokens reach {endpoints.host} unencrypted; set tls.certificate"]
    return []


async def _serve(
    state: StateDir, checked: settings.Checked, bound: list[socket.socket], options: Namespace
) -> Namespace | None:
    """Returns the options to begin again with, or None to exit."""
    ends: asyncio.Queue[Namespace | None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        asyncio.get_running_loop().add_signal_handler(number, ends.put_nowait, None)

    def reload(overrides: Mapping[str, str | None]) -> list[str]:
        anew = process_options.for_reload(options, overrides)
        rechecked = process_options.configuration(anew)
        settings.parse_allowed(anew.gpus or "")
        if checked.endpoints[:3] != rechecked.endpoints[:3]:
            raise Invalid("A reload cannot change daemon.host, daemon.port or tls.port; use gflowd restart")
        ends.put_nowait(anew)
        return rechecked.warnings

    descriptors = open_files.raise_limit()
    gc.disable()  # loading a long queue makes many objects and no garbage
    service = Service(state, checked, reload)
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000, 20, 50)  # at the defaults, a large submission spends a third of its time here
    try:
        exposure = [] if options.inherit else _check_exposure(checked.endpoints, service)
        flag = None if options.gpus is None else settings.parse_allowed(options.gpus) or ()
        app = make_app(service)  # what listens to the engine must be there for the endings that it finds
        warnings = checked.warnings + exposure + await service.start(flag)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_FAREWELL_SECS, handler_cancellation=True)
        await runner.setup()
        assert runner.server is not None
        doorway = Doorway(runner.server, descriptors)
        for listener in bound:
            await doorway.open(listener.dup(), checked.endpoints.context_for(listener))
        for warning in warnings:
            log.warning("%s", warning)
        log.info("gflowd %s serves %s on port %d", __version__, state.root, checked.settings.daemon.port)
        _report(options, pid=os.getpid(), warnings=warnings)
        anew = await ends.get()
        log.info("%s; running jobs go on", "Reloading" if anew else "Stopping")
        doorway.close()
        await runner.cleanup()
        return anew if ends.empty() else ends.get_nowait()
    finally:
        service.close()


def _take_place(state: StateDir, checked: settings.Checked, inherited: list[int]) -> tuple[int, list[socket.socket]]:
    """The lock and the listeners."""
    if not inherited:
        return lock.acquire(state, checked.endpoints.port), listeners.open_listeners(state, checked.endpoints)
    for descriptor in inherited:
        os.set_inheritable(descriptor, False)
    with suppress(ChildProcessError):  # the helpers of the program that this one replaced
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return inherited[0], [socket.socket(fileno=descriptor) for descriptor in inherited[1:]]


def _run(options: Namespace) -> None:
    checked = process_options.configuration(options)
    state = StateDir()
    if is_inside_a_job(state):
        raise Invalid(
            "gflowd cannot be started from inside one of its jobs, whose end would take it and all later jobs along;"
            " start it from another terminal, or use gflowd reload"
        )
    if options.check:
        return
    state.create()
    held, bound = _take_place(state, checked, options.inherit)
    try:
        os.chdir("/")
        _set_up_logging(state, options)

        def tell(text: str) -> None:
            log.info("%s", text)
            _report(options, progress=text)

        importing.import_at_first_start(state, checked, tell)
        premises.prepare(state)
        stock_lock.hold_if_free()
        with suppress(FileNotFoundError):
            os.unlink(state.stopped_mark)
        damage.refuse_if_emptied(state.database, state.logs)
        with damage.explained(state.database):
            anew = uvloop.run(_serve(state, checked, bound, options))
        if anew:
            open_files.set_limit(open_files.INHERITED)
            process_options.become_anew(anew, [held, *(listener.fileno() for listener in bound)])
    except GflowError:  # it will not come back by itself
        premises.remove_sockets(state)
        raise


def main() -> int:
    options = process_options.parse()
    try:
        _run(options)
    except GflowError as error:
        _report(options, error=str(error), already_running=isinstance(error, lock.Held))
        return 1
    except OSError as error:
        _report(options, error=f"gflowd cannot start: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

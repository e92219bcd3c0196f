"""The daemon's process. `gflowd` starts it, and these options are for `gflowd` alone."""

import argparse
import asyncio
import gc
import json
import logging
import logging.handlers
import os
import signal
import socket
import sys
from contextlib import suppress

import uvloop
from aiohttp import web

from gflow import __version__
from gflow.config import lock
from gflow.config.paths import StateDir
from gflow.config.sources import Config
from gflow.daemon import listeners, settings
from gflow.daemon.api.app import make_app
from gflow.daemon.service import Service
from gflow.model.errors import Conflict, GflowError
from gflow.model.text import printable

log = logging.getLogger("gflow.daemon")

_LOG_BYTES, _LOGS_KEPT = 16 << 20, 4
_FAREWELL_SECS = 0.25


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for option in ("--config", "--gpus", "--gpu-allocation-strategy", "--gpu-poll-interval-secs"):
        parser.add_argument(option)
    parser.add_argument("--verbosity", type=int, default=0)
    parser.add_argument("--check", action="store_true", help="only check the configuration")
    parser.add_argument("--report-fd", type=int, help="gets one JSON line when the daemon is up, or has failed")
    return parser.parse_args()


def _set_up_logging(state: StateDir, options: argparse.Namespace) -> None:
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(
            state.daemon_log, maxBytes=_LOG_BYTES, backupCount=_LOGS_KEPT, errors="backslashreplace"
        )
    ]
    if options.report_fd is None:
        handlers.append(logging.StreamHandler())
    logging.raiseExceptions = False
    level = logging.INFO - 10 * max(-2, min(1, options.verbosity))
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)


def _report(options: argparse.Namespace, **report: object) -> None:
    if options.report_fd is not None:
        with suppress(OSError), os.fdopen(options.report_fd, "w") as pipe:
            print(json.dumps(report), file=pipe)
        options.report_fd = None
    elif "error" in report:
        print(f"Error: {printable(str(report['error']))}", file=sys.stderr)


async def _serve(
    state: StateDir, checked: settings.Checked, bound: list[socket.socket], options: argparse.Namespace
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    gc.disable()  # loading a long queue makes many objects and no garbage
    service = Service(state, checked)
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000, 20, 50)  # at the defaults, a large submission spends a third of its time here
    try:
        flag = None if options.gpus is None else settings.parse_allowed(options.gpus) or ()
        warnings = checked.warnings + await service.start(flag)
        runner = web.AppRunner(
            make_app(service), access_log=None, shutdown_timeout=_FAREWELL_SECS, handler_cancellation=True
        )
        await runner.setup()
        for listener in bound:
            await web.SockSite(runner, listener, backlog=listeners.BACKLOG).start()
        for warning in warnings:
            log.warning("%s", warning)
        log.info("gflowd %s serves %s on port %d", __version__, state.root, checked.settings.daemon.port)
        _report(options, pid=os.getpid(), warnings=warnings)
        await stop.wait()
        log.info("Stopping; running jobs go on")
        await runner.cleanup()
    finally:
        service.close()
        listeners.remove_sockets(state)


def main() -> int:
    options = _parse()
    try:
        config = Config(options.config)
        for key in ("gpu_allocation_strategy", "gpu_poll_interval_secs"):
            if getattr(options, key) is not None:
                config.add(f"--{key.replace('_', '-')}", ["daemon", key], getattr(options, key))
        checked = settings.check(config)
        if options.check:
            return 0
        state = StateDir()
        state.create()
        lock.acquire(state, config.port)
        config.remember(state)
        bound = listeners.open_listeners(state, config.host, config.port)
        with suppress(FileNotFoundError):
            os.unlink(state.stopped_mark)
        os.chdir("/")
        _set_up_logging(state, options)
        uvloop.run(_serve(state, checked, bound, options))
    except GflowError as error:
        _report(options, error=str(error), already_running=isinstance(error, Conflict))
        return 1
    except OSError as error:
        _report(options, error=f"gflowd cannot start: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

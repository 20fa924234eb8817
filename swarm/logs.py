"""The log of unexpected exceptions. Each process has a file of its own, which appears with its first entry."""

import datetime
import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

import platformdirs

from swarm.errors import SwarmError, describe, without_secrets

LOG_DIR = "SWARM_LOG_DIR"
_MAX_FILE_BYTES = 10 << 20  # One full file is kept beside the current one.

logger = logging.getLogger("swarm.errors")
logger.addHandler(logging.NullHandler())  # Without a handler, Python would print every entry on the terminal.
logger.propagate = False  # Other handlers would not take the secrets out.


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        # An exception may quote a peer or a data row, whose control characters must not reach a terminal.
        lines = without_secrets(super().format(record)).splitlines()
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


class _Process:
    """Who this process is, and where its entries go."""

    name = "swarm"
    file: RotatingFileHandler | None = None


def name_process(name: str) -> None:
    """Set the name that entries begin with, such as `worker w-1a2b`."""
    _Process.name = name


class _TerminalHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, as a running command replaces it with one that cannot block."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")


def show_on_terminal() -> None:
    """Also print entries on standard error, as `--verbose` asks."""
    handler = _TerminalHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)


def _open_file() -> Path | None:
    """Return this process's log file, or None if it cannot be written."""
    if _Process.file is None:
        folder = Path(os.environ.get(LOG_DIR) or platformdirs.user_log_path("swarm")).expanduser()
        path = folder / f"{datetime.date.today()}-{_Process.name.replace(' ', '-')}-{os.getpid()}.log"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _Process.file = RotatingFileHandler(path, maxBytes=_MAX_FILE_BYTES, backupCount=1, encoding="utf-8")
        except OSError:
            return None
        _Process.file.setFormatter(_Formatter())
        logger.addHandler(_Process.file)
    return Path(_Process.file.baseFilename)


def _shown(path: Path) -> str:
    """Messages travel to other people's machines, so they leave out the name of the home folder."""
    home = Path(os.path.expanduser("~"))
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)


def log_exception(error: BaseException, doing: str) -> str:
    """Log an exception's traceback, and return one line for the user that says where it is.

    `doing` completes "failed while ...". A `SwarmError` already explains itself, so it is only described.
    """
    if isinstance(error, SwarmError):
        return describe(error)
    path = _open_file()
    logger.error("%s failed while %s", _Process.name, doing, exc_info=error)
    return f"{describe(error)} {_place_of_traceback(path)}"


def log_traceback(text: str) -> str:
    """Log the traceback of a user's code, and return where it is."""
    path = _open_file()
    logger.error("%s", text)
    return _place_of_traceback(path)


def _place_of_traceback(path: Path | None) -> str:
    if path is None:
        return f"(no log file can be written on {socket.gethostname()}; set {LOG_DIR})"
    return f"(traceback in {_shown(path)} on {socket.gethostname()})"


def log_remote(worker: str, entry: str) -> None:
    """Keep a copy of a worker's entry, as its machine and its own log may be gone at any moment."""
    _open_file()
    logger.error("from worker %s: %s", worker, entry)


class _GrpcErrors(logging.Handler):
    """gRPC answers an exception in a handler with one line, and logs the rest where nobody looks."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            log_exception(record.exc_info[1], "answering a call")


def catch_unhandled() -> None:
    """Log the exceptions that end a thread or a gRPC handler. Only swarm's own processes call this."""

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
            name = failure.thread.name if failure.thread else "unknown"
            print("swarm:", log_exception(failure.exc_value, f"running the thread {name}"), file=sys.stderr)

    threading.excepthook = on_thread_error
    logging.getLogger("grpc._server").addHandler(_GrpcErrors())

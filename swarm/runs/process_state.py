"""What a run changes in its process while it lasts, and puts back."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 0.0005
# Libraries set these for themselves as they load or start. Other variables are the user's to change meanwhile.
_LIBRARY_VARIABLES = (
    *("GRPC_VERBOSITY", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_MODULE_LOADING"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "WANDB_ERROR_REPORTING", "WANDB_SERVICE"),
)


class _Switching:
    """Runs on several threads share the interpreter's one switch interval."""

    lock = threading.Lock()
    runs = 0
    before = 0.0


@contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Keep the thread that prepares a batch from holding up the coordinator's commands."""
    with _Switching.lock:
        if not _Switching.runs:
            _Switching.before = sys.getswitchinterval()
            sys.setswitchinterval(min(_Switching.before, _SWITCH_SECONDS))
        _Switching.runs += 1
    try:
        yield
    finally:
        with _Switching.lock:
            _Switching.runs -= 1
            if not _Switching.runs:
                sys.setswitchinterval(_Switching.before + 1e-7)  # It is rounded down to whole microseconds.


@contextmanager
def library_variables_removed() -> Iterator[None]:
    """After the block, remove the variables that libraries have added to the environment in it."""
    absent = [name for name in _LIBRARY_VARIABLES if name not in os.environ]
    try:
        yield
    finally:
        for name in absent:
            os.environ.pop(name, None)


@contextmanager
def fatal_signals_put_off(stop: Callable[[], None]) -> Iterator[None]:
    """Have a SIGTERM or SIGHUP that would kill the process call `stop`, and kill it after the block."""
    numbers = []
    if threading.current_thread() is threading.main_thread():
        known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        numbers = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]
    received = []

    def put_off(number: int, _frame: object) -> None:
        received.append(number)
        stop()

    for number in numbers:
        signal.signal(number, put_off)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is put_off:
                signal.signal(number, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)

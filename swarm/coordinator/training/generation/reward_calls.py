"""Calling a user's reward function as TRL does. As a program, it imports some and answers calls on its pipes.

The pipes carry pickles, which is safe only because they join a coordinator to its own child.
"""

import asyncio
import functools
import hashlib
import importlib
import inspect
import json
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from swarm.errors import describe


class Outcome(NamedTuple):
    """What came of one call."""

    rewards: list[float | None]
    metrics: list[tuple[str, float]]  # What the function gave to `log_metric`.
    error: str = ""
    trace: str = ""
    source: str = ""  # An import gives the function's `source_digest`.


def source_digest(function: Callable[..., Any], whole_file: bool) -> str:
    """Hash a function's source, as far as it can be found, and a partial one's plain arguments."""
    text = ""
    while isinstance(function, functools.partial):
        text += json.dumps([function.args, function.keywords], skipkeys=True, default=lambda each: type(each).__name__)
        function = function.func
    defined = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    with suppress(OSError, TypeError, ValueError):
        text += Path(inspect.getfile(defined)).read_text("utf-8") if whole_file else inspect.getsource(defined)
    return hashlib.sha256(text.encode()).hexdigest()


def _failure(error: BaseException) -> Outcome:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if not frame.filename.startswith(("<frozen", sys.base_prefix, sys.prefix))]
    place = f", in line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
    return Outcome([], [], f"raised {describe(error)}{place}", "".join(traceback.format_exception(error)))


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A function without `**kwargs` gets only the arguments that it names."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return arguments
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _as_rewards(returned: Any) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(values, str | bytes | Mapping) or any(isinstance(value, str | bytes) for value in values):
        raise TypeError
    return [None if value is None else float(value) for value in values]


class Caller:
    """Makes one call at a time. Coroutines share an event loop, as the clients that they keep are bound to it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Outcome:
        metrics: list[tuple[str, float]] = []
        loggers = {
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda *_args, **_kwargs: None,
        }
        try:
            returned = function(**_accepted(function, {**arguments, **loggers}))
            if inspect.isawaitable(returned):
                self._loop = self._loop or asyncio.new_event_loop()
                returned = self._loop.run_until_complete(returned)
            if inspect.isgenerator(returned) or isinstance(returned, map):
                returned = list(returned)
        except BaseException as error:  # Code that a reward runs may well call `exit`.
            return _failure(error)
        try:
            return Outcome(_as_rewards(returned), metrics)
        except (TypeError, ValueError, OverflowError):
            return Outcome([], [], f"returned {repr(returned)[:80]}, and not a list with a number for each completion")

    def close(self) -> None:
        if self._loop and not self._loop.is_running():
            self._loop.close()


def _load(path: str, files: dict[str, dict[str, Any]]) -> Any:
    """Functions of one file share its globals."""
    source, _, attributes = path.rpartition(":")
    first, *rest = attributes.split(".")
    if source.endswith(".py") and source not in files:
        file = Path(source).expanduser().absolute()
        sys.path.insert(0, str(file.parent))
        files[source] = runpy.run_path(str(file), run_name=file.stem)
    names = files.get(source) or vars(importlib.import_module(source))
    if first not in names:
        raise ImportError(f"{source} has no {first}")
    found = names[first]
    for attribute in rest:
        found = getattr(found, attribute)
    if not callable(found):
        raise TypeError(f"{attributes} is not a function")
    return found


def main() -> None:
    """Answer each (path, arguments) with an `Outcome`'s fields. Without arguments, the function is only imported."""
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a function prints must not be taken for an answer, or for one of the run's events.
    sys.stdout = sys.stderr
    sys.path.insert(0, os.getcwd())
    caller = Caller()
    files: dict[str, dict[str, Any]] = {}
    while requests.peek(1):
        path, arguments = pickle.load(requests)
        try:
            function = _load(path, files)
            if arguments is None:
                outcome = Outcome([], [], source=source_digest(function, whole_file=True))
            else:
                outcome = caller.call(function, arguments)
        except BaseException as error:
            outcome = _failure(error)
        pickle.dump(tuple(outcome), answers)
        answers.flush()


if __name__ == "__main__":
    main()

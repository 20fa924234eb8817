"""A user's loss. Every machine imports its own copy, and only its name and a digest of its source travel."""

import hashlib
import importlib
import inspect
import socket
from collections.abc import Mapping
from typing import Any

from swarm.errors import InputError
from swarm.logs import log_exception
from swarm.model.losses.base import Loss

_MEANS = "targets", "sequences", "examples"
_DIGESTS: dict[type, str] = {}


def import_loss(path: str) -> type[Loss]:
    """Return the class that `package.module:Name` names."""
    module_name, _, name = path.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"objective.loss: there is no module {module_name} on {socket.gethostname()}. Code is never sent, "
                f"so install it, or put its folder on PYTHONPATH, for the coordinator and for every worker"
            ) from None
        raise InputError(f"objective.loss: importing {module_name} failed: {explain(error)}") from None
    found = getattr(module, name, None)
    if found is None:
        raise InputError(f"objective.loss: {module_name} has no {name}")
    if not (isinstance(found, type) and issubclass(found, Loss)):
        raise InputError(f"objective.loss: {path} must be a subclass of swarm.Loss")
    source_digest(found)  # The file may change once it is imported.
    return found


def make_user_loss(path: str, options: Mapping[str, Any]) -> Loss:
    kind = import_loss(path)
    try:
        loss = kind(**options)
    except Exception as error:
        raise InputError(f"objective.loss: {path} cannot be made with objective.options: {explain(error)}") from None
    if loss.mean_over not in _MEANS:
        raise InputError(f"objective.loss: mean_over must be one of {', '.join(_MEANS)}, not {loss.mean_over!r}")
    for name in ("sequence_columns", "target_columns"):
        if isinstance(getattr(loss, name), str):
            raise InputError(f"objective.loss: {name} must be a list of names, not one string")
    return loss


def source_digest(kind: type[Loss]) -> str:
    """Hash the files that define a loss and its base classes. Line endings do not count.

    A class keeps the digest of its first import, whatever becomes of its files.
    """
    if kind not in _DIGESTS:
        _DIGESTS[kind] = _present_digest(kind)
    return _DIGESTS[kind]


def require_unedited(kind: type[Loss]) -> None:
    """New workers import the files as they are now, so this process must have those too."""
    if _present_digest(kind) != source_digest(kind):
        raise InputError(
            f"objective.loss: the source of {kind.__module__}:{kind.__qualname__} has changed since this process "
            f"imported it; restart Python, or give its module to importlib.reload"
        )


def _present_digest(kind: type[Loss]) -> str:
    digest = hashlib.sha256()
    for each in kind.__mro__:
        if each.__module__.partition(".")[0] in ("swarm", "builtins"):
            continue
        try:
            with open(inspect.getsourcefile(each) or inspect.getfile(each), "rb") as file:
                digest.update(file.read().replace(b"\r\n", b"\n"))
        except (OSError, TypeError):  # It is in an archive, or built in.
            digest.update(each.__qualname__.encode())
    return digest.hexdigest()[:16]


def explain(error: BaseException) -> str:
    """Describe an error of the user's code with its last line there. The log gets the traceback."""
    if isinstance(error, Exception):
        log_exception(error, "running the user's loss")
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    packages = [frame.frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    own = [frame for frame, name in zip(frames, packages, strict=True) if name not in ("swarm", "torch", "importlib")]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"

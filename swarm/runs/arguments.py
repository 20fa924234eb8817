"""A run's settings, from the arguments of `swarm.train`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swarm.errors import InputError
from swarm.runs.rows import are_rows, write_rows
from swarm.settings import TrainSettings, parse_settings
from swarm.settings.parsing import read_run_file, set_key

Run = str | os.PathLike[str] | Mapping[str, Any] | None
_SOURCES = {"data": "data", "eval": "eval_data"}  # The sections that take rows, and the names that messages give them.


class _Rows:
    """Stands for rows in the settings until every override is applied."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


def _plain(value: Any, key: str = "") -> Any:
    """Return a copy as YAML would have it, so that overrides leave the caller's dict alone."""
    section, _, last = key.partition(".")
    if section in _SOURCES and last in ("", "path") and are_rows(value):
        return _Rows(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}" if key else str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{key}.*") for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _merge(values: dict[str, Any], key: str, value: Any) -> None:
    """A dict changes only the keys that it has, and a path or rows change only their section's `path`."""
    if key in _SOURCES and isinstance(value, str | list | _Rows):
        key += ".path"
    if not isinstance(value, dict) or not value:
        set_key(values, key, value)
        return
    for name, item in value.items():
        _merge(values, f"{key}.{name}", item)


def settings_of(run: Run, overrides: Mapping[str, Any], scratch: Path) -> TrainSettings:
    """Return the settings of a file or a dict with overrides. Rows among them are written to `scratch`."""
    if isinstance(run, str | os.PathLike):
        values = read_run_file(Path(run))
    elif run is None or isinstance(run, Mapping):
        values = _plain(run or {})
    else:
        raise InputError(f"a run is a run file's path or a dict, not a {type(run).__name__}")
    for section in _SOURCES:
        if isinstance(values.get(section), str | list | _Rows):
            values[section] = {"path": values[section]}
    for key, value in overrides.items():
        _merge(values, key, _plain(value, key))
    files = {}
    for section, name in _SOURCES.items():
        source = values.get(section)
        if isinstance(source, dict) and isinstance(source.get("path"), _Rows):
            path = scratch / f"{name}.jsonl"
            files[path] = source["path"].rows
            source.update(path=str(path), split=None, subset=None)
    settings = parse_settings(values)  # It comes first, as the rows may take long.
    for path, rows in files.items():
        write_rows(rows, path)
    return settings

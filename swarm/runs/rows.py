"""Rows from Python, written as JSON Lines, so that they are read, checked and resumed as a file's are."""

import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from swarm.errors import InputError, describe


def _is_a(value: Any, package: str, name: str) -> bool:
    """Recognise a class of a package that need not be installed."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


def are_rows(value: Any) -> bool:
    """Whether a value stands for rows, and not for a section of the run file or for paths."""
    if _is_a(value, "datasets", "DatasetDict") or _is_a(value, "datasets", "IterableDatasetDict"):
        return True
    if isinstance(value, list | tuple):
        return not value or not all(isinstance(item, str | os.PathLike) for item in value)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls. The reader of Parquet drops them too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _each_row(rows: Any, name: str) -> Iterator[Any]:
    if isinstance(rows, Mapping):
        raise InputError(f"{name} has the splits {', '.join(map(str, rows))}; give one, as in dataset['train']")
    if not isinstance(rows, Sized):
        raise InputError(f"{name} is a stream, which a resume could not repeat; give a list, a Dataset or a path")
    if _is_a(rows, "pandas", "DataFrame"):
        rows = rows.astype(object).where(rows.notna(), None)  # type: ignore[attr-defined]
        return iter(rows.to_dict("records"))
    if _is_a(rows, "datasets", "Dataset"):
        dataset: Any = rows
        if dataset.format["type"] not in (None, "custom"):  # Tensors would only be turned back into lists.
            dataset = dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
        return ({column: _without_nulls(cell) for column, cell in row.items()} for row in dataset)
    return iter(rows)  # type: ignore[call-overload]


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # These are the arrays and scalars of NumPy and torch.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__}")


def _line(row: Any, where: str) -> str:
    if not isinstance(row, Mapping):
        raise InputError(f"{where} is a {type(row).__name__}; a row is a dict, such as {{'text': '...'}}")
    try:
        return json.dumps(dict(row), default=_as_json) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} holds a value that JSON cannot ({error}); remove that column") from None


def write_rows(rows: Any, path: Path) -> str:
    """Write rows to a file that is named after the argument that they came in, and return its path."""
    name = path.stem
    count = 0
    try:
        with path.open("w", encoding="ascii", newline="") as file:
            for count, row in enumerate(_each_row(rows, name), 1):
                file.write(_line(row, f"{name}[{count - 1}]"))
    except OSError as error:
        raise InputError(f"cannot copy {name} to {path.parent}, which TMPDIR moves: {describe(error)}") from None
    if not count:
        raise InputError(f"{name} has no rows")
    return str(path)

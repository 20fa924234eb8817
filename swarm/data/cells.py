"""The values in a row's cells, as files of different formats hold them."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

from swarm.errors import BadRow


def normalized(name: str) -> str:
    return name.strip().casefold()


def brief(value: Any) -> str:
    return repr(value)[:60]


def is_null(cell: Any) -> bool:
    """pandas writes NaN for a missing value."""
    return cell is None or (type(cell) is float and math.isnan(cell))


def is_empty(cell: Any) -> bool:
    """A table has no null, so its missing values are empty text."""
    return not cell if type(cell) in (str, list, dict) else is_null(cell)


def as_text(cell: Any, name: str) -> str:
    if type(cell) in (int, float) and not is_null(cell):
        return str(cell)
    if not isinstance(cell, str):
        raise BadRow(f"{name} must be text, not {brief(cell)}")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise BadRow(f"{name} holds half of a surrogate pair") from None
    return cell


def parsed(cell: Any, name: str) -> Any:
    """Return the list or the object that a cell holds, which may be as JSON text."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        hint = "; lists and objects must be JSON, and not as Python prints them" if "{'" in cell[:200] else ""
        raise BadRow(f"{name} is not valid JSON: {brief(cell)}{hint}") from None


def as_list(cell: Any, name: str) -> list[Any]:
    value = parsed(cell, name)
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow(f"{name} must be a list, not {brief(value)}")
    return value


def as_object(cell: Any, name: str) -> dict[str, Any]:
    value = parsed(cell, name)
    if not isinstance(value, dict):
        raise BadRow(f"{name} must be an object, not {brief(value)}")
    return value


class Cells:
    """A row's cells by their normalized names. Those that are never taken are the row's ignored columns."""

    def __init__(self, row: dict[str, Any], columns: Mapping[str, str], is_table: bool) -> None:
        self.is_table = is_table  # Its lists are JSON text.
        self._row = row
        self.stored = _normalized_names(tuple(row))
        self.unused = dict(zip(self.stored, row.values(), strict=True))
        if len(self.unused) < len(row):
            raise BadRow("two columns have the same name but for case or spaces")
        self._cells = self.unused.copy()
        self._columns = columns
        if columns:
            for stored in columns.values():  # A mapped column has no other meaning.
                self._cells.pop(stored, None)
            self._cells |= {name: self.unused.get(stored) for name, stored in columns.items()}
        self.warnings: list[str] = []

    def peek(self, *names: str) -> Any:
        """Return the first of these cells that is not null."""
        for name in names:
            if name in self._cells and not is_null(cell := self._cells[name]):
                return cell
        return None

    def take(self, *names: str) -> Any:
        """Return the first of these cells that is not empty, or else one that is."""
        for name in names:
            if name in self._cells and not is_empty(cell := self._cells[name]):
                self.unused.pop(self._columns.get(name, name), None)
                return cell
        return self.peek(*names)

    def hide(self, stored: str) -> None:
        """Count a column as used, and give it no other meaning."""
        self.unused.pop(stored, None)
        self._cells.pop(stored, None)

    def unpack(self, name: str, key: str, ignored: tuple[str, ...] = ()) -> None:
        """If a cell is an object with this key, treat its fields as columns."""
        cell = self.peek(name)
        if self.is_table and isinstance(cell, str) and cell.startswith("{") and f'"{key}"' in cell:
            cell = parsed(cell, name)
        if isinstance(cell, dict) and key in cell:
            self.hide(name)
            fields = {normalized(field): value for field, value in cell.items() if field not in ignored}
            self._cells |= fields
            self.unused |= fields

    @property
    def present(self) -> str:
        """The row's columns, for an error message."""
        names = (f"{name!r} (null)" if is_null(cell) else repr(name) for name, cell in self._row.items())
        return ", ".join(names)[:300] or "nothing"

    def take_text(self, *names: str) -> str:
        cell = self.take(*names)
        return "" if cell is None else as_text(cell, names[0])


@functools.lru_cache(256)
def _normalized_names(names: tuple[str, ...]) -> list[str]:
    return [normalized(name) for name in names]

"""Columns of numbers that a loss reads: one for each row, or some for each of its targets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from swarm.data.cells import Cells, as_list, brief, is_empty, normalized
from swarm.data.example import Example
from swarm.errors import BadRow
from swarm.model.labels import TEACHER_IDS, TEACHER_LOG_PROBS

MAX_WIDTH = 1024  # A column has at most this many numbers for each target.
_ROUNDING = 1e-3  # A log-probability may be this far above 0.

# A record must be plain data, so it holds an array as its type, its shape and its bytes.
StoredArray = tuple[str, tuple[int, ...], bytes]


class LossColumns(NamedTuple):
    """The names of the columns that a loss reads."""

    per_sequence: Sequence[str] = ()
    per_target: Sequence[str] = ()
    ids: str | None = None  # This one of `per_target` holds token ids.

    @property
    def names(self) -> list[str]:
        return [*self.per_sequence, *self.per_target]

    def read(self, cells: Cells, vocabulary: int) -> dict[str, Any]:
        """Return the fields that these columns add to a row's record."""
        taken = {name: cells.take(normalized(name)) for name in self.names}
        if missing := [name for name, cell in taken.items() if cell is None or cell == ""]:
            hint = "; rows without a teacher's log-probabilities fit objective sft" if TEACHER_IDS in missing else ""
            raise BadRow(f"the objective needs {' and '.join(missing)}, which it lacks{hint}")
        numbers = {name: _number(taken[name], name) for name in self.per_sequence}
        arrays = {name: _array(taken[name], name, vocabulary if name == self.ids else None) for name in self.per_target}
        if TEACHER_IDS in arrays and TEACHER_LOG_PROBS in arrays:
            _check_teacher(taken, arrays[TEACHER_LOG_PROBS])
        stored = {name: (array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()}
        return {"per_sequence": numbers, "per_target": stored}


def _number(cell: Any, name: str) -> float:
    try:
        value = float(cell)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise BadRow(f"{name} must be a number, not {brief(cell)}")
    return value


def _array(cell: Any, name: str, vocabulary: int | None) -> np.ndarray:
    """Read a number or a list for each target. Short lists are padded, as `Microbatch.per_target` pads them."""
    values = as_list(cell, name)
    if values and all(isinstance(each, list) for each in values):
        width = max(map(len, values))
        if width > MAX_WIDTH or not all(values):
            raise BadRow(f"{name} must have from 1 to {MAX_WIDTH:,} numbers for each target")
        padding = 0 if vocabulary else -math.inf
        values = [each + [padding] * (width - len(each)) for each in values]
    elif vocabulary and values:
        raise BadRow(f"{name} must have a list of ids for each target, not {brief(values[0])}")
    try:
        array = np.array(values)
    except ValueError:
        array = np.array(None)
    if values and (array.dtype.kind not in ("iu" if vocabulary else "iufb") or array.ndim > 2):
        raise BadRow(f"{name} must hold {'token ids' if vocabulary else 'numbers'}, not {brief(values)}")
    if not vocabulary:
        array = array.astype("<f4")
        if not (array < math.inf).all():
            raise BadRow(f"{name} holds NaN or infinity")
        return array
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not 0 <= extreme < vocabulary:
            raise BadRow(f"{name} has {extreme}, outside the model's vocabulary of {vocabulary}")
    return array.astype("<i4")


def _check_teacher(cells: dict[str, Any], log_probs: np.ndarray) -> None:
    ids, values = (as_list(cells[name], name) for name in (TEACHER_IDS, TEACHER_LOG_PROBS))
    if is_empty(ids) and is_empty(values):
        return
    if log_probs.ndim != 2 or list(map(len, ids)) != list(map(len, values)):
        raise BadRow(f"{TEACHER_LOG_PROBS} must have one number for each of {TEACHER_IDS}")
    if log_probs.max() > _ROUNDING:
        raise BadRow(f"{TEACHER_LOG_PROBS} has {log_probs.max():.4g}, so it holds probabilities or logits, not logs")
    if not np.isfinite(log_probs).any(1).all():
        raise BadRow(f"{TEACHER_LOG_PROBS} gives some target no probability at all")


def stored_bytes(record: dict[str, Any]) -> int:
    return sum(len(data) for _, _, data in record.get("per_target", {}).values())


def with_values(example: Example, record: dict[str, Any]) -> Example:
    """Give a row's sequence, which must not be truncated yet, the values of the loss's columns."""
    arrays = {}
    for name, (dtype, shape, data) in record["per_target"].items():
        if shape[0] != example.targets:
            raise BadRow(f"{name} has entries for {shape[0]} tokens, but the row has {example.targets} targets")
        arrays[name] = np.frombuffer(data, dtype).reshape(shape)
    return example._replace(per_target=arrays, per_sequence=record["per_sequence"])

"""Sketches: a few random sums of a tensor's elements.

They are linear, so that of a sum is the sum of theirs, and the distance between two is about that between the tensors.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

WIDTH = 64
ROUNDING = 1e-3  # allows for another order of fp32 additions
Sketch = Sequence[float]


def norm(sketch: Sketch) -> float:
    return math.hypot(*sketch)


def is_finite(sketch: Sketch) -> bool:
    return math.isfinite(norm(sketch))


def total(sketches: Iterable[Sketch]) -> Sketch:
    return [sum(column) for column in zip([0.0] * WIDTH, *sketches, strict=False)]


def are_close(a: Sketch, b: Sketch, tolerance: float, scale: float = 0.0) -> bool:
    """Relative to the smaller, or to `scale` where terms have cancelled. Two that are not finite agree."""
    if len(a) != len(b) or not (is_finite(a) and is_finite(b)):
        return len(a) == len(b) and is_finite(a) == is_finite(b)
    return math.dist(a, b) <= tolerance * max(min(norm(a), norm(b)), scale)


def default_tolerance(precision: str, has_experts: bool) -> float:
    """What honest devices may differ by. Among experts, rounding can send a token to another one."""
    return {"fp32": (0.002, 0.1), "fp16": (0.05, 0.3), "bf16": (0.2, 0.4)}[precision][has_experts]


def plus(a: Sketch, b: Sketch) -> list[float]:
    return [x + y for x, y in itertools.zip_longest(a, b, fillvalue=0.0)]

"""A step's named figures, from the parts that the stages report for each microbatch."""

import itertools
import re
from collections.abc import Iterable

from swarm.scheduling.decisions import Scalars
from swarm.wire import swarm_pb2 as pb

MAX_SCALARS = 256  # A step has at most this many names.
MAX_SCALAR_VALUES = 1 << 16  # One report has at most this many numbers in all.
SCALAR_NAME = re.compile(r"[\w./-]{1,100}", re.ASCII)


def total_scalars(parts: Iterable[pb.Scalar]) -> Scalars:
    """Return the sum of each name's totals, over that of its divisors. A name whose divisor is 0 is left out."""
    by_name: dict[str, list[pb.Scalar]] = {}
    for part in parts:
        if part.name in by_name or len(by_name) < MAX_SCALARS:
            by_name.setdefault(part.name, []).append(part)
    figures: dict[str, float | list[float]] = {}
    for name, own in by_name.items():
        divisor = sum(part.divisor for part in own) if own[0].HasField("divisor") else 1
        totals = [sum(column) for column in itertools.zip_longest(*(part.totals for part in own), fillvalue=0.0)]
        if divisor and totals:
            values = [total / divisor for total in totals]
            figures[name] = values if own[0].is_vector else values[0]
    return figures

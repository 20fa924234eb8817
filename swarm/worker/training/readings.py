"""What a pass tells the coordinator: its loss, its named scalars and its scores, read from the device in one copy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from swarm.model.losses.base import Scalar
from swarm.scheduling.training.worker.interfaces import Later, Measurement
from swarm.wire import swarm_pb2 as pb
from swarm.worker.training.device_clock import read_later


def read_results(
    scalars: Mapping[str, Scalar], loss: Tensor | None = None, log_probs: Tensor | None = None
) -> Later[Measurement]:
    """Start copying a pass's results to the host. The measurement has no seconds yet."""
    values = [loss, log_probs, *(value for scalar in scalars.values() for value in scalar)]
    flat = [value.reshape(-1) for value in values if isinstance(value, Tensor)]
    if not flat:
        return lambda: _measurement(list(scalars), values)
    sizes = list(map(len, flat))
    read = read_later(flat[0] if len(flat) == 1 else torch.cat(flat))

    def wait() -> Measurement:
        parts = iter(read().split(sizes))
        on_host = [next(parts).view(each.shape).tolist() if isinstance(each, Tensor) else each for each in values]
        return _measurement(list(scalars), on_host)

    return wait


def _measurement(names: list[str], values: list[Any]) -> Measurement:
    loss, log_probs, *rest = values
    scalars = []
    for name, total, divisor in zip(names, rest[::2], rest[1::2], strict=True):
        is_vector = isinstance(total, list)
        scalars.append(
            pb.Scalar(name=name, totals=total if is_vector else [total], divisor=divisor, is_vector=is_vector)
        )
    return Measurement(0.0, loss or 0.0, scalars, log_probs or ())

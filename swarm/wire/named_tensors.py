"""The small arrays that travel inside a microbatch's message, for its loss."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from swarm.wire import swarm_pb2 as pb


def encode_named(arrays: Mapping[str, np.ndarray]) -> list[pb.NamedTensor]:
    """Whole numbers travel as int32, and all else, truth values too, as fp32."""
    encoded = []
    for name, array in arrays.items():
        is_integer = array.dtype.kind in "iu"
        data = array.astype("<i4" if is_integer else "<f4").tobytes()
        encoded.append(pb.NamedTensor(name=name, shape=array.shape, is_integer=is_integer, data=data))
    return encoded


def decode_named(tensors: Iterable[pb.NamedTensor]) -> dict[str, Tensor]:
    decoded = {}
    for tensor in tensors:
        stored, widened = ("<i4", np.int64) if tensor.is_integer else ("<f4", np.float32)
        array = np.frombuffer(tensor.data, stored).astype(widened).reshape(tuple(tensor.shape))
        decoded[tensor.name] = torch.from_numpy(array)
    return decoded

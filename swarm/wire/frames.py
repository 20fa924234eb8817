"""Messages in their envelopes, and tensors in frames."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from google.protobuf.message import Message
from torch import Tensor

from swarm.wire import swarm_pb2 as pb

FRAME_BYTES = 1 << 20  # gRPC moves this size several times faster than whole tensors
MAX_TENSOR_BYTES = 16 << 30
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

Envelope = TypeVar("Envelope", pb.Command, pb.Report, pb.Parcel)
_FIELDS: dict[type, dict[str, str]] = {
    envelope: {
        field.message_type.name: field.name
        for field in envelope.DESCRIPTOR.oneofs_by_name["body"].fields
        if field.message_type
    }
    for envelope in (pb.Command, pb.Report, pb.Parcel)
}


class BadFrame(Exception):
    pass


def wrap(envelope: type[Envelope], message: Message) -> Envelope:
    fields: dict[str, Any] = {_FIELDS[envelope][type(message).__name__]: message}
    return envelope(**fields)


def unwrap(envelope: Message) -> Any:
    if (field := envelope.WhichOneof("body")) is None:
        raise BadFrame("the message is empty, or of a kind that this release does not know")
    return getattr(envelope, field)


def to_frames(to: str, message: Message, tensor: Tensor | None) -> Iterator[pb.Frame]:
    header = wrap(pb.Parcel, message)
    header.to = to
    if tensor is None:
        yield pb.Frame(header=header)
        return
    header.tensor.CopyFrom(pb.TensorType(dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape))
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    for start in range(0, max(1, len(data)), FRAME_BYTES):
        yield pb.Frame(header=None if start else header, data=data[start : start + FRAME_BYTES].tobytes())


def from_frames(frames: Iterable[pb.Frame]) -> Iterator[tuple[str, Any, Tensor | None]]:
    """Each parcel's addressee, message and tensor."""
    frames = iter(frames)
    for frame in frames:
        header = pb.Parcel()
        header.CopyFrom(frame.header)  # a reference would keep the frame's data alive
        message = unwrap(header)
        yield header.to, message, _tensor(header.tensor, frame, frames) if header.HasField("tensor") else None


def _tensor(kind: pb.TensorType, frame: pb.Frame | None, frames: Iterator[pb.Frame]) -> Tensor:
    dtype = _DTYPES.get(kind.dtype)
    if (
        dtype is None
        or len(kind.shape) > 8
        or math.prod(max(1, n) for n in kind.shape) * dtype.itemsize > MAX_TENSOR_BYTES
    ):
        raise BadFrame(f"a tensor must be one of {', '.join(_DTYPES)} and at most {MAX_TENSOR_BYTES >> 30} GiB")
    tensor = torch.empty(tuple(kind.shape), dtype=dtype)
    unfilled = tensor.reshape(-1).view(torch.uint8).numpy().data
    while frame is not None:
        data = frame.data
        if len(data) > len(unfilled):
            raise BadFrame("a tensor has more bytes than its shape")
        unfilled[: len(data)] = data
        if not (unfilled := unfilled[len(data) :]):
            return tensor
        frame = next(frames, None)
        if frame is not None and (frame.HasField("header") or not frame.data):
            break
    raise BadFrame("a tensor is cut short")

"""Messages in their envelopes, and tensors in frames."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from google.protobuf.message import Message
from torch import Tensor

from swarm.wire import swarm_pb2 as pb

FRAME_BYTES = 1 << 20  # gRPC moves this size several times faster than whole tensors
MAX_TENSOR_BYTES = 16 << 30  # in one parcel
_MAX_TENSORS = 3
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

Payload = Tensor | tuple[Tensor, ...] | None  # a tuple only for several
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


class TooLarge(BadFrame):
    def __init__(self, parcel: Any, size: int, limit: int) -> None:
        super().__init__(f"a parcel of {size:,} bytes is above the limit of {limit:,}")
        self.parcel, self.size = parcel, size


def wrap(envelope: type[Envelope], message: Message) -> Envelope:
    fields: dict[str, Any] = {_FIELDS[envelope][type(message).__name__]: message}
    return envelope(**fields)


def unwrap(envelope: Message) -> Any:
    if (field := envelope.WhichOneof("body")) is None:
        raise BadFrame("the message is empty, or of a kind that this release does not know")
    return getattr(envelope, field)


def tensors_of(payload: Payload) -> tuple[Tensor, ...]:
    return () if payload is None else (payload,) if isinstance(payload, Tensor) else payload


def to_frames(message: Message, payload: Payload = None) -> Iterator[pb.Frame]:
    header: pb.Parcel | None = wrap(pb.Parcel, message)
    assert header is not None
    for tensor in (tensors := tensors_of(payload)):
        header.tensors.add(dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
    if not tensors or not tensors[0].numel():
        yield pb.Frame(header=header)
        header = None
    for tensor in tensors:
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        for start in range(0, len(data), FRAME_BYTES):
            yield pb.Frame(header=header, data=data[start : start + FRAME_BYTES].tobytes())
            header = None


def from_frames(frames: Iterable[pb.Frame], limit: int = MAX_TENSOR_BYTES) -> Iterator[tuple[Any, Payload]]:
    """Each parcel's message and tensors. Nothing is allocated for one of more than `limit` bytes."""
    frames = iter(frames)
    for frame in frames:
        header = pb.Parcel()
        header.CopyFrom(frame.header)  # a reference would keep the frame's data alive
        message, tensors = unwrap(header), _allocate(header, limit)
        if not tensors and frame.data:
            raise BadFrame("a parcel has bytes but no tensor")
        for number, tensor in enumerate(tensors):
            _fill(tensor, b"" if number else frame.data, frames)
        yield message, tensors[0] if len(tensors) == 1 else tuple(tensors) or None
        tensor = tensors = None  # type: ignore[assignment]


def _allocate(header: pb.Parcel, limit: int) -> list[Tensor]:
    kinds = header.tensors
    if len(kinds) > _MAX_TENSORS or any(kind.dtype not in _DTYPES or len(kind.shape) > 8 for kind in kinds):
        raise BadFrame(f"a parcel has up to {_MAX_TENSORS} tensors of up to 8 dimensions, in {', '.join(_DTYPES)}")
    size = sum(math.prod(max(1, n) for n in kind.shape) * _DTYPES[kind.dtype].itemsize for kind in kinds)
    if size > limit:
        raise TooLarge(unwrap(header), size, limit)
    return [torch.empty(tuple(kind.shape), dtype=_DTYPES[kind.dtype]) for kind in kinds]


def _fill(tensor: Tensor, data: bytes, frames: Iterator[pb.Frame]) -> None:
    unfilled = tensor.reshape(-1).view(torch.uint8).numpy().data
    while True:
        if len(data) > len(unfilled):
            raise BadFrame("a tensor has more bytes than its shape")
        unfilled[: len(data)] = data
        if not (unfilled := unfilled[len(data) :]):
            return
        frame = next(frames, None)
        if frame is None or frame.HasField("header") or not (data := frame.data):
            raise BadFrame("a tensor is cut short")

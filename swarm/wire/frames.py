"""Messages in their envelopes, and tensors in frames."""

import math
import queue
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from google.protobuf.message import Message
from torch import Tensor

from swarm.wire import swarm_pb2 as pb
from swarm.wire.int8_codec import Int8Tensor, decode_int8
from swarm.wire.sizes import int8_bytes

FRAME_BYTES = 1 << 20  # gRPC moves this size several times faster than whole tensors.
MAX_TENSOR_BYTES = 16 << 30  # The limit for all tensors of one message.
_MAX_TENSORS = 3
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_BUNDLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Deferred:
    """A tensor that is read only when its turn comes."""

    nbytes: int
    read: Callable[[], Tensor]


Payload = Tensor | tuple[Tensor, ...] | None  # It is a tuple only for several tensors.
Outgoing = Int8Tensor | Deferred | Payload
Envelope = TypeVar("Envelope", pb.Command, pb.Report, pb.PeerMessage)


def _body_fields(envelope: Any) -> dict[str, str]:
    """Return the name of the field in which an envelope carries each type of message."""
    fields = envelope.DESCRIPTOR.oneofs_by_name["body"].fields
    return {field.message_type.name: field.name for field in fields if field.message_type}


_FIELDS: dict[type, dict[str, str]] = {
    envelope: _body_fields(envelope) for envelope in (pb.Command, pb.Report, pb.PeerMessage)
}


class BadFrame(Exception):
    """A peer sent something that is malformed or out of range."""


class MessageTooLarge(BadFrame):
    """A message's tensors are above the receiver's limit."""

    def __init__(self, header: pb.PeerMessage, size: int, limit: int) -> None:
        super().__init__(f"a message of {size:,} bytes is above the limit of {limit:,}")
        self.message = unwrap(header)
        self.wire_bytes = sum(map(wire_bytes, header.tensors))
        self.size = size


def wrap(envelope: type[Envelope], message: Message) -> Envelope:
    fields: dict[str, Any] = {_FIELDS[envelope][type(message).__name__]: message}
    return envelope(**fields)


def unwrap(envelope: Message) -> Any:
    field = envelope.WhichOneof("body")
    if field is None:
        raise BadFrame("the message is empty, or of a kind that this release does not know")
    return getattr(envelope, field)


def tensors_of(payload: Payload) -> tuple[Tensor, ...]:
    if payload is None:
        return ()
    if isinstance(payload, Tensor):
        return (payload,)
    return payload


def size_of(payload: Outgoing) -> int:
    if isinstance(payload, Int8Tensor | Deferred):
        return payload.nbytes
    return sum(tensor.nbytes for tensor in tensors_of(payload))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_header(message: Message, payload: Int8Tensor | Payload) -> tuple[pb.PeerMessage, tuple[Tensor, ...]]:
    """Return a message's header, and the tensors whose bytes follow it."""
    header = wrap(pb.PeerMessage, message)
    if isinstance(payload, Int8Tensor):
        header.tensors.add(dtype=_dtype_name(payload.dtype), shape=payload.shape, is_int8=True, is_int4=payload.is_int4)
        return header, (payload.data,)
    tensors = tensors_of(payload)
    for tensor in tensors:
        header.tensors.add(dtype=_dtype_name(tensor.dtype), shape=tensor.shape)
    return header, tensors


def to_frames(message: Message, payload: Outgoing = None) -> Iterator[pb.Frame]:
    """Yield a message's frames. The first has the header, and no frame has bytes of two tensors."""
    if isinstance(payload, Deferred):
        payload = payload.read()
    header: pb.PeerMessage | None
    header, tensors = to_header(message, payload)
    if not tensors or not tensors[0].numel():
        yield pb.Frame(header=header)
        header = None
    for tensor in tensors:
        data = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        for start in range(0, len(data), FRAME_BYTES):
            yield pb.Frame(header=header, data=data[start : start + FRAME_BYTES].tobytes())
            header = None


def queued_frames(
    messages: "queue.SimpleQueue[tuple[Any, Outgoing] | None]", sent: Callable[[Any, Outgoing], None] = lambda *_: None
) -> Iterator[pb.Frame]:
    """Yield the frames of a queue's messages, until it gives None.

    A frame costs gRPC far more than a token's bytes do, so small messages that wait travel together in a bundle.
    """
    bundle: list[pb.Frame] = []
    bundle_bytes = 0
    while True:
        item = messages.get()
        if item is None:
            break
        message, payload = item
        size = size_of(payload) + message.ByteSize()
        is_large = size >= _BUNDLE_BYTES
        if not is_large:
            bundle.extend(to_frames(message, payload))
            bundle_bytes += size
        if bundle and (is_large or bundle_bytes >= _BUNDLE_BYTES or messages.empty()):
            yield _bundled(bundle)
            bundle = []
            bundle_bytes = 0
        if is_large:
            yield from to_frames(message, payload)
        sent(message, payload)
        del item, message, payload  # The payload may be a view of a buffer that is no longer held.
    if bundle:
        yield _bundled(bundle)


def _bundled(frames: list[pb.Frame]) -> pb.Frame:
    return frames[0] if len(frames) == 1 else pb.Frame(bundle=frames)


def unbundled(frames: Iterable[pb.Frame]) -> Iterator[pb.Frame]:
    return (inner for frame in frames for inner in frame.bundle or (frame,))


def from_frames(frames: Iterable[pb.Frame], limit: int = MAX_TENSOR_BYTES) -> Iterator[tuple[Any, Payload]]:
    """Yield each message with its tensors, from frames that are `unbundled`. None may have more than `limit` bytes."""
    frames = iter(frames)
    for frame in frames:
        header = pb.PeerMessage()
        header.CopyFrom(frame.header)  # A reference would keep the frame's data alive.
        message = unwrap(header)
        check_header(header, limit)
        tensors = [_empty(kind) for kind in header.tensors]
        if not tensors and frame.data:
            raise BadFrame("a message has bytes but no tensor")
        for number, kind in enumerate(header.tensors):
            # The header's frame has the first bytes of the first tensor.
            _fill(tensors[number], frame.data if number == 0 else b"", frames)
            if kind.is_int8:
                tensors[number] = from_bytes(kind, tensors[number])
        yield message, _as_payload(tensors)
        tensors = []  # They must not stay alive during the wait for the next frame.


def _as_payload(tensors: list[Tensor]) -> Payload:
    if not tensors:
        return None
    if len(tensors) == 1:
        return tensors[0]
    return tuple(tensors)


def check_header(header: pb.PeerMessage, limit: int) -> None:
    """Raise `BadFrame` unless the tensors that a header announces are well formed, and within the limit."""
    kinds = header.tensors
    if len(kinds) > _MAX_TENSORS or any(kind.dtype not in _DTYPES or len(kind.shape) > 8 for kind in kinds):
        raise BadFrame(f"a message has up to {_MAX_TENSORS} tensors of up to 8 dimensions, in {', '.join(_DTYPES)}")
    if any(kind.is_int8 and not (kind.shape and all(kind.shape)) for kind in kinds):
        raise BadFrame("an int8 tensor is empty")
    size = sum(math.prod(max(1, n) for n in kind.shape) * _DTYPES[kind.dtype].itemsize for kind in kinds)
    if size > limit:
        raise MessageTooLarge(header, size, limit)


def wire_bytes(kind: pb.TensorType) -> int:
    if kind.is_int8:
        return int8_bytes(tuple(kind.shape), kind.is_int4)
    return math.prod(kind.shape) * _DTYPES[kind.dtype].itemsize


def from_bytes(kind: pb.TensorType, data: Tensor) -> Tensor:
    """Return the tensor that these bytes stand for. Unless it is in int8, it is a view of them."""
    shape = tuple(kind.shape)
    if kind.is_int8:
        return decode_int8(Int8Tensor(data, shape, _DTYPES[kind.dtype], kind.is_int4))
    if not len(data):
        return _empty(kind)
    return data.view(_DTYPES[kind.dtype]).view(shape)


def _empty(kind: pb.TensorType) -> Tensor:
    if kind.is_int8:
        return torch.empty(int8_bytes(tuple(kind.shape), kind.is_int4), dtype=torch.uint8)
    return torch.empty(tuple(kind.shape), dtype=_DTYPES[kind.dtype])


def _fill(tensor: Tensor, data: bytes, frames: Iterator[pb.Frame]) -> None:
    unfilled = tensor.reshape(-1).view(torch.uint8).numpy().data
    while True:
        if len(data) > len(unfilled):
            raise BadFrame("a tensor has more bytes than its shape")
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]
        if not unfilled:
            return
        frame = next(frames, None)
        if frame is None or frame.HasField("header"):
            raise BadFrame("a tensor is cut short")
        data = frame.data
        if not data:
            raise BadFrame("a tensor is cut short")

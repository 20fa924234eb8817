"""What a worker's protocol acts through. Tensors are opaque to it, so the simulator can pass numbers instead."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb

Payload = Any
SquaredNorm = Any  # It may still be on the device. `Parameters.total` reads it.
T = TypeVar("T")
Later = Callable[
    [], T
]  # A call waits until the device has the value, so the compute thread leaves it to the transport.


class Bucket(NamedTuple):
    """One of `total` equal ranges of a parameter group."""

    group: int
    number: int
    total: int


class Measurement(NamedTuple):
    """What is known of a pass once the device has done it."""

    seconds: float
    loss: float = 0.0
    scalars: Sequence[pb.Scalar] = ()
    log_probs: Sequence[float] = ()  # The last stage of a scoring pass has these.


class WeightPass(Protocol):
    """The weight gradients that a backward pass has left for later."""

    @property
    def unfinished(self) -> Fraction:
        """The share of the stage's own parameter group, from its start, that may still change. It is 0 at the end."""


class PassResult(NamedTuple):
    """What a forward or a backward pass gives. The device may still be computing it."""

    payload: Payload  # This is the output of a forward pass, or the input's gradient after a backward pass.
    measure: Later[Measurement]
    saved: Any = None  # The backward pass will need this.
    trace: pb.Trace | None = None
    weight_pass: WeightPass | None = None


class Piece(NamedTuple):
    """A range of a part's state or gradient, as it was when the piece was taken."""

    part: str
    start: int
    length: int
    part_length: int
    read: Callable[[], Payload]  # Any thread may call it.


class Comparison(NamedTuple):
    """A sparse update beside the receiver's own drift from the anchor."""

    squared_norm: float
    product: float
    own_squared_norm: float

    @classmethod
    def total(cls, parts: Iterable["Comparison"]) -> "Comparison":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def norm(self) -> float:
        return math.sqrt(self.squared_norm)

    @property
    def cosine(self) -> float:
        """It is 0 if either is zero."""
        norms = self.norm * math.sqrt(self.own_squared_norm)
        return max(-1.0, min(1.0, self.product / norms)) if 0 < norms < math.inf else 0.0


class MalformedMessage(Exception):
    """What a peer sent is malformed, and nothing was done with it."""


class Transport(Protocol):
    """Carries a worker's messages. No call blocks."""

    def report(self, report: Any) -> None:
        """Send to the coordinator. Reports arrive in order, or else the stream breaks."""

    def report_later(self, make: Later[Any], bundle: int = 1) -> None:
        """Send a report in its turn, once it can be made. It may wait until `bundle` reports can travel together."""

    def send(self, peer: access.Peer, message: Any, payload: Payload) -> None:
        """Send to another worker. The message may be lost, repeated or overtaken."""


class SparseUpdates(Protocol):
    """The updates of sparse local steps. A call raises `MalformedMessage` for bytes that are not an update."""

    def encode(self, bucket: Bucket) -> bytes:
        """Return the largest values of the drift from the anchor, and change nothing."""

    def check(self, bucket: Bucket, data: bytes) -> None: ...

    def compare(self, bucket: Bucket, data: bytes) -> Comparison: ...

    def merge(self, bucket: Bucket, updates: Sequence[tuple[bytes, float]], sent: tuple[bytes, float] | None) -> None:
        """Take the outer step by the sum of some updates, each with its factor, and take `sent` out of the drift."""


class Parameters(Protocol):
    """Parameter groups. Each has weights, optimizer state, a gradient accumulator and a buffer for the reduced sum."""

    is_elementwise: bool  # The optimizer works element by element, so a bucket can be updated by itself.

    @property
    def sparse(self) -> SparseUpdates: ...

    def load(self, load: pb.Load) -> None:
        """Read the groups of some stages from a checkpoint or the model."""

    def allocate(self, partition: pb.Partition, groups: Sequence[int]) -> None:
        """Make room for groups whose state will arrive in buckets."""

    def keep_shards(self, group: int, shards: Collection[int]) -> None:
        """Have room for these shards of the optimizer state, and free the rest."""

    def empty_accumulators(self) -> None: ...

    # The all-reduce.

    def begin_reduce(self, shares: Mapping[int, float]) -> None:
        """In a synchronisation after local steps, a group contributes its distance from the anchor times its share."""

    def sum_alone(self, group: int) -> SquaredNorm:
        """Take the accumulator as the sum, and return its squared norm."""

    def contribution(self, bucket: Bucket) -> Payload: ...

    def add_to_sum(self, bucket: Bucket, contribution: Payload, is_first: bool) -> None: ...

    def finish_sum(self, bucket: Bucket, with_state: bool) -> tuple[Payload, SquaredNorm]:
        """Add its own contribution. Return what the other replicas need, and the bucket's squared norm."""

    def put_sum(self, bucket: Bucket, payload: Payload, with_state: bool) -> None: ...

    def total(self, squared_norms: Sequence[SquaredNorm]) -> Later[float]: ...

    # The update.

    def prepare_update(self, bucket: Bucket, update: pb.Update) -> Payload:
        """Return the weights that a shard would get. Replicas that lack its state take them through `put_sum`."""

    def apply(self, groups: Sequence[int], update: pb.Update) -> None:
        """Take the optimizer step, and empty the groups' accumulators."""

    # State transfers and checkpoints.

    def copy_state(self, bucket: Bucket) -> Payload: ...

    def put_state(self, bucket: Bucket, payload: Payload) -> None: ...

    def copy_sum(self, bucket: Bucket) -> Payload:
        """Copy the summed gradient or, with sharded state, the weights."""

    def apply_bucket(self, bucket: Bucket, update: pb.Update, gradient: Payload) -> None: ...

    def save(self, save: pb.Save) -> None:
        """Take a snapshot now. Write it, and report `Saved`, in the background."""

    # Copies.

    def part_names(self, groups: Sequence[int]) -> list[str]: ...

    def take_pieces(self, order: pb.SendCopies.Order, size: int) -> list[Piece]:
        """Snapshot the state or the summed gradient that an order asks for."""

    def load_copies(self, load: pb.Load, held: Sequence[int], copies: Mapping[str, Any]) -> None:
        """Make the groups of some stages, from the parts in the `held` groups and otherwise from `copies`."""

    # Spot checks, which run only where there are volunteers.

    def sketch(self, bucket: Bucket, payload: Payload) -> tuple[list[float], float]:
        """Return the sketch and the squared norm of a contribution or a sum."""

    def sketch_state(self, bucket: Bucket, seed: int) -> list[float]: ...


class CopyStore(Protocol):
    """Copies of parts, in the host's memory or on its disk. Only `post`, `call` and `timed` are for other threads."""

    def post(self, job: Callable[[], None]) -> None:
        """Run a job behind the compute, after all that were posted before."""

    def call(self, job: Callable[[], T]) -> T:
        """Post a job, and wait for its result."""

    def timed(self, job: Callable[[], T]) -> tuple[T, float]:
        """Run a job here and now. Return its result and its seconds."""

    def new(self, part: str, is_gradient: bool, is_on_disk: bool) -> Any:
        """Return an empty copy of a part's state or gradient."""

    def digest(self, payload: Payload) -> bytes: ...

    def put(self, copy: Any, piece: pb.Piece, payload: Payload) -> None: ...

    def replay(self, state: Any, gradient: Any, update: pb.Update) -> None:
        """Apply an update to a copy of the state, which uses up the gradient."""

    def pieces(self, state: Any, size: int) -> list[Piece]:
        """Divide a copy, which must not change while they are in use."""


class Engine(Protocol):
    """Runs microbatches through a worker's stages."""

    @property
    def parameters(self) -> Parameters: ...

    @property
    def copies(self) -> CopyStore: ...

    def retain(self, partition: pb.Partition, stages: Sequence[int], groups: Sequence[int]) -> None:
        """Be ready to run these stages, and free every other group."""

    def forward(self, route: pb.Forward, hidden: Payload, keep: bool) -> PassResult: ...

    def has_room(self, route: pb.Forward) -> bool:
        """Whether a forward pass could keep its activations on the device now."""

    def backward(self, saved: Any, gradient: Payload, add: bool, may_defer: bool = False) -> PassResult:
        """Return the input's gradient. Only with `add` do the weights' gradients go to the accumulators.

        With `may_defer`, the result may have a `weight_pass` for `backward_weights` to finish.
        """

    def last_stage(
        self, route: pb.Forward, hidden: Payload, backward: bool, add: bool, may_defer: bool = False
    ) -> PassResult:
        """Run the forward pass, the loss and, with `backward`, the backward pass."""

    def backward_weights(self, weight_pass: Any) -> Later[Measurement]:
        """Accumulate the next part of a weight pass."""

    def for_link(self, payload: Payload, is_local: bool) -> Payload:
        """Return an activation or its gradient as it travels."""

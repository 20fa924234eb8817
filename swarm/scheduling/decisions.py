"""What the schedulers are given, and the decisions that they hand back for their caller to carry out."""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from swarm.scheduling.sketches import default_tolerance
from swarm.wire import swarm_pb2 as pb

HEARTBEAT_SECONDS = 0.5
BUCKET_SIZE = 1 << 19  # This many parameters travel in one message of an all-reduce or a state transfer.
GPU_BUCKET_SIZE = 1 << 23  # Between GPUs on fast links, Python would take longer over a smaller one than the link.
SourceLosses = Mapping[str, tuple[int, float]]  # For each source of data.mix, its targets and their mean loss.
Scalars = Mapping[str, float | list[float]]  # The named figures of a step or an evaluation.


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings that scheduling depends on. Times are in seconds."""

    silence: float = 3.0  # A worker is evicted after this long without a heartbeat.
    grace: float = 30.0  # A stage's last replica has this long to come back.
    hang: float = 120.0  # One job may take this long, or twenty times the usual if that is more.
    wait: float = 1800.0  # The run gives up after waiting this long for workers, weights or data.
    pause: float = 10.0  # Training waits this long for a joiner to catch up, or one step's time if that is more.

    workers: int = 0  # The fleet has at most this many or, when serving, starts with this many.
    prefill_workers: int = 0  # This many of a served model's fleet workers only prefill.
    max_rollbacks: float = 10  # This many without getting any further end the run.
    clip_norm: float | None = None
    save_every: int | None = None
    save_seconds: float | None = None
    is_saving_auto: bool = False  # The time between checkpoints follows the failures and the cost of a write.
    milestone_every: int | None = None
    last_step: float = math.inf
    backup: Literal["auto", "off"] | int = "off"  # A number is of the steps between two refreshes.
    state_rows: int = 3  # A parameter has this many values: its weight, and the optimizer's state.
    copy_window: int = 4  # This many pieces of a copy may be ahead of other messages on a link.
    is_stage_count_fixed: bool = True
    all_reduce_bytes: float = 4.0  # A parameter takes this much in the all-reduce, averaged over steps.
    same_device: bool = False  # Dropout masks differ between kinds of device, so a run with dropout keeps to one.
    magnifies_rounding: bool = False  # The optimizer would drive replicas on unlike devices apart within a few steps.
    rebalance: bool = True
    bucket_size: int = BUCKET_SIZE
    bundle_reports_from: int = 32  # With this many workers, reports wait for each other to spare the coordinator.
    local_steps: int = 0  # DiLoCo takes this many inner steps between two outer steps.
    fragments: int = 0  # With sparse local steps, this many fragments of the model take turns to be synchronised.
    bars_volunteers: str = ""  # If the run takes no volunteers, this says why.

    check_rate: float = 0.05  # This share of each volunteer's microbatches is run again.
    check_tolerance: float | None = None
    has_experts: bool = False
    activation_compression: str | None = None
    dice: random.Random = field(default_factory=lambda: random.Random(0))  # No volunteer may foresee its draws.

    def tolerance(self, precision: str) -> float:
        if self.activation_compression == "int4":  # Each crossing is off by about a tenth.
            precision = "fp8"
        elif self.activation_compression and precision != "fp8":
            precision = "bf16"
        return self.check_tolerance or default_tolerance(precision, self.has_experts)


@dataclass(frozen=True)
class StepSpec:
    """The next step's batch, the held-out data, or sequences to score."""

    microbatches: int
    targets: int
    lr: float = 0.0
    cursor: str = ""
    is_eval: bool = False
    input_tokens: int = 0
    each_targets: tuple[int, ...] = ()  # These are the targets of each microbatch.
    each_source: tuple[str, ...] = ()  # With data.mix, these name the source of each microbatch.
    tokens: Sequence[pb.Tokens] = field(default=(), repr=False)  # The simulator's microbatches have none.
    divisors: tuple[int, ...] = ()  # What each microbatch adds to the loss's divisor. By default that is its targets.
    is_cross_entropy: bool = True
    scalars: Scalars = field(default_factory=dict)  # These figures are known before the step.
    is_scoring: bool = False  # The pass only returns each target's log-probability, in `Scored`.
    without_adapter: bool = False  # It scores with the LoRA switched off.
    needs_starting_model: bool = False  # It scores with the weights that the run began with.
    plateau: pb.Plateau | None = None  # The commit is to carry this count for early stopping.

    @property
    def is_forward_only(self) -> bool:
        return self.is_eval or self.is_scoring

    @property
    def each_divisor(self) -> tuple[int, ...]:
        return self.divisors or self.each_targets

    @functools.cached_property
    def divisor(self) -> int:
        """The step's loss is the sum of its microbatches' losses over this."""
        return sum(self.divisors) if self.divisors else self.targets


SYNC = StepSpec(0, 0)  # This step without data synchronises the replicas after local steps.
NO_EVALUATION = StepSpec(0, 0, is_eval=True)  # It stands for the held-out data of a run that has none.


@dataclass(frozen=True)
class RestorePoint:
    """What a restore starts from: a checkpoint or, with no folder, the model itself."""

    generation: int
    progress: pb.Progress = field(default_factory=pb.Progress)
    folder: str = ""
    shards: tuple[pb.Shard, ...] = ()
    is_chosen: bool = False  # The user asked for this one, so newer weights that workers still have do not count.
    best_loss: float = math.inf  # The held-out loss of the best checkpoint.


@dataclass(frozen=True, slots=True)
class Send:
    """Send a command on a worker's control stream."""

    worker: str
    command: Any


@dataclass(frozen=True)
class Disconnect:
    """Close a worker's control stream. If it is alive, it dials again."""

    worker: str


@dataclass(frozen=True)
class WorkerChanged:
    """A worker's state is now joined, active, draining, left or lost, with these blocks."""

    machine: pb.Machine
    state: str
    blocks: list[tuple[int, int]]
    reason: str = ""
    is_prefill: bool = False


@dataclass(frozen=True)
class Planned:
    """The run has a partition. `details` are further fields for the `plan` event."""

    partition: pb.Partition
    details: Mapping[str, Any]


@dataclass(frozen=True)
class StageRisk:
    """What the loss of a stage's replica would cost now: its node's, or with only one node the worker's."""

    blocks: tuple[int, int]
    fallback: Literal["replica", "backup", "checkpoint"]
    steps: int  # This many would be trained again.
    is_of_node: bool  # The replica shares its node with other workers, which would be lost with it.


@dataclass(frozen=True)
class Restored:
    """The workers have the weights of an earlier step, and training goes on from there."""

    step: int


@dataclass(frozen=True)
class Stepped:
    """At least one worker has a step's commit, so that it outlives the coordinator."""

    step: int
    loss: float
    grad_norm: float
    tokens: int
    seconds: float
    lr: float
    skipped: bool
    input_tokens: int
    sources: SourceLosses = field(default_factory=dict)
    scalars: Scalars = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluated:
    """The held-out data has this loss."""

    step: int
    loss: float
    sources: SourceLosses = field(default_factory=dict)
    scalars: Scalars = field(default_factory=dict)
    is_cross_entropy: bool = True


@dataclass(frozen=True)
class Scored:
    """A scoring pass has given the log-probabilities of each microbatch's targets."""

    work: StepSpec
    log_probs: Sequence[Sequence[float]] = field(repr=False)
    scalars: Scalars = field(default_factory=dict)


@dataclass(frozen=True)
class Publish:
    """Every shard is written: write the manifest, then call the scheduler's `published`."""

    save: int
    progress: pb.Progress
    shards: list[pb.Shard]


@dataclass(frozen=True)
class MarkBest:
    """This step's checkpoint has the lowest held-out loss so far: record that, then call the lifecycle's `marked`."""

    step: int
    loss: float


@dataclass(frozen=True)
class RollBack:
    """Some weights are lost, so the run returns to its newest backup or checkpoint."""

    reason: str
    has_backup: bool
    step: int  # It expects to go on after this step. `Restored` has the last word.


@dataclass(frozen=True)
class FindRestorePoint:
    """Find the newest good checkpoint, then call the lifecycle's `found`."""

    new_generation: bool


@dataclass(frozen=True)
class Damaged:
    """A worker says that this shard of a checkpoint is damaged."""

    shard: str


@dataclass(frozen=True)
class Replace:
    """This worker left because it keeps failing."""

    worker: str


@dataclass(frozen=True)
class Ban:
    """This volunteer returned wrong results, and must not come back."""

    worker: str


@dataclass(frozen=True)
class Notice:
    """Tell the user something. `details` are further fields for the `notice` event."""

    text: str
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Finished:
    """The scheduler's `finish` is done: the last commit is checkpointed."""


@dataclass(frozen=True)
class Failed:
    """The swarm cannot go on. With `can_checkpoint`, `finish` may still succeed."""

    reason: str
    can_checkpoint: bool = False


@dataclass(frozen=True)
class Fenced:
    """A worker has obeyed a newer coordinator."""


Decision = (
    Send
    | Disconnect
    | Replace
    | Ban
    | WorkerChanged
    | Planned
    | Restored
    | Stepped
    | Evaluated
    | Scored
    | Publish
    | MarkBest
    | RollBack
    | FindRestorePoint
    | Damaged
    | Notice
    | Finished
    | Failed
    | Fenced
)

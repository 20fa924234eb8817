"""A training run's settings."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from swarm.settings.data import Data, Eval
from swarm.settings.objective import AnyObjective, Grpo, Objective
from swarm.settings.optimizer import Optimizer
from swarm.settings.recipes import EarlyStopping, Growth
from swarm.settings.section import Count, Fraction, Name, OneAsList, Positive, Section, TrueMeansDefaults
from swarm.settings.workers import WorkerSettings

_DENSITY = 1 / 32
_BITS = 2
_FRAGMENTS = 16


def _switch_as_word(value: Any) -> Any:
    """YAML reads `off` as false."""
    return ("auto" if value else "off") if isinstance(value, bool) else value


class Lora(Section):
    """LoRA: the run trains low-rank factors over frozen weights."""

    r: Annotated[int, Field(gt=0, le=4096)] = 8
    alpha: Positive = 8.0
    dropout: Fraction = 0.0
    target_modules: Name | Annotated[list[Name], Field(min_length=1)] = "all-linear"
    quantize: Literal["int8", "int4"] | None = None
    modules_to_save: Annotated[list[Name], OneAsList] = Field(default=[])
    trainable_tokens: Annotated[list[Annotated[StrictInt, Field(ge=0)] | Name], OneAsList] = Field(default=[])


class Offload(Section):
    """What a worker moves from its device to the host's memory or to disk."""

    optimizer: Annotated[Literal["auto", "none", "host", "disk"], BeforeValidator(lambda v: v or "none")] = "auto"
    activations: bool | Literal["auto"] = "auto"
    folder: Name | None = None


class Packing(Section):
    """Sequence packing: a microbatch is one row of sequences, with no padding."""

    tokens: Count | None = None


class Compression(Section):
    """Which tensors cross the network in fewer bits."""

    activations: Literal["bf16", "int8", "int4"] | None = None
    gradients: Literal["int8", "topk"] | None = None
    density: Annotated[float, Field(ge=0.001, le=1)] = _DENSITY
    bits: Annotated[int, Field(ge=1, le=4)] = _BITS

    @model_validator(mode="after")
    def _suits_its_gradients(self) -> Self:
        if self.gradients != "topk" and (self.density, self.bits) != (_DENSITY, _BITS):
            raise ValueError("density and bits are for gradients: topk")
        return self


class LocalSteps(Section):
    """DiLoCo: pipelines train apart, and an outer optimizer merges them every few steps."""

    every: Count
    lr: Positive = 0.7
    momentum: Fraction = 0.9
    fragments: Annotated[int, Field(gt=0, le=256)] | None = None

    @model_validator(mode="after")
    def _each_fragment_has_a_step(self) -> Self:
        if self.fragments and self.fragments > self.every:
            raise ValueError(f"each fragment takes at least a step, so fragments cannot be above every, {self.every}")
        return self

    def averaging_by_default(self) -> Self:
        """Return these settings with an outer step that only averages, wherever the run file names no other."""
        averaging = {"lr": 1.0, "momentum": 0.0}
        return self.model_copy(update={key: averaging[key] for key in averaging.keys() - self.model_fields_set})


class Workers(Section):
    """How many workers the fleet runs."""

    min: Annotated[int, Field(ge=0)]
    max: Annotated[int, Field(ge=0, le=4096)]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


class Checkpoint(Section):
    """When checkpoints are written, and which are kept."""

    every: Count | Literal["auto"] | None = None
    minutes: Positive | None = None
    keep: Count = 3
    keep_every: Count | None = None
    keep_best: bool | None = None
    resume_from: Annotated[int, Field(ge=0)] | None = None

    @property
    def seconds(self) -> float | None:
        """The time between checkpoints, or None if only steps count."""
        if self.minutes:
            return 60 * self.minutes
        return None if self.every else 600.0


class WandB(Section):
    """Where the run appears in Weights & Biases."""

    project: Name = "swarm"
    entity: Name | None = None
    name: Name | None = None


class Logging(Section):
    """The experiment trackers that get the run's metrics."""

    tensorboard: bool | Name = False
    wandb: Annotated[WandB | None, TrueMeansDefaults] = None


class TrainSettings(WorkerSettings):
    """A whole run file."""

    model: Name
    revision: Name = "main"
    init: Literal["pretrained", "random"] = "pretrained"
    config: dict[str, Any] = Field(default={})
    added_tokens: Annotated[list[Name], OneAsList, Field(max_length=1 << 17)] = Field(default=[])
    data: Data
    eval: Eval | None = None
    objective: AnyObjective = Objective()
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(gt=0, le=1 << 20)] = 32
    microbatch_size: Count | Literal["auto"] = 4
    growth: Growth = Growth()
    early_stopping: Annotated[EarlyStopping | None, TrueMeansDefaults] = None
    packing: Annotated[Packing | None, TrueMeansDefaults] = None
    optimizer: Optimizer = Optimizer()
    lora: Annotated[Lora | None, TrueMeansDefaults] = None
    recompute: bool | Literal["auto"] = "auto"
    offload: Offload = Offload()
    compression: Compression = Compression()
    transport: Literal["auto", "collective", "shm", "stream", "grpc"] = "auto"
    network: Literal["untrusted", "trusted"] = "untrusted"
    local_steps: LocalSteps | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    workers: Workers | None = None
    stages: Count | Literal["auto"] = "auto"
    output: Name
    checkpoint: Checkpoint = Checkpoint()
    backup: Annotated[Literal["auto", "off"] | Count, BeforeValidator(_switch_as_word)] = "auto"
    rebalance: bool = True
    logging: Logging = Logging()
    seed: Annotated[int, Field(ge=0)] = 0

    @field_validator("workers", mode="before")
    @classmethod
    def _count_means_exactly(cls, value: Any) -> Any:
        if value is None or isinstance(value, dict | Workers):
            return value
        return {"min": value, "max": value}

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        return self

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.lora and self.init == "random":
            raise ValueError("lora adapts pretrained weights, so init cannot be random")
        if self.precision == "fp8" and self.lora:
            raise ValueError("fp8 is for training all weights; with lora, use bf16 and lora.quantize")
        if self.precision == "fp8" and self.device == "cpu":
            raise ValueError("fp8 needs GPUs of compute capability 8.9 or later, so device cannot be cpu")
        if self.objective.name == "kto" and self.local_steps:
            raise ValueError("kto's KL term is of one model over the whole batch, so it cannot go with local_steps")
        if self.objective.name == "kto" and self.batch_rows(1) < 2:
            raise ValueError("kto pairs each prompt with another row's answer, so batch_size must be at least 2")
        mapped = {name for source in self.data.sources.values() for name in source.columns}
        if self.objective.row_kind == "supervised" and (wrong := mapped & {"chosen", "rejected", "label"}):
            raise ValueError(f"data.columns maps {min(wrong)}, which is for objective dpo or kto")
        if self.local_steps and self.optimizer.shard:
            raise ValueError("with local_steps each replica has optimizer state of its own, so none can be sharded")
        if self.compression.gradients == "topk" and not self.local_steps:
            raise ValueError("compression.gradients: topk needs local steps; add local_steps: {every: 16}")
        if self.local_steps and self.local_steps.fragments and not self.fragments:
            raise ValueError("local_steps.fragments is for compression.gradients: topk")
        if self.packing and self.packing.tokens and self.microbatch_size == "auto":
            raise ValueError("give packing.tokens or microbatch_size: auto, not both")
        if self.workers and not self.workers.max and self.bars_volunteers:
            raise ValueError(f"workers: 0 leaves only volunteers, and {self.bars_volunteers}")
        return self

    @model_validator(mode="after")
    def _suits_an_update_in_backward(self) -> Self:
        if not self.optimizer.in_backward:
            return self
        if problem := self._against_an_update_in_backward():
            raise ValueError(f"optimizer.in_backward {problem}")
        self.microbatch_size = self.batch_size
        return self

    def _against_an_update_in_backward(self) -> str:
        one_microbatch = "keeps no gradient to add to, so a step is one microbatch"
        one_replica = "keeps no gradient to send, so a stage has one replica"
        size = self.microbatch_size if "microbatch_size" in self.model_fields_set else "auto"
        if size != "auto" and size < self.batch_size:
            return f"{one_microbatch}: leave microbatch_size out, or lower batch_size to {size}"
        if self.packing and self.packing.tokens:
            return f"{one_microbatch}: use packing: true, without packing.tokens"
        if self.growth.seq_len:
            return f"{one_microbatch}, and growth.seq_len makes several"
        if self.data.mix:
            return f"{one_microbatch}, and data.mix makes one for each source: use data.path"
        for key, value in (
            ("optimizer.shard", self.optimizer.shard),
            ("local_steps", self.local_steps),
            ("compression.gradients", self.compression.gradients),
        ):
            if value:
                return f"{one_replica}, and {key} is for several"
        if self.lora:
            return "saves the gradients' memory, and those of lora are small already"
        if self.precision == "fp8":
            return "saves the gradients' memory, and fp8's copies of the weights would take half of it back: use bf16"
        if self.parallel == "auto" or any(kind.devices > 1 for kind in self.parallel_kinds):
            return "does not go with parallel, whose ranks sum their gradients: use more stages"
        return ""

    @model_validator(mode="after")
    def _kinds_add_up(self) -> Self:
        if not (isinstance(self.parallel, list) and self.workers and self.workers.max):
            return self
        needed = sum(kind.workers or 1 for kind in self.parallel)
        if needed > self.workers.max:
            raise ValueError(f"parallel lists {needed} workers, and workers allows only {self.workers.max}")
        if needed < self.workers.max and all(kind.workers for kind in self.parallel):
            raise ValueError(
                f"parallel lists {needed} workers, and workers asks for {self.workers.max}; "
                "an entry without a count takes the rest"
            )
        return self

    @model_validator(mode="after")
    def _suits_grpo(self) -> Self:
        objective = self.objective
        if not isinstance(objective, Grpo):
            return self
        if self.batch_size % objective.num_generations:
            count = f"objective.num_generations, which is {objective.num_generations}"
            raise ValueError(f"batch_size counts completions, so it must be a multiple of {count}")
        if self.local_steps:
            raise ValueError("grpo samples from one model, and with local_steps each replica has its own")
        if objective.beta and not objective.reference and (not self.lora or self.has_new_tokens):
            raise ValueError(
                "objective.beta needs the starting model: train a plain lora, whose base that is, or serve it and "
                "give its invite as objective.reference"
            )
        return self

    @property
    def generates_text(self) -> bool:
        """Whether the workers also generate with the weights that they train."""
        return isinstance(self.objective, Grpo) or bool(self.eval and self.eval.prompts)

    @property
    def example_tokens(self) -> int:
        """The most tokens in one of the examples that `batch_size` and `microbatch_size` count."""
        return self.objective.sequences_per_example * (self.data.seq_len or 0)

    @model_validator(mode="after")
    def _recipes_fit(self) -> Self:
        has_held_out = self.eval and (self.eval.path or self.eval.fraction)
        if (self.early_stopping or self.keeps_best) and not has_held_out:
            key = "early_stopping" if self.early_stopping else "checkpoint.keep_best"
            raise ValueError(f"{key} goes by the held-out loss, so it needs eval.path or eval.fraction")
        if self.growth.batch_size and self.growth.batch_size.start > self.batch_size:
            raise ValueError(f"growth.batch_size.start is above batch_size, {self.batch_size}, which it grows to")
        if self.growth.seq_len and self.objective.name != "sft":
            raise ValueError(f"growth.seq_len cuts plain text, and so is for sft, not {self.objective.name}")
        return self

    @property
    def keeps_best(self) -> bool:
        return bool(self.early_stopping) if self.checkpoint.keep_best is None else self.checkpoint.keep_best

    def batch_rows(self, number: int) -> int:
        """Return the examples that a batch, counted from 1, takes from the data.

        With grpo each is a prompt, which gets several completions.
        """
        ramp = self.growth.batch_size
        size = ramp.at(number, self.batch_size) if ramp else self.batch_size
        return max(1, size // self.objective.num_generations) if isinstance(self.objective, Grpo) else size

    def examples_in(self, steps: int) -> int:
        """Return how many examples the first steps take."""
        growing = min(steps, self.growth.batch_size.steps if self.growth.batch_size else 0)
        return sum(map(self.batch_rows, range(1, growing + 1))) + (steps - growing) * self.batch_rows(growing + 1)

    def steps_for(self, examples: float) -> int:
        """Return how many steps it takes to train on this many examples."""
        growing = self.growth.batch_size.steps if self.growth.batch_size else 0
        for step in range(1, growing + 1):
            examples -= self.batch_rows(step)
            if examples <= 0:
                return step
        return growing + max(1, math.ceil(examples / self.batch_rows(growing + 1)))

    @model_validator(mode="after")
    def _sparse_steps_average(self) -> Self:
        if self.local_steps and self.fragments:
            self.local_steps = self.local_steps.averaging_by_default()
        return self

    @property
    def has_new_tokens(self) -> bool:
        """Whether the run adds tokens, or trains more than factors beside a LoRA."""
        return bool(self.added_tokens or (self.lora and (self.lora.modules_to_save or self.lora.trainable_tokens)))

    @property
    def fragments(self) -> int:
        """How many fragments of the model take turns in sparse local steps. It is 0 without those."""
        if not self.local_steps or self.compression.gradients != "topk":
            return 0
        return self.local_steps.fragments or min(_FRAGMENTS, self.local_steps.every)

    @property
    def bars_volunteers(self) -> str:
        """Why volunteers cannot join, or "" if they can.

        The spot checks need replicas that hold the same state, and sums that add up. Sparse local steps have
        checks of their own.
        """
        if not self.checks.rate or self.fragments:
            return ""
        if self.local_steps:
            return (
                "with local_steps their results cannot be checked "
                "(compression.gradients: topk has checks, and checks.rate: 0 trusts them)"
            )
        if self.optimizer.magnifies_rounding:
            option = f"optimizer.name: {self.optimizer.name}"
        elif self.optimizer.in_backward:
            option = "optimizer.in_backward"
        elif self.optimizer.shard:
            option = "optimizer.shard"
        elif self.compression.gradients:
            option = "compression.gradients"
        elif isinstance(self.objective, Grpo):
            option = "grpo"
        else:
            return ""
        return f"with {option} their results cannot be checked (checks.rate: 0 trusts them)"

    @property
    def slots(self) -> tuple[str, ...]:
        """The keys of the optimizer's state, followed by those of DiLoCo's outer optimizer."""
        if self.local_steps:
            return (*self.optimizer.slots, "anchor", "outer_momentum")
        return self.optimizer.slots

    @property
    def microbatch_sizes(self) -> list[int]:
        """The microbatch sizes that the planner may choose among."""
        if self.microbatch_size != "auto":
            return [self.microbatch_size]
        sizes = {1, 2, 4, 8, 16, 32}
        for kind in self.parallel_kinds:  # A group's ranks have equal work only with a multiple of its row shards.
            sizes.update(kind.row_shards * rows for rows in (1, 2, 4) if rows == 1 or kind.row_shards * rows < 32)
        return sorted(size for size in sizes if size <= self.batch_size)

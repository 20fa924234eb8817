"""The run file's `optimizer`: which one, and its learning rate at each step."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from swarm.settings.section import Count, Fraction, Name, OneAsList, Positive, Section

Rate = Annotated[float, Field(ge=0)]
_MUON_MOMENTUM = 0.95  # This is torch.optim.Muon's.
_DECAY_RATIO = 0.1
_SHORT_NORM_NAME = re.compile(r"(^|[._])ln([\d._]|$)")  # GPT-2 and its kin call their norms ln_1 or ln_f.


def names_tensor(entry: str, name: str) -> bool:
    """Whether an entry of `no_decay` stands for the tensor of this name."""
    entry = entry.lower()
    return entry in name.lower() or (entry == "norm" and bool(_SHORT_NORM_NAME.search(name)))


def _left_of(shape: str, elapsed: float) -> float:
    """Return what is left of the rate's fall when this share of its time has passed."""
    if shape == "cosine":
        return (1 + math.cos(math.pi * elapsed)) / 2
    return 1 - (math.sqrt(elapsed) if shape == "1-sqrt" else elapsed)


class Optimizer(Section):
    """The optimizer and its learning rate schedule."""

    name: Literal["adamw", "adamw8bit", "lion", "adafactor", "sgd", "muon"] = "adamw"
    lr: Rate = 1e-4
    weight_decay: Rate = 0.0
    no_decay: Annotated[list[Name], OneAsList, Field(max_length=256)] = Field(default=[])
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0
    adjust_lr: Literal["original", "match_rms_adamw"] = "original"
    adamw_lr: Rate | None = None
    clip_norm: Positive | None = 1.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    min_lr: Rate = 0.0
    decay_steps: Count | None = None
    decay_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    decay_type: Literal["cosine", "linear", "1-sqrt"] = "cosine"
    shard: bool = False
    in_backward: bool = False

    @model_validator(mode="after")
    def _suits_its_name(self) -> Self:
        if self.momentum and self.name not in ("sgd", "muon"):
            raise ValueError("momentum is for sgd and muon; adamw and lion take betas")
        if self.name != "muon" and (self.adamw_lr is not None or self.adjust_lr != "original"):
            raise ValueError("adamw_lr and adjust_lr are for muon")
        if self.adamw_lr is not None and not self.lr:
            raise ValueError("adamw_lr follows the schedule of lr, so lr cannot be 0")
        if self.name == "lion" and "betas" not in self.model_fields_set:
            self.betas = 0.9, 0.99
        if self.name == "muon" and "momentum" not in self.model_fields_set:
            self.momentum = _MUON_MOMENTUM
        if self.shard and self.name == "muon":
            raise ValueError("muon updates whole matrices, which shard would split; use offload.optimizer or adamw")
        if self.shard and (self.name == "adafactor" or not self.slots):
            raise ValueError(f"{self.name} has too little state to shard")
        return self

    @model_validator(mode="after")
    def _suits_its_schedule(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give either warmup_steps or warmup_ratio")
        if self.decay_steps and self.decay_ratio:
            raise ValueError("give either decay_steps or decay_ratio")
        if self.schedule != "wsd" and (self.decay_steps or self.decay_ratio or self.decay_type != "cosine"):
            raise ValueError("decay_steps, decay_ratio and decay_type are for schedule: wsd")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("min_lr is where a schedule ends, and constant does not fall")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr is above lr, {self.lr:g}")
        return self

    @property
    def is_elementwise(self) -> bool:
        """Whether a weight's update depends on no other weight's gradient, so that any slice can be updated alone."""
        return self.name not in ("adafactor", "muon")

    @property
    def magnifies_rounding(self) -> bool:
        """Whether unlike devices get updates that differ by far more than fp32's rounding. Muon computes in bf16."""
        return self.name == "muon"

    @property
    def slots(self) -> tuple[str, ...]:
        """The keys of the optimizer state that is kept beside each weight. Muon's momentum is its `exp_avg`."""
        if self.name == "lion":
            return ("exp_avg",)
        if self.name == "adafactor":
            return ("factors",)
        if self.name == "sgd":
            return ("momentum_buffer",) if self.momentum else ()
        return "exp_avg", "exp_avg_sq"

    @property
    def slot_bytes(self) -> float:
        """The bytes of optimizer state for each weight. Muon's matrices have only half as many."""
        if self.name == "adamw8bit":
            return 2 * (1 + 4 / 256)  # Each of two moments takes a byte, and an fp32 scale for every 256 values.
        if self.name == "adafactor":
            return 0.01  # It keeps only a value for each row and each column.
        return 4 * len(self.slots)

    def decays(self, name: str) -> bool:
        """Whether the tensor of this name gets the weight decay."""
        return not any(names_tensor(entry, name) for entry in self.no_decay)

    def warmup_length(self, steps: int) -> int:
        return self.warmup_steps or math.ceil(steps * self.warmup_ratio)

    def decay_length(self, steps: int) -> int:
        """Return over how many steps, at the end of the run, the rate falls."""
        after_warmup = max(1, steps - self.warmup_length(steps))
        if self.schedule != "wsd":
            return after_warmup
        wanted = self.decay_steps or math.ceil(round(steps * (self.decay_ratio or _DECAY_RATIO), 6))
        return min(wanted, after_warmup)

    def lr_at(self, step: int, steps: int) -> float:
        """Return the learning rate of a step counted from 1, as the schedules of `transformers` have it."""
        done = step - 1
        warmup = self.warmup_length(steps)
        if done < warmup:
            first = self.min_lr if self.schedule == "wsd" else 0.0
            return first + (self.lr - first) * done / warmup
        decay = self.decay_length(steps)
        elapsed = (done - (steps - decay)) / decay
        if self.schedule == "constant" or elapsed <= 0:
            return self.lr
        shape = self.decay_type if self.schedule == "wsd" else self.schedule
        return self.min_lr + (self.lr - self.min_lr) * _left_of(shape, elapsed)

"""The run file and the serving options, typed. docs/run-file.md describes each key."""

from swarm.settings.data import Data, DataSource, Eval
from swarm.settings.generation import Sampling
from swarm.settings.objective import Grpo, Objective
from swarm.settings.optimizer import Optimizer
from swarm.settings.parallel import Parallel
from swarm.settings.parsing import load_settings, overridden, parse_section, parse_settings
from swarm.settings.run import (
    Checkpoint,
    Compression,
    LocalSteps,
    Logging,
    Lora,
    Offload,
    Packing,
    TrainSettings,
    WandB,
    Workers,
)
from swarm.settings.section import Section
from swarm.settings.serve import ApiSettings, ServeSettings
from swarm.settings.workers import Checks, Timeouts, WorkerSettings

RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets this for the command of a job.

__all__ = [
    "RAY_JOB",
    "ApiSettings",
    "Checkpoint",
    "Checks",
    "Compression",
    "Data",
    "DataSource",
    "Eval",
    "Grpo",
    "LocalSteps",
    "Logging",
    "Lora",
    "Objective",
    "Offload",
    "Optimizer",
    "Packing",
    "Parallel",
    "Sampling",
    "Section",
    "ServeSettings",
    "Timeouts",
    "TrainSettings",
    "WandB",
    "WorkerSettings",
    "Workers",
    "load_settings",
    "overridden",
    "parse_section",
    "parse_settings",
]

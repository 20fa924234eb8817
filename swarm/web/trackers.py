"""TensorBoard and Weights & Biases, through their own libraries. Each starts with the first figure that it gets."""

import importlib.util
import json
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from swarm.coordinator.events import Event, plain_scalars, prompt_text
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.errors import InputError, without_secrets
from swarm.settings import Logging
from swarm.storage.folder import Folder

_COPY_SECONDS = 60.0


class Tracker(Protocol):
    """An experiment tracker that gets a run's scalars."""

    name: str

    def add(self, event: Event, figures: dict[str, Any]) -> None:
        """Record a step, an evaluation, its samples or a restore."""

    def close(self) -> None: ...


def _scalars(event: Event, figures: dict[str, Any]) -> dict[str, float]:
    values = {}
    if event["event"] == "eval":
        values = {"eval/loss": event["loss"], "eval/perplexity": event["perplexity"]}
    elif event["event"] == "step":
        values = {
            "train/loss": event["loss"],
            "train/grad_norm": event["grad_norm"],
            "train/lr": event["lr"],
            "swarm/tokens_per_second": figures["tokens_per_second"],
            "swarm/mfu": figures["mfu"],
            "swarm/lost_seconds": figures["lost_seconds"],
            "swarm/workers": len(figures.get("workers", ())),
        }
    kind = "eval" if event["event"] == "eval" else "train"
    values = {f"{kind}/{name}": value for name, value in plain_scalars(event).items()} | values
    for source, own in event.get("sources", {}).items():
        values |= {f"{kind}/{figure}/{source}": own[figure] for figure in ("loss", "tokens")}
    return {name: value for name, value in values.items() if value is not None}


def _as_code_block(text: str) -> str:
    """TensorBoard renders Markdown, in which a model's text could load an image or show a link."""
    return "\n".join(f"    {line}" for line in text.splitlines())


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, folder: str) -> None:
        """Object stores cannot append, so the files are written here and copied there."""
        self._target = Folder(folder)
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = self._target.path if self._target.is_local else self._scratch.name
        self._writer: Any = None
        self._copied_at = time.monotonic()

    def add(self, event: Event, figures: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if event["event"] == "restore":
            self.close()
            return
        if self._writer is None:
            # Whatever an earlier writer said of the steps that are now taken again is hidden.
            first = event["step"] if event["event"] == "step" else event["step"] + 1
            self._writer = SummaryWriter(self._folder, purge_step=first, max_queue=10_000, flush_secs=30)
        for name, value in _scalars(event, figures).items():
            self._writer.add_scalar(name, value, event["step"], event["time"])
        for number, sample in enumerate(event.get("samples", ())):
            text = _as_code_block(f"{prompt_text(sample)}\n---\n{sample['completion']}")
            self._writer.add_text(f"samples/{number}", text, event["step"], event["time"])
        if time.monotonic() - self._copied_at > _COPY_SECONDS:
            self._writer.flush()
            with suppress(Exception):  # The next copy has it all again.
                self._copy()

    def _copy(self) -> None:
        self._copied_at = time.monotonic()
        for file in Path(self._scratch.name).iterdir():
            self._target.write(file.name, file.read_bytes())

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._copy()
        self._writer = None


class _WandB:
    name = "Weights & Biases"

    def __init__(self, run: ResolvedRun) -> None:
        assert run.settings.logging.wandb
        config = json.loads(without_secrets(run.settings.model_dump_json()))
        self._options: dict[str, Any] = run.settings.logging.wandb.model_dump()
        self._options.update(id=run.record.id, config=config)
        self._run: Any = None

    def add(self, event: Event, figures: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if self._run is None:
            # Its capture of the console would upload the invites.
            settings = wandb.Settings(console="off", silent=True, disable_git=True, x_disable_stats=True)
            self._run = wandb.init(**self._options, resume="allow", settings=settings)
            self._run.define_metric("*", step_metric="step")  # Its own counter cannot go back after a rollback.
        if scalars := _scalars(event, figures):
            self._run.log(scalars | {"step": event["step"]})
        if samples := event.get("samples"):
            rows = [[event["step"], prompt_text(sample), sample["completion"]] for sample in samples]
            self._run.log({"samples": wandb.Table(["step", "prompt", "completion"], rows), "step": event["step"]})

    def close(self) -> None:
        if self._run:
            self._run.finish()


def require_libraries(logging: Logging) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(logging, name) and not importlib.util.find_spec(name):
            raise InputError(f"logging.{name} needs that package: install swarm's {name} extra")


def trackers_of(run: ResolvedRun) -> list[Tracker]:
    logging = run.settings.logging
    trackers: list[Tracker] = []
    if logging.tensorboard is True:
        trackers.append(_TensorBoard(f"{run.settings.output}/tensorboard"))
    elif logging.tensorboard:
        trackers.append(_TensorBoard(logging.tensorboard))
    if logging.wandb:
        trackers.append(_WandB(run))
    return trackers

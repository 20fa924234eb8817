"""Everything that is checked and fixed before a worker starts."""

import datetime
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from swarm.coordinator.training.data_changes import checked_inventory, explain_other_data, first_inventory
from swarm.coordinator.training.data_preflight import DataOpener, RunData, find_data, reading_of
from swarm.coordinator.training.data_report import describe_totals, describe_warnings, end_of_turn_warning
from swarm.coordinator.training.held_out_fingerprint import held_out_fingerprint
from swarm.coordinator.training.loss_preflight import TRIAL_EXAMPLES, check_loss, try_loss
from swarm.coordinator.training.model_preflight import check_model, open_model, resolve_model
from swarm.coordinator.training.resume_point import choose_rewind
from swarm.coordinator.training.run_tokenizer import RunTokenizer
from swarm.data.batches import Batch
from swarm.data.mixture import Mixture
from swarm.data.skipping import Place, batches_after
from swarm.errors import InputError, without_secrets
from swarm.model.common import rope_threshold
from swarm.model.losses.base import Loss
from swarm.model.losses.registry import make_loss
from swarm.model.meta_model import MetaModel
from swarm.model.training.lora import trained_parts
from swarm.settings import TrainSettings
from swarm.settings.optimizer import names_tensor
from swarm.storage.checkpoints import BestMark, CheckpointId, Rewind
from swarm.storage.model_files import ModelFiles
from swarm.storage.output import Output, RunRecord, model_digest


@dataclass
class ResolvedRun:
    """A run whose model, data and output have been opened and checked."""

    settings: TrainSettings  # The revision is pinned, paths are absolute and seq_len is filled in.
    files: ModelFiles
    config: dict[str, Any]
    meta_model: MetaModel
    tokens: RunTokenizer
    has_dropout: bool
    loss: Loss
    corpus: Mixture
    held_out: Batch | None
    steps: int
    output: Output
    record: RunRecord
    assets: dict[str, bytes]  # An export needs these files beside the weights.
    inventory: bytes  # The list of the data's files, as the output stores it.
    rewind: Rewind | None
    inference_digest: str = ""  # That of the reward functions and the teacher, once those are opened.

    def batches_after(self, step: int, cursor: str) -> Iterator[Batch]:
        """Yield the batches of the steps after this one, whose cursor is given."""
        unwanted = self.settings.data.skipped_batches
        return batches_after(self.corpus, self.settings.batch_rows, Place.parse(step, cursor), unwanted)

    @cached_property
    def held_out_fingerprint(self) -> str:
        return held_out_fingerprint(self.settings.objective, self.loss, self.held_out, self.inference_digest)

    def best_checkpoint(self) -> tuple[CheckpointId, BestMark] | None:
        """Read the best from the output. A loss on other held-out data, or under another objective, does not count."""
        best = self.output.checkpoints.best() if self.settings.keeps_best else None
        return best if best and best[1].fingerprint == self.held_out_fingerprint else None

    @property
    def scales_by_length(self) -> bool:
        """Whether the model's rotary scaling depends on the length that a row is padded to."""
        return rope_threshold(self.meta_model.config) is not None


class RunInputs:
    """A run's output, model and tokenizer, opened as far as reading its data takes. No weights are read."""

    def __init__(self, settings: TrainSettings, notify: Callable[[str], None]) -> None:
        self.settings = settings = settings.model_copy(deep=True)
        self._notify = notify
        self.loss = make_loss(settings.objective)
        self.output = Output(settings.output)
        self.earlier = earlier = self.output.record()
        self.reading = reading_of(settings, earlier, self.output)
        self._files = find_data(settings, self.reading, notify)
        self.asked_revision = settings.revision
        self.model = open_model(settings, earlier)
        settings.model = self.model.name
        settings.revision = self.model.revision
        settings.output = self.output.folder.url
        # Some chat templates print the date, so a run keeps that of its first start.
        self.date = datetime.date.fromisoformat(earlier.date) if earlier else datetime.date.today()
        self.tokens = RunTokenizer(self.model, settings, self.date, self.reading)
        added = self.tokens.added_ids.values()
        if settings.lora:
            named = (self.tokens.token_id(token, "lora.trainable_tokens") for token in settings.lora.trainable_tokens)
            settings.lora.trainable_tokens = list(trained := sorted({*named, *added}))
        self.config, self.meta_model = resolve_model(self.model, settings, earlier, max(added, default=-1) + 1)
        vocabulary = self.meta_model.config.vocab_size
        if settings.lora and trained and trained[-1] >= vocabulary:
            raise InputError(f"lora.trainable_tokens has {trained[-1]}, outside the model's vocabulary of {vocabulary}")

    def open_data(self) -> RunData:
        opener = DataOpener(
            self.settings, self.tokens, self.meta_model.config.vocab_size, self.date, self.reading, self.loss
        )
        data = opener.open(self._files, self._notify)
        if data.has_chats and (warning := end_of_turn_warning(self.settings, self.tokens, self.meta_model)):
            self._notify(f"warning: {warning}")
        return data


def resolve_run(settings: TrainSettings, notify: Callable[[str], None]) -> ResolvedRun:
    """Open and check all that a run needs. Raises InputError for whatever the user must change, and writes nothing."""
    inputs = RunInputs(settings, notify)
    settings, model = inputs.settings, inputs.model
    check_loss(settings, inputs.loss, inputs.meta_model)
    has_dropout = check_model(model, settings, inputs.meta_model)
    data = inputs.open_data()
    try:
        identity = _identity(settings, model, inputs.config, data)
        record = _record_to_resume(inputs.earlier, identity, inputs.output, data)
        if record and inputs.output.has_progress():
            inventory = checked_inventory(data.files, inputs.output, notify)
        else:
            inventory = first_inventory(data.files)
        if record is None:
            inputs.output.checkpoints.rewind = None
            record = RunRecord(
                id=uuid.uuid4().hex,
                model=without_secrets(model.name),
                asked_revision=inputs.asked_revision,
                revision=model.revision,
                date=inputs.date.isoformat(),
                reading=inputs.reading,
                identity=identity,
            )
        if settings.local_steps and settings.local_steps.model_fields_set.isdisjoint({"lr", "momentum"}):
            notify("local_steps: the default outer step overshoots in runs of tens of rounds; try lr: 1, momentum: 0")
        _report_data(settings, data.corpus, notify)
        if settings.objective.loss:
            try_loss(settings.objective, inputs.loss, next(data.corpus.batches(4 * TRIAL_EXAMPLES)).examples, notify)
        _check_growth(settings, data.corpus, notify)
        _report_no_decay(settings, inputs.meta_model, notify)
        if settings.optimizer.in_backward and settings.workers and settings.workers.max > 1:
            notify("with optimizer.in_backward a stage has one replica, and workers beyond the stages wait as spares")
        return ResolvedRun(
            settings=settings,
            files=model,
            config=inputs.config,
            meta_model=inputs.meta_model,
            tokens=inputs.tokens,
            has_dropout=has_dropout,
            loss=inputs.loss,
            corpus=data.corpus,
            held_out=data.held_out,
            steps=_count_steps(settings, data.corpus, notify),
            output=inputs.output,
            record=record,
            assets=inputs.tokens.assets(inputs.config, data.has_chats),
            inventory=inventory,
            rewind=choose_rewind(settings, inputs.output.checkpoints, notify),
        )
    except BaseException:
        data.corpus.close()
        raise


def _record_to_resume(
    earlier: RunRecord | None, identity: dict[str, Any], output: Output, data: RunData
) -> RunRecord | None:
    """Return the output's record if it is this run's. Another run's is replaced only if that never took a step."""
    if earlier is None or earlier.identity == identity:
        return earlier
    if output.has_progress():
        _refuse_other_run(earlier.identity, identity, output, data)
    return None


def _report_data(settings: TrainSettings, mixture: Mixture, notify: Callable[[str], None]) -> None:
    for name, corpus, _ in mixture.sources:
        label = f"data from {name}" if len(mixture.sources) > 1 else "data"
        notify(f"{label}: {describe_totals(corpus.sample, corpus.scale(corpus.sample), settings.objective)}")
        for warning in describe_warnings(corpus.sample):
            notify(f"warning: {warning}")


def _report_no_decay(settings: TrainSettings, meta_model: MetaModel, notify: Callable[[str], None]) -> None:
    """Many a run trains no bias or no norm, so those two entries may match nothing."""
    names = [name for part in trained_parts(meta_model, settings.lora).values() for name in part.shapes]
    for entry in settings.optimizer.no_decay:
        if entry.lower() not in ("bias", "norm") and not any(names_tensor(entry, name) for name in names):
            notify(f"warning: optimizer.no_decay: no trained tensor has {entry!r} in its name; one is {names[-1]}")


def _check_growth(settings: TrainSettings, mixture: Mixture, notify: Callable[[str], None]) -> None:
    ramp = settings.growth.seq_len
    if ramp is None:
        return
    if ramp.start > (settings.data.seq_len or 0):
        raise InputError(f"growth.seq_len.start is above data.seq_len, {settings.data.seq_len}, which it grows to")
    samples = [source.corpus.sample for source in mixture.sources]
    if any(sample.targets < sample.tokens - sample.sequences for sample in samples):
        notify("warning: growth.seq_len cuts only plain text; chats, and other rows with a prompt, stay whole")


def _count_steps(settings: TrainSettings, corpus: Mixture, notify: Callable[[str], None]) -> int:
    steps = settings.steps or settings.steps_for((settings.epochs or 1) * corpus.sequences)
    if settings.epochs and not corpus.is_counted:
        notify(f"{settings.epochs:g} epoch(s) are about {steps} steps, estimated from a sample of the data")
    return steps


def _identity(settings: TrainSettings, model: ModelFiles, config: dict[str, Any], data: RunData) -> dict[str, Any]:
    """Return what must stay the same when a run resumes. Files count by their content, so they may be moved."""
    weights = model.weights_fingerprint() if settings.init == "pretrained" else None
    identity = {
        "init": settings.init,
        "model": model_digest(config, weights),
        **data.identity,
        "seed": settings.seed,
        "batch_size": settings.batch_size,
        "optimizer.name": settings.optimizer.name,
        "optimizer.momentum": bool(settings.optimizer.momentum),
        "lora": None,
        "local_steps": bool(settings.local_steps),
    }
    # Newer settings count only if they are used, so that an older run stays the same run.
    if settings.lora:
        identity["lora"] = {key: value for key, value in settings.lora.model_dump().items() if value != []}
    if settings.objective.name != "sft":
        identity["objective.name"] = settings.objective.name
    if settings.added_tokens:
        identity["added_tokens"] = settings.added_tokens
    for key, ramp in settings.growth.model_dump(exclude_none=True).items():
        identity[f"growth.{key}"] = ramp
    return identity


def _refuse_other_run(earlier: dict[str, Any], current: dict[str, Any], output: Output, data: RunData) -> NoReturn:
    keys = [key for key in current | earlier if key not in earlier or earlier[key] != current.get(key)]
    key = "objective.name" if "objective.name" in keys else keys[0]  # Another objective reads the data differently.
    detail = f"was {earlier[key]}, not {current.get(key)}" if type(earlier.get(key)) is int else "was different"
    if key in ("data.path", "data.mix"):
        detail += explain_other_data(data.files, output)
    raise InputError(f"output {output.folder.url} holds another run, whose {key} {detail}; choose a new output")

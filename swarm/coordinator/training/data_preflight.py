"""Opening a run's data: its sources, what is held out of them, and what the user should know before it starts."""

import datetime
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from swarm.coordinator.training.data_changes import SourceFiles, Sources
from swarm.coordinator.training.run_tokenizer import RunTokenizer
from swarm.data.batches import Batch
from swarm.data.corpus import Corpus
from swarm.data.files import File, find_files
from swarm.data.formats import FileRange
from swarm.data.held_out import SplitSource, held_out, split_sources
from swarm.data.loss_columns import LossColumns
from swarm.data.mixture import Mixture, Source, combined
from swarm.data.preference_rows import PairReader, VerdictReader
from swarm.data.preferences import PairEncoder, VerdictEncoder
from swarm.data.prompts import PromptEncoder, PromptReader
from swarm.data.reading_1.comparison import misread_rows
from swarm.data.reading_1.rows import RowReader1
from swarm.data.reading_1.tokenization import Encoder1
from swarm.data.rows import Reader, Row, RowReader
from swarm.data.shuffling import RowSource, SmallCorpusSource, open_source
from swarm.data.splits import Selection, find_split
from swarm.data.tokenization import Encoder
from swarm.errors import InputError, without_secrets
from swarm.model.losses.base import Loss
from swarm.settings import DataSource, Grpo, TrainSettings
from swarm.storage.output import Output, RunRecord, digest

READING = 2  # How rows become batches. Any change to that needs a new version, and the old one kept for its runs.
Notify = Callable[[str], None]
# An objective's `row_kind` chooses how its rows are read and tokenized.
ROW_KINDS: dict[str, tuple[type[RowReader], type[Encoder]]] = {
    "supervised": (RowReader, Encoder),
    "pairs": (PairReader, PairEncoder),
    "verdicts": (VerdictReader, VerdictEncoder),
}


def reading_of(settings: TrainSettings, earlier: RunRecord | None, output: Output) -> int:
    """Return the reading for a run: the one that it began with, if it has begun."""
    if earlier is None or earlier.reading == READING or not output.has_progress():
        return READING
    if earlier.reading > READING:
        raise InputError(f"output {output.folder.url} reads its data in a way that needs a newer release of swarm")
    data = settings.data
    newer = {key: getattr(data, key) for key in ("mix", "prompt_template", "split", "subset")}
    if any(newer.values()) or not settings.objective.is_cross_entropy or (settings.eval and settings.eval.fraction):
        return READING  # It cannot be the same run.
    return earlier.reading


@dataclass
class DataFiles:
    """The files of each source, and those for evaluation. Finding them needs no model, so it comes first."""

    training: list[list[File]]
    evaluation: list[File]


def find_data(settings: TrainSettings, reading: int, notify: Notify) -> DataFiles:
    evaluation = settings.eval
    eval_files = []
    if evaluation and evaluation.path and reading == 1:
        eval_files = _without_arrow(find_files(evaluation.path, "eval.path", notify))
    elif evaluation and evaluation.path:
        eval_files = find_split(evaluation.path, Selection("eval", evaluation.split, evaluation.subset, True), notify)
    held = {file.identity for file in eval_files}
    training = []
    for section, source in settings.data.sources.items():
        assert source.path
        if reading == 1:
            files = _without_arrow(find_files(source.path, "data.path", notify))
        else:
            files = find_split(source.path, Selection(section, source.split, source.subset), notify)
        shared = [file.path for file in files if file.identity in held]
        if shared and reading == 1:
            notify(f"warning: this run trains on {shared[0]}, which is also in eval.path, as it did from its start")
        elif len(shared) == len(files):
            notify(f"warning: eval.path has all the files of {section}.path, so its loss is not that of held-out data")
        elif shared:
            files = [file for file in files if file.identity not in held]
            notify(f"{section}.path: {len(shared)} file(s) of eval.path are not trained on, such as {shared[0]}")
        training.append(files)
    return DataFiles(training, eval_files)


def _without_arrow(files: list[File]) -> list[File]:
    """Reading 1 passed over Arrow files."""
    return [file for file in files if file.format != "arrow"]


@dataclass
class RunData:
    """A run's open data."""

    corpus: Mixture
    held_out: Batch | None
    identity: dict[str, Any]  # What a resume must not change about it.
    files: Sources

    @property
    def has_chats(self) -> bool:
        return any(source.corpus.sample.chats for source in self.corpus.sources)


class DataOpener:
    """Makes a run's readers and its encoder, and opens its files with them."""

    def __init__(
        self,
        settings: TrainSettings,
        tokens: RunTokenizer,
        vocabulary: int,
        date: datetime.date,
        reading: int,
        loss: Loss,
    ) -> None:
        assert settings.data.seq_len
        self._settings = settings
        self._tokens = tokens
        self._vocabulary = vocabulary
        self._reading = reading
        self._reader_type, encoder_type = ROW_KINDS[settings.objective.row_kind]
        self._loss_columns = LossColumns(loss.sequence_columns, loss.target_columns, loss.candidates)
        self._as_chat = bool(settings.data.chat_template)
        # An adapter is used with its base's stop tokens, so the model must go on to one of those.
        closes_chats = bool(settings.lora and tokens.new_end_of_turn)
        self._newest_encoder = encoder_type(
            tokens.tokenizer, settings.data.seq_len, vocabulary, tokens.chat, closes_chats
        )
        self._encoder = self._newest_encoder
        if reading == 1:
            self._encoder = Encoder1(tokens.tokenizer, settings.data.seq_len, vocabulary, date, self._as_chat)
        if isinstance(settings.objective, Grpo):
            room = settings.data.seq_len - settings.objective.max_completion_length
            if room < 1:
                length = f"data.seq_len, which is {settings.data.seq_len}"
                raise InputError(f"objective.max_completion_length leaves no room for a prompt in {length}")
            self._encoder = PromptEncoder(tokens.tokenizer, room, vocabulary, tokens.chat)

    def _newest_reader(self, source: DataSource) -> RowReader:
        template = self._tokens.chat.source if self._tokens.chat else ""
        return self._reader_type(
            source.columns, self._vocabulary, template, self._as_chat, source.prompt_template, self._loss_columns
        )

    def _reader(self, source: DataSource) -> Reader:
        if isinstance(self._settings.objective, Grpo):
            template = self._tokens.chat.source if self._tokens.chat else ""
            return PromptReader(source.columns, template, self._as_chat, source.prompt_template)
        return RowReader1(source.columns, self._vocabulary) if self._reading == 1 else self._newest_reader(source)

    def open(self, files: DataFiles, notify: Notify) -> RunData:
        settings = self._settings
        seed = settings.seed if settings.data.shuffle else None
        fraction = settings.eval.fraction if settings.eval else None
        share = 1 / len(files.training)
        sections = settings.data.sources
        with ExitStack() as on_error:
            opened: Sequence[RowSource] = [
                on_error.enter_context(closing(open_source(own_files, self._reader(source), seed, share)))
                for source, own_files in zip(sections.values(), files.training, strict=True)
            ]
            splits = split_sources(opened, fraction) if fraction else []
            sources = []
            for (section, source), rows in zip(sections.items(), splits or opened, strict=True):
                corpus = Corpus(rows, self._encoder, seed, settings.data.max_bad_rows, f"{section}.path", share)
                sources.append(Source(without_secrets(source.name), corpus, source.weight))
            mixture = Mixture(sources)
            held = self._held_out(files.evaluation, splits, mixture, notify)
            files_by_section = {
                section: SourceFiles(own_files, isinstance(rows, SmallCorpusSource))
                for section, own_files, rows in zip(sections, files.training, opened, strict=True)
            }
            data = RunData(mixture, held, self._identity(mixture), files_by_section)
            if self._reading == 1:
                self._warn_of_misreading(files.training[0], notify)
            on_error.pop_all()
        return data

    def _held_out(
        self, files: Sequence[File], splits: Sequence[SplitSource], mixture: Mixture, notify: Notify
    ) -> Batch | None:
        if self._settings.eval is None or not self._settings.eval.has_data:
            return None
        limit = self._settings.eval.max_sequences
        if splits:
            limits = [math.ceil(limit * share) for share in mixture.shares]
            parts = [
                held_out(split.held_out_rows(), self._encoder, own_limit, None)
                for split, own_limit in zip(splits, limits, strict=True)
            ]
        else:
            with closing(_rows_of(files, self._reader(self._settings.data.evaluated))) as rows:
                parts = [held_out(rows, self._encoder, limit, "eval.path")]
        batch = combined([part for part, _ in parts])
        if batch.has_nothing_to_learn:
            raise InputError("eval.fraction holds out no row with a target; raise it")
        for warning, count in batch.warnings.items():
            notify(f"warning: in the held-out data, {warning} ({count:,} rows)")
        if not all(is_whole for _, is_whole in parts):
            notify(f"only the first {len(batch.examples)} held-out sequences are used (eval.max_sequences)")
        if batch.truncated or batch.skipped:
            notify(f"held-out rows: {batch.truncated} truncated, {batch.skipped} skipped")
        return batch

    def _identity(self, mixture: Mixture) -> dict[str, Any]:
        """Files count by their content, so they may be moved."""
        settings = self._settings
        identity = {
            "data.columns": dict(settings.data.columns),
            "data.mix" if settings.data.mix else "data.path": mixture.fingerprint,
            "data.seq_len": settings.data.seq_len,
            "data.shuffle": settings.data.shuffle,
            "data.chat_template": digest([self._tokens.chat_template, self._as_chat]),
        }
        if self._reading == 1:
            return identity
        # A large corpus is known by its bytes alone, so how they are read counts separately.
        shapes = [[source.columns, source.prompt_template] for source in settings.data.sources.values()]
        fraction = settings.eval.fraction if settings.eval else None
        return identity | {"data.prompt_template": digest(shapes), "eval.fraction": fraction}

    def _warn_of_misreading(self, files: Sequence[File], notify: Notify) -> None:
        source = self._settings.data.defaults
        readings = (self._reader(source), self._encoder), (self._newest_reader(source), self._newest_encoder)
        for problem in misread_rows(files, *readings):
            notify(f"warning: this run goes on with the batches that release 0.1.0 made, in which {problem}")


def _rows_of(files: Sequence[File], reader: Reader) -> Generator[Row, None, None]:
    for row, _ in itertools.chain.from_iterable(reader.read(FileRange(file)) for file in files):
        yield row

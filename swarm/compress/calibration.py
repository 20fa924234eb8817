"""The tokens to calibrate on and those to score, read as a run reads its data."""

import datetime
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.compress.options import MAX_TOKENS, CompressOptions
from swarm.compress.overlap import HeldOutPassages
from swarm.coordinator.training.data_preflight import READING, DataOpener, RunData, find_data
from swarm.coordinator.training.data_report import describe_warnings
from swarm.coordinator.training.model_preflight import DEFAULT_SEQ_LEN
from swarm.coordinator.training.run_tokenizer import RunTokenizer
from swarm.data.example import Example
from swarm.errors import InputError
from swarm.model.losses.base import CrossEntropy
from swarm.model.meta_model import MetaModel
from swarm.settings import TrainSettings, parse_settings
from swarm.storage.model_files import ModelFiles

DATA_OPTIONS = "columns", "prompt_template", "chat_template", "split", "subset"
EVAL_OPTIONS = "eval.split", "eval.subset"
_MOST_HELD_OUT = 0.2  # Of data that is too short for both, at most this share is held out.
_SHORT_ROW = 16  # Enough held-out rows are read to fill the sequences, if they have this many tokens each.
_FLAGS = {"data.path": "--data", "eval.path": "--eval-data", "data.seq_len": "--seq-len"}
_ONLY_OF_RUNS = "eval.max_sequences", "not that of held-out data"  # Notices with these words are not true here.


class Tokens(NamedTuple):
    """Each is [sequences, length]."""

    calibration: Tensor
    held_out: Tensor

    def digest(self) -> str:
        return hashlib.sha256(
            repr([ids.shape for ids in self]).encode() + torch.cat(self).numpy().tobytes()
        ).hexdigest()


def read_tokens(
    files: ModelFiles,
    meta_model: MetaModel,
    options: CompressOptions,
    date: datetime.date,
    notify: Callable[[str], None],
) -> Tokens:
    """Rows are joined end to end, so no padding is calibrated on. None is in both sets, or twice in one."""

    def notify_with_flags(text: str) -> None:
        if not any(words in text for words in _ONLY_OF_RUNS):
            notify(_with_flags(text))

    length = _sequence_length(meta_model, options)
    try:
        settings = _run_settings(files, options, length)
        found = find_data(settings, READING, notify_with_flags)
        tokenizer = RunTokenizer(files, settings, date, READING)
        opener = DataOpener(settings, tokenizer, meta_model.config.vocab_size, date, READING, CrossEntropy())
        data = opener.open(found, notify_with_flags)
        with closing(data.corpus):
            for warning in describe_warnings(data.corpus.sources[0].corpus.sample):
                notify_with_flags(f"warning: {warning}")
            tokens = _divide(data, options, length, notify)
    except InputError as error:
        raise InputError(_with_flags(str(error))) from None
    if len(tokens.held_out) < options.eval_samples:
        notify(f"warning: the data fills only {len(tokens.held_out)} of the {options.eval_samples} samples to score")
    if len(tokens.calibration) < options.samples:
        notify(f"warning: --data fills only {len(tokens.calibration)} of the {options.samples} samples")
    return tokens


def _with_flags(text: str) -> str:
    """The readers name the keys of a run file."""
    for key, flag in _FLAGS.items():
        text = text.replace(key, flag)
    for key in EVAL_OPTIONS:
        text = re.sub(rf"(?<![\w/]){re.escape(key)}\b", f"--data-option {key}", text)
    return re.sub(rf"(?<![\w/])data\.({'|'.join(DATA_OPTIONS)})\b", r"--data-option \1", text)


def _sequence_length(meta_model: MetaModel, options: CompressOptions) -> int:
    context = getattr(meta_model.config, "max_position_embeddings", None) or math.inf
    length = int(options.seq_len or min(DEFAULT_SEQ_LEN, context))
    if length > context:
        raise InputError(f"--seq-len {length} is longer than the model's context of {context}")
    if max(options.samples, options.eval_samples) * length > MAX_TOKENS:
        raise InputError(f"the samples times --seq-len are above the limit of {MAX_TOKENS:,} tokens")
    return length


def _run_settings(files: ModelFiles, options: CompressOptions, length: int) -> TrainSettings:
    data = {"path": options.data, "seq_len": length}
    values = {"model": files.name, "data": data, "steps": 1, "output": "unused"}
    if options.eval_data:
        rows = options.eval_samples * math.ceil(length / _SHORT_ROW)
        values["eval"] = {"path": options.eval_data, "max_sequences": rows}
    overrides = []
    for option in options.data_option:
        key, equals, _ = option.partition("=")
        if not equals or not (key in EVAL_OPTIONS or key.partition(".")[0] in DATA_OPTIONS):
            raise InputError(f"--data-option is KEY=VALUE, with one of {', '.join(DATA_OPTIONS)}, not {option!r}")
        if key in EVAL_OPTIONS and not options.eval_data:
            raise InputError(f"{key} needs --eval-data")
        overrides.append(option if key in EVAL_OPTIONS else f"data.{option}")
    settings = parse_settings(values, overrides)
    if settings.eval and not settings.eval.subset and set(options.eval_data) <= set(options.data):
        settings.eval.subset = settings.data.subset
    return settings


def _divide(data: RunData, options: CompressOptions, length: int, notify: Callable[[str], None]) -> Tokens:
    seen: set[bytes] = set()
    corpus = data.corpus.sources[0].corpus
    epoch = _unseen(corpus.first_epoch(), seen)
    if data.held_out:
        held_out, labels = _joined(_unseen(data.held_out.examples, seen), options.eval_samples, length)
        if not len(held_out):
            raise InputError(
                f"--eval-data does not fill one sequence of {length} tokens; give more, or lower --seq-len"
            )
    else:
        available = corpus.sample.tokens * corpus.scale(corpus.sample) // length
        count = options.eval_samples
        if available < options.samples + count:
            count = max(1, min(count, int(_MOST_HELD_OUT * available)))
        held_out, labels = _joined(epoch, count, length)
    passages = HeldOutPassages(held_out.flatten(), labels.flatten())
    calibration, _ = _joined(passages.rows_without(epoch), options.samples, length)
    if passages.left_out:
        notify(f"{passages.left_out:,} sequence(s) of --data share a passage with the held-out data, and are left out")
    if not len(calibration):
        raise InputError(
            f"there is too little calibration data: beside what is held out, --data does not fill one sequence of "
            f"{length} tokens; give more, or lower --seq-len"
        )
    return Tokens(torch.from_numpy(calibration).long(), torch.from_numpy(held_out).long())


def _unseen(rows: Iterable[Example], seen: set[bytes]) -> Iterator[Example]:
    for row in rows:
        key = hashlib.sha256(row.ids.tobytes()).digest()
        if key not in seen:
            seen.add(key)
            yield row


def _joined(rows: Iterator[Example], count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the labels of up to `count` full sequences."""
    taken = [np.empty((2, 0), np.int32)]
    tokens = 0
    while tokens < count * length and (row := next(rows, None)) is not None:
        taken.append(np.stack([row.ids, row.labels]))
        tokens += len(row.ids)
    full = min(count, tokens // length)
    ids, labels = np.concatenate(taken, 1)[:, : full * length].reshape(2, full, length)
    return ids, labels

"""The tokens to calibrate on and those to score, read as a run reads its data."""

import datetime
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.compress.options import MAX_TOKENS, CompressOptions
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
_MOST_HELD_OUT = 0.2  # Of data that is too short for both, at most this share is held out.
_SHORT_ROW = 16  # Enough held-out rows are read to fill the sequences, if they have this many tokens each.
_ROWS_AT_ONCE = 64
_FLAGS = {"data.path": "--data", "eval.path": "--eval-data", "data.seq_len": "--seq-len"}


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
        if "eval.max_sequences" not in text:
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
            tokens = _divide(data, options, length)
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
    for option in options.data_option:
        if "=" not in option or re.split("[.=]", option)[0] not in DATA_OPTIONS:
            raise InputError(f"--data-option is KEY=VALUE, with one of {', '.join(DATA_OPTIONS)}, not {option!r}")
    return parse_settings(values, [f"data.{option}" for option in options.data_option])


def _divide(data: RunData, options: CompressOptions, length: int) -> Tokens:
    seen: set[bytes] = set()
    corpus = data.corpus.sources[0].corpus
    batches = data.corpus.batches(_ROWS_AT_ONCE)
    epoch = itertools.islice((row for batch in batches for row in batch.examples), math.ceil(corpus.sequences))
    if data.held_out:
        held_out = _joined(_unseen(data.held_out.examples, seen), options.eval_samples, length)
        if not len(held_out):
            raise InputError(
                f"--eval-data does not fill one sequence of {length} tokens; give more, or lower --seq-len"
            )
    else:
        available = corpus.sample.tokens * corpus.scale(corpus.sample) // length
        count = options.eval_samples
        if available < options.samples + count:
            count = max(1, min(count, int(_MOST_HELD_OUT * available)))
        held_out = _joined(_unseen(epoch, seen), count, length)
    calibration = _joined(_unseen(epoch, seen), options.samples, length)
    if not len(calibration):
        raise InputError(
            f"there is too little calibration data: beside what is held out, --data does not fill one sequence of "
            f"{length} tokens; give more, or lower --seq-len"
        )
    return Tokens(calibration, held_out)


def _unseen(rows: Iterable[Example], seen: set[bytes]) -> Iterator[np.ndarray]:
    for row in rows:
        key = hashlib.sha256(row.ids.tobytes()).digest()
        if key not in seen:
            seen.add(key)
            yield row.ids


def _joined(rows: Iterator[np.ndarray], count: int, length: int) -> Tensor:
    """Return up to `count` full sequences."""
    taken = [np.empty(0, np.int32)]
    tokens = 0
    while tokens < count * length and (row := next(rows, None)) is not None:
        taken.append(row)
        tokens += len(row)
    full = min(count, tokens // length)
    return torch.from_numpy(np.concatenate(taken)[: full * length]).long().view(full, length)

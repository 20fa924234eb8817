"""A model that another swarm serves, checked against the run's own."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swarm.coordinator.training.generation.interfaces import Serving
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.completions import Scores
from swarm.data.example import Example
from swarm.errors import InputError, SwarmError, describe
from swarm.model.labels import IGNORED
from swarm.wire.auth.pki import parse_invite

_MAX_INVITE_BYTES = 4096
_PROBE = "Two tokenizers agree,\n\tif  they split 12345.678 naïve 世界 🙂 {code(x_1)} alike. "


def _invite(given: str) -> str:
    """Return an invite, which may be given as the file that holds it."""
    try:
        parse_invite(given)
        return given
    except InputError:
        pass
    try:
        with Path(given).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(_MAX_INVITE_BYTES).strip()
    except (OSError, ValueError):
        raise InputError("it is neither a whole invite nor a UTF-8 file that holds one") from None


def _difference(own: Any, theirs: Any) -> str:
    """Say how two tokenizers differ in what ids mean. The teacher may have further tokens."""
    their_ids = theirs.get_vocab()
    for token, token_id in sorted(own.get_vocab().items(), key=lambda item: item[1]):
        if their_ids.get(token) != token_id:
            found = f"has it as {their_ids[token]}" if token in their_ids else "lacks it"
            return f"the run's token {token_id} is {token!r}, and that model {found}"
    if own(_PROBE, add_special_tokens=False)["input_ids"] != theirs(_PROBE, add_special_tokens=False)["input_ids"]:
        return "they have the same tokens, but split text differently"
    return ""


class CheckedTeacher:
    """Scores the targets of a run's sequences."""

    def __init__(self, run: ResolvedRun, serving: Serving, key: str, given: str, notify: Callable[[str], None]):
        """`key` is the setting that has `given`, an invite or its file."""
        self._key = key
        self._vocabulary = run.meta_model.config.vocab_size
        try:
            self._teacher = serving.open_teacher(_invite(given), run.settings.timeouts.wait, notify)
        except SwarmError as error:
            raise InputError(f"{key}: {describe(error)}") from None
        self.id = self._teacher.id
        try:
            self._check(run, notify)
        except BaseException:
            self.close()
            raise

    def _check(self, run: ResolvedRun, notify: Callable[[str], None]) -> None:
        teacher = self._teacher
        own = run.tokens.tokenizer
        label = f"{self._key}: {teacher.name}"
        if own is not None and teacher.tokenizer is not None:
            if difference := _difference(own, teacher.tokenizer):
                raise InputError(f"{label} has another tokenizer: {difference}")
        elif teacher.vocabulary != self._vocabulary:
            raise InputError(f"{label} has a vocabulary of {teacher.vocabulary}, and the run of {self._vocabulary}")
        else:
            notify(f"warning: {label} and the run's model do not both have a tokenizer, so they are not compared")
        length = run.settings.data.seq_len or 0
        if teacher.max_positions and length > teacher.max_positions:
            raise InputError(f"{label} has a context of {teacher.max_positions}, and data.seq_len is {length}")

    def score(self, sequences: Sequence[Example], top_k: int, cancelled: threading.Event) -> list[Scores]:
        """Return a row for each target. A likely token that the run's model lacks has id 0 and no probability."""
        places = [np.flatnonzero(sequence.labels[1:] != IGNORED) + 1 for sequence in sequences]
        asked = [
            (sequence.ids[: own[-1] + 1], own[0]) for sequence, own in zip(sequences, places, strict=True) if own.size
        ]
        for ids, _ in asked:
            if ids.max() >= self._teacher.vocabulary:
                raise InputError(f"{self._key}: the data has token {ids.max()}, which {self._teacher.name} lacks")
        try:
            answers = iter(self._teacher.score([(ids.tolist(), int(first)) for ids, first in asked], top_k, cancelled))
        except SwarmError as error:
            raise SwarmError(f"{self._key} cannot score the batch: {describe(error)}") from None
        nothing = Scores(np.zeros(0, np.float32), np.zeros((0, top_k), np.int32), np.zeros((0, top_k), np.float32))
        return [
            self._at_targets(next(answers), own - own[0], sequence.labels[own]) if own.size else nothing
            for sequence, own in zip(sequences, places, strict=True)
        ]

    def _at_targets(self, scores: Scores, rows: np.ndarray, targets: np.ndarray) -> Scores:
        logprobs, top_ids, top_logprobs = (array[rows] for array in scores)
        is_unknown = top_ids >= self._vocabulary
        top_ids[is_unknown] = 0
        top_logprobs[is_unknown] = -np.inf
        has_none = is_unknown.all(1)  # The target itself then stands in, as a distribution needs some token.
        top_ids[has_none, :1] = targets[has_none, None]
        top_logprobs[has_none, :1] = logprobs[has_none, None]
        return Scores(logprobs, top_ids, top_logprobs)

    def close(self) -> None:
        self._teacher.close()

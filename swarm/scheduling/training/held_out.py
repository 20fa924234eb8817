"""What follows from the held-out loss: keeping the best checkpoint, and stopping early.

Neither may depend on a failure. So the count for early stopping travels with the weights, in `Progress`, and training
waits until a new best is stored. Weights that are restored have not heard of their own step's evaluation, which is
therefore repeated.
"""

import copy
import math
from dataclasses import dataclass

from swarm.scheduling.decisions import MarkBest
from swarm.wire import swarm_pb2 as pb


@dataclass(frozen=True)
class HeldOutRules:
    """What a run does with its held-out loss."""

    keeps_best: bool = False
    patience: int | None = None
    min_delta: float = 0.0
    fingerprint: str = ""  # Losses are comparable only while this stays the same.

    @property
    def are_any(self) -> bool:
        return self.keeps_best or bool(self.patience)


class HeldOutJudge:
    """Judges the evaluations of the weights that the workers have."""

    def __init__(self, rules: HeldOutRules) -> None:
        self._rules = rules
        self._stored_loss = math.inf  # That of the best checkpoint.
        self._is_marking = False
        self.unstored: MarkBest | None = None  # Training waits for this.
        self.plateau: pb.Plateau | None = None  # The next commit is to carry it.

    def restart(self, stored_loss: float) -> None:
        """Forget the evaluations of weights that are given up."""
        self._stored_loss = stored_loss
        self._is_marking = False
        self.unstored = None
        self.plateau = None

    def evaluated(self, progress: pb.Progress, loss: float) -> None:
        rules = self._rules
        if rules.keeps_best and math.isfinite(loss) and loss < self._stored_loss:
            self.unstored = MarkBest(progress.step, loss)
        if not rules.patience:
            return
        plateau = copy.copy(progress.plateau)
        if plateau.fingerprint != rules.fingerprint:
            plateau = pb.Plateau(fingerprint=rules.fingerprint)
        if math.isfinite(loss) and (not plateau.step or loss < plateau.loss - rules.min_delta):
            plateau = pb.Plateau(fingerprint=rules.fingerprint, step=progress.step, loss=loss)
        else:
            plateau.evaluations += 1
        self.plateau = plateau

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.plateau and self._rules.patience and self.plateau.evaluations >= self._rules.patience)

    def take_mark(self, saved_step: int) -> MarkBest | None:
        """Return the mark to write, once, when the checkpoint of a new best is published."""
        if self._is_marking or self.unstored is None or self.unstored.step != saved_step:
            return None
        self._is_marking = True
        return self.unstored

    def marked(self, mark: MarkBest) -> None:
        if mark is self.unstored:
            self._stored_loss = mark.loss
            self._is_marking = False
            self.unstored = None

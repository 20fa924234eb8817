"""What training needs of serving. It imports none of that, and is handed a `Serving` instead."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from swarm.data.completions import Completion, Scores
from swarm.settings import Sampling


class Policy(Protocol):
    """The model that is being trained. Its calls outlive any worker, and raise `CancelledError` when cancelled."""

    def complete(
        self,
        version: int,
        prompts: Sequence[tuple[list[int], int]],
        count: int,
        sampling: Sampling,
        stops: Collection[int | str],
        cancelled: threading.Event,
    ) -> list[list[Completion]]:
        """Return `count` completions for each prompt and its seed, from the weights that this commit made."""

    def close(self) -> None: ...


class Teacher(Protocol):
    """A model that another swarm serves. Its calls end as a `Policy`'s do."""

    name: str
    id: str  # It changes with the served weights.
    tokenizer: Any  # It is None if the model has none.
    vocabulary: int
    max_positions: int | None

    def score(self, rows: Sequence[tuple[list[int], int]], top_k: int, cancelled: threading.Event) -> list[Scores]:
        """Score the tokens of each row from the given position on, which is at least 1."""

    def close(self) -> None: ...


class Serving(Protocol):
    """Opens clients. Their calls fail once some blocks have had no worker for `timeout` seconds."""

    def open_policy(self, invite: str, tokenizer: Any, timeout: float) -> Policy:
        """`invite` is the coordinator's own."""

    def open_teacher(self, invite: str, timeout: float, notify: Callable[[str], None]) -> Teacher: ...

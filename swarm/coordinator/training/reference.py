"""The reference model's log-probabilities, which come from the workers and need no second copy of the weights."""

import hashlib
import itertools
import math
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.example import Example
from swarm.errors import SwarmError
from swarm.logs import log_exception
from swarm.storage.deadline import within
from swarm.storage.reference_store import KEY_BYTES, ReferenceStore
from swarm.storage.store_errors import explain_store_error

MAX_AHEAD = 1 << 20  # One visit to the starting model scores about this many sequences at most.
_PASS_SEQUENCES = 256  # One scoring pass takes at least this many, so that the pipeline is seldom empty.
_WRITE_SECONDS = 60.0
_NOTICE_SECONDS = 30.0
_CLOSE_SECONDS = 30.0

Later = Callable[[], Iterable[list[Example]]]  # It yields the sequences that each of the coming steps will need.


class Reference(Protocol):
    """Only the coordinator's thread calls these."""

    is_base_model: bool  # The workers score with their LoRA switched off, and otherwise with the starting weights.

    def look_up(self, sequences: Sequence[Example]) -> list[float] | None:
        """Return each sequence's summed log-probability, or None if `to_score` must come first."""

    def to_score(self, sequences: Sequence[Example], later: Later) -> list[Example] | None:
        """Return the sequences for the next scoring pass, or None if they are not ready."""

    def add(self, sequences: Sequence[Example], log_probs: Sequence[float]) -> None:
        """Take the result of that pass."""

    def close(self) -> None: ...


def sequence_key(sequence: Example, temperature: float) -> bytes:
    content = np.concatenate([sequence.ids, sequence.labels]).astype("<i4").tobytes()
    return hashlib.blake2b(struct.pack("<d", temperature) + content, digest_size=KEY_BYTES).digest()


class BaseModelReference:
    """The base under a LoRA. It scores each batch before its step, and remembers the results for later epochs."""

    is_base_model = True

    def __init__(self, run: ResolvedRun) -> None:
        self._temperature = run.loss.temperature
        self._known: dict[bytes, float] = {}

    def _key(self, sequence: Example) -> bytes:
        return sequence_key(sequence, self._temperature)

    def look_up(self, sequences: Sequence[Example]) -> list[float] | None:
        keys = list(map(self._key, sequences))
        return [self._known[key] for key in keys] if all(key in self._known for key in keys) else None

    def to_score(self, sequences: Sequence[Example], later: Later) -> list[Example] | None:
        if len(self._known) > MAX_AHEAD:
            self._known.clear()
        return [sequence for sequence in sequences if self._key(sequence) not in self._known]

    def add(self, sequences: Sequence[Example], log_probs: Sequence[float]) -> None:
        self._known.update(zip(map(self._key, sequences), log_probs, strict=True))

    def close(self) -> None:
        pass


class StoredReference(BaseModelReference):
    """The starting weights, which training changes. They score all that the run will need, and the output keeps it.

    One thread reads the store, and then writes to it. Another goes through the coming batches for what is missing.
    """

    is_base_model = False

    def __init__(self, run: ResolvedRun, wake: Callable[[], None], notify: Callable[[str], None]) -> None:
        super().__init__(run)
        self._run = run
        self._wake = wake
        self._notify = notify
        self._store = ReferenceStore(run.output.folder, run.record.id)
        self._notices: queue.SimpleQueue[str] = queue.SimpleQueue()  # The other threads' wait here.
        self._is_read = False
        self._writes: queue.SimpleQueue[dict[bytes, float] | None] = queue.SimpleQueue()
        self._unwritten: dict[bytes, float] = {}
        self._written_at = time.monotonic()
        # While the starting model is scoring, this has each pass's sequences, and then an empty list or an error.
        self._passes: queue.Queue[list[Example] | SwarmError] | None = None
        self._current: list[Example] | None = None
        self._scored = 0
        self._noticed_at = 0.0
        self._searched_steps = 0
        self._is_closed = False
        self._store_thread = threading.Thread(target=self._use_store, name="reference-store", daemon=True)
        self._store_thread.start()

    def look_up(self, sequences: Sequence[Example]) -> list[float] | None:
        while not self._notices.empty():
            self._notify(self._notices.get())
        if self._passes and self._current is None:
            self._take_pass(self._passes)
        return super().look_up(sequences) if self._is_read and not self._passes else None

    def to_score(self, sequences: Sequence[Example], later: Later) -> list[Example] | None:
        if self._passes is None and self._is_read:
            if super().look_up(sequences) is not None:  # The store was read only just now, and `wake` follows.
                return None
            self._notify("computing the starting model's log-probabilities for the whole run, which happens once")
            self._passes = queue.Queue(2)
            self._scored = 0
            self._noticed_at = time.monotonic()
            arguments = self._passes, itertools.chain([list(sequences)], later())
            threading.Thread(target=self._search, args=arguments, name="reference-search", daemon=True).start()
        return self._current

    def _take_pass(self, passes: "queue.Queue[list[Example] | SwarmError]") -> None:
        if passes.empty():
            return
        taken = passes.get()
        if isinstance(taken, SwarmError):
            self._passes = None
            raise taken
        if taken:
            self._current = taken
            return
        self._passes = None
        self._write()
        self._notify(f"the starting model has scored {self._scored:,} sequences")

    def add(self, sequences: Sequence[Example], log_probs: Sequence[float]) -> None:
        entries = dict(zip(map(self._key, sequences), log_probs, strict=True))
        self._known.update(entries)
        self._unwritten.update(entries)
        self._current = None
        self._scored += len(entries)
        now = time.monotonic()
        if now - self._written_at > _WRITE_SECONDS:
            self._write()
        if now - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = now
            self._notify(
                f"the starting model has scored {self._scored:,} sequences, for {self._searched_steps:,} steps"
            )

    def _write(self) -> None:
        if self._unwritten:
            self._writes.put(self._unwritten)
        self._unwritten = {}
        self._written_at = time.monotonic()

    def close(self) -> None:
        self._is_closed = True
        self._write()
        self._writes.put(None)
        self._store_thread.join(_CLOSE_SECONDS)

    # The store's thread. Whatever it fails to keep or to find is only computed again.

    def _use_store(self) -> None:
        self._read_store()
        self._is_read = True
        self._wake()
        for entries in iter(self._writes.get, None):
            self._write_store(entries)

    def _read_store(self) -> None:
        try:
            self._known = within(self._run.settings.timeouts.hang, self._store.read, self._notices.put)
        except Exception as error:
            cause = explain_store_error(error, "reading the reference")
            self._notices.put(f"the stored log-probabilities of the starting model cannot be read: {cause}")

    def _write_store(self, entries: dict[bytes, float]) -> None:
        try:
            within(self._run.settings.timeouts.hang, self._store.write, entries)
        except Exception as error:
            cause = explain_store_error(error, "writing the reference")
            self._notices.put(f"a resume would compute the starting model's log-probabilities again: {cause}")

    # The searching thread.

    def _search(self, passes: "queue.Queue[list[Example] | SwarmError]", steps: Iterable[list[Example]]) -> None:
        last: list[Example] | SwarmError = []
        try:
            for sequences in self._missing(steps):
                self._put(passes, sequences)
        except SwarmError as error:
            last = error
        except Exception as error:
            last = SwarmError(f"cannot read the data: {log_exception(error, 'reading the data')}")
        self._put(passes, last)

    def _missing(self, steps: Iterable[list[Example]]) -> Iterator[list[Example]]:
        """Yield the sequences without a score, a pass at a time, until the data only repeats itself."""
        run = self._run
        sources = zip(run.corpus.sources, run.corpus.shares, strict=True)
        # Any two epochs' worth of a source has all of its rows.
        repeats_after = 2 * max(source.corpus.sequences / share for source, share in sources) / run.settings.batch_size
        found: set[bytes] = set()
        gathered: list[Example] = []
        steps_since_new = 0
        for self._searched_steps, sequences in enumerate(steps):
            steps_since_new += 1
            for sequence in sequences:
                key = self._key(sequence)
                if key not in self._known and key not in found:
                    found.add(key)
                    gathered.append(sequence)
                    steps_since_new = 0
            if len(gathered) >= max(_PASS_SEQUENCES, 4 * len(sequences)):
                yield gathered
                gathered = []
            if self._is_closed or len(found) >= MAX_AHEAD or steps_since_new > repeats_after + 1:
                break
        if gathered:
            yield gathered

    def _put(self, passes: "queue.Queue[list[Example] | SwarmError]", item: list[Example] | SwarmError) -> None:
        while not self._is_closed:
            try:
                passes.put(item, timeout=1)
            except queue.Full:
                continue
            self._wake()
            return


def summed(log_probs: Sequence[np.ndarray]) -> list[float]:
    sums = [float(each.sum(dtype=np.float64)) for each in log_probs]
    if not all(map(math.isfinite, sums)):
        raise SwarmError("the model gives some rows log-probabilities that are not finite: use a wider precision")
    return sums

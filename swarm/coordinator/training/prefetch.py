"""Batches, read and split into microbatches a little ahead, on a thread of their own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from swarm.coordinator.training.microbatching import microbatch_size, prepare_batch
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.batches import Batch
from swarm.errors import SwarmError
from swarm.logs import log_exception
from swarm.scheduling.decisions import StepSpec
from swarm.scheduling.training.planning.layout import Layout
from swarm.wire import swarm_pb2 as pb

_AHEAD = 2


class _Prepared(NamedTuple):
    batch: Batch
    work: StepSpec | None


class BatchPrefetcher:
    """The `BatchSource` of data that needs nothing from the model."""

    def __init__(
        self,
        run: ResolvedRun,
        wake: Callable[[], None],
        on_batch: Callable[[Batch], None],
        splits: bool = True,
        extend: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> None:
        """It calls `wake` when a batch is ready, and `on_batch` when one is taken.

        A source that adds to the batches passes `splits=False`, and takes them from `batch_after`. What it can add
        ahead of time, `extend` adds on the prefetcher's thread.
        """
        self._splits = splits
        self._extend = extend
        self._run = run
        self._wake = wake
        self._on_batch = on_batch
        self._changed = threading.Condition()
        self._reading = threading.Lock()  # One thread at a time reads the corpus.
        self._ready: dict[int, _Prepared | SwarmError] = {}
        self._wanted_step = 0
        self._next_step = 0  # The thread prepares this one next.
        self._batches: Iterator[Batch] | None = None
        self._microbatch_size = 0
        self._held_out: StepSpec | None = None
        self._announced: _Prepared | None = None
        self._is_closed = False
        threading.Thread(target=self._produce, name="prefetch", daemon=True).start()

    def use(self, layout: Layout) -> None:
        run = self._run
        size = microbatch_size(run, layout)
        with self._changed:
            if size != self._microbatch_size:
                self._microbatch_size = size
                self._ready = {}
                self._next_step = 0
                self._batches = None
        if run.held_out and self._splits:
            self._held_out = prepare_batch(run, run.held_out, None, size)

    def held_out(self, progress: pb.Progress) -> StepSpec | None:
        return self._held_out

    def after(self, progress: pb.Progress) -> StepSpec | None:
        prepared = self._take(progress)
        return prepared.work if prepared else None

    def batch_after(self, progress: pb.Progress) -> Batch | None:
        """Return the next step's batch as it was read, or None if it is not ready."""
        prepared = self._take(progress)
        return prepared.batch if prepared else None

    def read_ahead(self, step: int, cursor: str) -> Iterator[Batch]:
        """Yield the batches of all the steps after this one. Any thread may go through them."""
        batches = self._run.batches_after(step, cursor)
        for _ in range(step, self._run.steps):
            with self._reading:
                if self._is_closed:
                    return
                batch = next(batches)
            yield batch

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        """It supplies no scoring passes."""

    def _take(self, progress: pb.Progress) -> _Prepared | None:
        step = progress.step + 1
        with self._changed:
            if step not in self._ready and step != self._next_step:
                self._ready = {}
                self._next_step = step
                self._batches = self._run.batches_after(progress.step, progress.cursor)
            self._ready.pop(step - 1, None)
            self._wanted_step = step
            self._changed.notify()
            prepared = self._ready.get(step)
        if prepared is None:
            return None
        if isinstance(prepared, SwarmError):
            raise prepared
        if prepared is not self._announced:
            self._announced = prepared
            self._on_batch(prepared.batch)
        return prepared

    def _has_room(self) -> bool:
        return self._batches is not None and self._next_step <= min(self._wanted_step + _AHEAD, self._run.steps)

    def _produce(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._has_room())
                batches = self._batches
                step = self._next_step
                size = self._microbatch_size
            if self._is_closed or batches is None:
                with self._reading:
                    self._run.corpus.close()
                return
            prepared = self._prepare(batches, step, size)
            with self._changed:
                if batches is self._batches:
                    self._ready[step] = prepared
                    self._next_step = step + 1
            self._wake()

    def _prepare(self, batches: Iterator[Batch], step: int, size: int) -> _Prepared | SwarmError:
        try:
            with self._reading:
                batch = next(batches)
            batch = self._extend(batch)
            return _Prepared(batch, prepare_batch(self._run, batch, step, size) if self._splits else None)
        except SwarmError as error:
            return error
        except StopIteration:  # The error of an earlier step has ended the iterator.
            return SwarmError("cannot read the data")
        except Exception as error:
            if self._is_closed:  # Closing has cut it short.
                return SwarmError("the run is over")
            return SwarmError(f"cannot read the data: {log_exception(error, 'reading the data')}")

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

"""Where each objective's batches come from."""

from collections.abc import Callable
from typing import Protocol

from swarm.coordinator.events import Reporter
from swarm.coordinator.training.prefetch import BatchPrefetcher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.scheduling.training.lifecycle import BatchSource


class OpenBatchSource(BatchSource, Protocol):
    def close(self) -> None:
        """End its threads, and close the data."""


def open_batch_source(run: ResolvedRun, wake: Callable[[], None], reporter: Reporter) -> OpenBatchSource:
    """Any thread may call `wake`, to have the source asked again. Only the coordinator's may use the `reporter`."""
    return BatchPrefetcher(run, wake, on_batch=reporter.data)

"""The coordinator's dealings with the store, on threads of their own, so that a slow or stuck store stalls nothing."""

import functools
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from swarm.coordinator.training.output_watcher import OutputWatcher, WatchListener
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.errors import InputError, SwarmError, without_secrets
from swarm.logs import log_exception
from swarm.scheduling.decisions import MarkBest, Publish, RestorePoint
from swarm.storage.checkpoints import BestMark, CheckpointId, Manifest, ShardFile
from swarm.storage.deadline import within
from swarm.storage.output import Superseded
from swarm.storage.store_errors import explain_store_error
from swarm.wire import swarm_pb2 as pb

_POLL_SECONDS = 2.0  # This often it looks for a newer coordinator, and flushes the metrics.
_REMOTE_POLL_SECONDS = 10.0
_CLOSE_SECONDS = 30.0
_HURRIED_CLOSE_SECONDS = 2.0
_MAX_FALSE_ALARMS = 3
T = TypeVar("T")


def _stored_progress(progress: pb.Progress) -> dict[str, Any]:
    """The keys belong to the checkpoint format, and stay as they are when the message's fields are renamed."""
    stored: dict[str, Any] = {
        "step": progress.step,
        "updates": progress.updates,
        "loss_scale": progress.loss_scale,
        "clean_steps": progress.clean_steps,
        "cursor": progress.cursor,
        "is_apart": progress.has_diverged,
    }
    if progress.HasField("plateau"):
        plateau = progress.plateau
        stored["plateau"] = {
            "step": plateau.step,
            "loss": plateau.loss,
            "evaluations": plateau.evaluations,
            "fingerprint": plateau.fingerprint,
        }
    return stored


def _read_progress(stored: Mapping[str, Any]) -> pb.Progress:
    return pb.Progress(
        step=stored["step"],
        updates=stored["updates"],
        loss_scale=stored["loss_scale"],
        clean_steps=stored["clean_steps"],
        cursor=stored["cursor"],
        has_diverged=stored["is_apart"],
        plateau=stored.get("plateau"),
    )


class OutputListener(WatchListener, Protocol):
    """Hears the results, on the writer's threads."""

    def published(self, publish: Publish, folder: str, error: str) -> None: ...

    def found(self, restore_point: RestorePoint) -> None: ...

    def marked(self, mark: MarkBest) -> None: ...


class OutputWriter:
    """Publishes manifests, finds checkpoints and writes the event log."""

    def __init__(self, run: ResolvedRun, listener: OutputListener) -> None:
        self._run = run
        self._output = run.output
        self._listener = listener
        self._patience = run.settings.timeouts.hang  # A call to the store is given up after this long.
        interval = _POLL_SECONDS if run.output.folder.is_local else _REMOTE_POLL_SECONDS
        self._watcher = OutputWatcher(run.output, listener, interval, self._patience)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_superseded = False
        self._has_stepped = False
        self._false_alarms: set[int] = set()  # In these generations a whole shard was called damaged.
        self._thread = threading.Thread(target=self._work, name="output-writer", daemon=True)
        self._thread.start()

    @property
    def is_superseded(self) -> bool:
        return self._is_superseded or self._watcher.is_superseded

    def record(self, event: Mapping[str, Any]) -> None:
        self._watcher.record(event)
        if event["event"] == "step" and not self._has_stepped:
            self._has_stepped = True
            self._tasks.put(self._note_first_step)

    def keep_vitals(self, vitals: Mapping[str, Any]) -> None:
        self._watcher.keep_vitals(vitals)

    def inspect(self, shard: str) -> None:
        """A worker says that this shard is damaged. Checkpoints are given up only on the coordinator's own evidence."""
        self._tasks.put(functools.partial(self._inspect, shard))

    def publish(self, publish: Publish) -> None:
        self._tasks.put(functools.partial(self._publish, publish))

    def mark_best(self, mark: MarkBest) -> None:
        self._tasks.put(functools.partial(self._mark_best, mark))

    def find_restore_point(self, new_generation: bool) -> None:
        self._tasks.put(functools.partial(self._find_restore_point, new_generation))

    def confirm_saved(self) -> None:
        """Raise if the newest checkpoint has been deleted. A store that does not answer is taken at its last word."""
        with suppress(Exception):
            within(min(self._patience, _REMOTE_POLL_SECONDS), self._watcher.check_newest)
        if self._watcher.is_newest_gone:
            raise SwarmError(f"the last checkpoint was deleted from {self._output.folder.url} as the run ended")

    def close(self, is_hurried: bool = False) -> None:
        """Finish the tasks so far, and flush the metrics, as far as the store answers in time."""
        seconds = _HURRIED_CLOSE_SECONDS if is_hurried else _CLOSE_SECONDS
        self._tasks.put(None)
        self._watcher.close(seconds)
        self._thread.join(seconds)

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except SwarmError as error:
                if isinstance(error, Superseded):
                    self._is_superseded = True
                self._listener.failed(error)
            except Exception as error:
                self._listener.failed(SwarmError(log_exception(error, "writing the output")))

    def _note_first_step(self) -> None:
        """The workers now hold weights that come from the chosen checkpoint, so the next coordinator may adopt them."""
        rewind = self._output.checkpoints.rewind
        if rewind is None or rewind.has_stepped:
            return
        try:
            within(self._patience, self._output.check_ownership)
            within(self._patience, self._output.record_rewind, rewind.model_copy(update={"has_stepped": True}))
        except Superseded:
            raise
        except Exception as error:
            cause = explain_store_error(error, "recording the first step")
            self._listener.notice(f"a restart would go on from a checkpoint, not from the workers: {cause}")

    def _inspect(self, shard: str) -> None:
        try:
            is_good = within(self._run.settings.timeouts.wait, self._output.checkpoints.verify, shard)
        except Exception as error:
            self._listener.notice(f"cannot check {shard}: {explain_store_error(error, 'checking a shard')}")
            return
        if not is_good:
            return
        self._false_alarms.add(self._output.generation)
        if len(self._false_alarms) == _MAX_FALSE_ALARMS:
            raise SwarmError(f"{shard} is whole, but workers cannot read it: every node must see the same output")

    def _publish(self, publish: Publish) -> None:
        checkpoints = self._output.checkpoints
        settings = self._run.settings
        name = CheckpointId.of(publish.save, publish.progress.step)
        manifest = Manifest(
            run=self._run.record.id,
            progress=_stored_progress(publish.progress),
            shards=[ShardFile(part=shard.part, size=shard.size, sha256=shard.sha256) for shard in publish.shards],
            settings=json.loads(without_secrets(settings.model_dump_json())),
            data_fingerprint=self._run.corpus.fingerprint,
        )
        try:
            within(self._patience, self._watcher.repair, with_assets=True)
            within(self._patience, checkpoints.publish, name, manifest)
        except Superseded:
            raise
        except Exception as error:
            self._listener.published(publish, "", explain_store_error(error, "publishing a checkpoint"))
            return
        self._false_alarms.clear()
        self._watcher.count_on(name)
        self._listener.published(publish, checkpoints.folder(name).url, "")
        self._sweep(name)

    def _sweep(self, newest: CheckpointId) -> None:
        wanted = self._run.settings.checkpoint
        try:
            # After the manifest: a coordinator that starts later than this look finds the new checkpoint.
            within(self._patience, self._output.check_ownership)
            within(self._patience, self._output.checkpoints.sweep, newest, wanted.keep, wanted.keep_every)
        except Superseded:
            raise
        except Exception as error:
            cause = explain_store_error(error, "removing old checkpoints")
            self._listener.notice(f"old checkpoints stay until after the next one: {cause}")

    def _until_answered(self, call: Callable[[], T], doing: str, purpose: str, failure: str) -> T:
        """Repeat a call that the run cannot go on without, while the store is out of reach."""
        deadline = time.monotonic() + self._run.settings.timeouts.wait
        while True:
            try:
                return call()
            except (Superseded, InputError):
                raise
            except Exception as error:
                cause = explain_store_error(error, doing)
                if time.monotonic() > deadline:
                    raise SwarmError(f"{failure}: {cause}") from error
                self._listener.notice(f"waiting for the output, to {purpose}: {cause}")
                time.sleep(_REMOTE_POLL_SECONDS)

    def _mark_best(self, mark: MarkBest) -> None:
        stored = BestMark(loss=mark.loss, fingerprint=self._run.held_out_fingerprint)

        def write() -> CheckpointId | None:
            within(self._patience, self._output.check_ownership)
            return within(self._patience, self._output.checkpoints.mark_best, mark.step, stored)

        failure = "the best checkpoint cannot be marked"
        name = self._until_answered(write, "marking the best checkpoint", "mark the best checkpoint", failure)
        if name is None:
            self._listener.notice(f"warning: the checkpoint of step {mark.step}, the best so far, was deleted")
        self._listener.marked(mark)
        if name:
            self._sweep(name)  # The last best one was kept for this.

    def _best_loss(self) -> float:
        best = self._run.best_checkpoint()
        return best[1].loss if best else math.inf

    def _find_restore_point(self, new_generation: bool) -> None:
        output = self._output
        wanted = output.generation + 1 if new_generation else output.generation
        self._watcher.count_on(None)

        def look() -> tuple[tuple[CheckpointId, Manifest] | None, float]:
            if output.generation < wanted:
                within(self._patience, output.next_generation)
            found = within(self._patience, lambda: next(output.checkpoints.newest_first(self._listener.notice), None))
            return found, within(self._patience, self._best_loss)

        failure = "the checkpoints cannot be read"
        newest, best_loss = self._until_answered(look, "listing the checkpoints", "read its checkpoints", failure)
        if newest is None and output.checkpoints.damaged:
            raise InputError(f"every checkpoint in {output.folder.url} is damaged; remove them to start again")
        rewind = output.checkpoints.rewind
        is_chosen = rewind is not None and not rewind.has_stepped
        if newest is None:
            self._listener.found(RestorePoint(wanted, is_chosen=is_chosen))
            return
        name, manifest = newest
        shards = tuple(pb.Shard(part=shard.part, size=shard.size, sha256=shard.sha256) for shard in manifest.shards)
        folder = output.checkpoints.folder(name).url
        self._watcher.count_on(name)
        progress = _read_progress(manifest.progress)
        self._listener.found(RestorePoint(wanted, progress, folder, shards, is_chosen, best_loss))

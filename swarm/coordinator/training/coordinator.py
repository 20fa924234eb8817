"""The coordinator of a training run. It joins the pure lifecycle and scheduler to the network, data and store."""

import itertools
import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from swarm.coordinator.access import AccessManager
from swarm.coordinator.control_plane import ControlPlane
from swarm.coordinator.events import Event, Reporter, as_saved
from swarm.coordinator.file_proxy import CheckpointProxy, ModelFileProxy, public_name
from swarm.coordinator.inbox import Inbox
from swarm.coordinator.interfaces import EventSink, Fleet, NoEventSink
from swarm.coordinator.service import CoordinatorService
from swarm.coordinator.state_dir import StateDir
from swarm.coordinator.training.batch_sources import open_batch_source
from swarm.coordinator.training.generation.inference import Inference
from swarm.coordinator.training.output_writer import OutputWriter
from swarm.coordinator.training.plan_summary import summary
from swarm.coordinator.training.planning import Planner, make_scheduler_config
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.coordinator.worker_stats import Capacity
from swarm.data.totals import all_warnings
from swarm.errors import SwarmError, describe
from swarm.model.losses.user_loss import source_digest
from swarm.model.training.lora import trained_parts
from swarm.scheduling import decisions as out
from swarm.scheduling.training.held_out import HeldOutRules
from swarm.scheduling.training.lifecycle import LifecycleConfig, RunLifecycle
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.scheduler import TrainingScheduler
from swarm.settings import Data, Eval, Grpo, Logging
from swarm.settings.generation import Reward
from swarm.storage.output import Superseded
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import FLEET, Caller
from swarm.wire.capabilities import BALANCE_LOSS, own_capabilities, settings_for
from swarm.wire.channels import close_unstarted

_HIDDEN = "(not shown)"
_SHARD_EXTRA_BYTES = 16 << 20  # A shard also has a header and stored buffers.


def _shard_sizes(run: ResolvedRun) -> dict[str, int]:
    values_per_weight = 1 + len(run.settings.slots)
    parts = trained_parts(run.meta_model, run.settings.lora)
    return {name: 4 * values_per_weight * part.size + _SHARD_EXTRA_BYTES for name, part in parts.items()}


def _as_message(risk: out.StageRisk) -> pb.StageRisk:
    first, end = risk.blocks
    return pb.StageRisk(blocks={"first": first, "end": end}, fallback=risk.fallback, steps=risk.steps)


def _lifecycle_config(run: ResolvedRun, fleet: Fleet) -> LifecycleConfig:
    settings = run.settings
    rules = HeldOutRules(settings.keeps_best, fingerprint=run.held_out_fingerprint)
    if settings.early_stopping:
        rules = replace(rules, patience=settings.early_stopping.patience, min_delta=settings.early_stopping.min_delta)
    eval_every = settings.eval.every if settings.eval else None
    degrees = {kind.degrees for kind in settings.worker_kinds}
    return LifecycleConfig(run.steps, eval_every, fleet.minimum, settings.timeouts.start, rules, degrees)


def _interrupt() -> None:
    raise KeyboardInterrupt


class _PlannedLayouts:
    """The lifecycle's `LayoutSource`."""

    def __init__(self, run: ResolvedRun) -> None:
        self._run = run

    def has_choice(self, machines: Sequence[pb.Machine]) -> bool:
        return Planner(self._run.settings, self._run.meta_model, machines).has_choice()

    def plan(
        self, machines: Sequence[pb.Machine], links: Mapping[str, WorkerLinks]
    ) -> tuple[Layout, Mapping[str, Any]]:
        known = [links.get(machine.peer.id, WorkerLinks()) for machine in machines]
        ranked = Planner(self._run.settings, self._run.meta_model, machines, known).plan()
        return ranked[0].layout, summary(ranked, self._run.settings)

    def existing(self, machines: Sequence[pb.Machine], partition: pb.Partition) -> tuple[Layout, bool]:
        return Planner(self._run.settings, self._run.meta_model, machines).existing(partition)


class TrainingCoordinator:
    """One thread runs `train`. The other public methods are for other threads, and only post to its inbox."""

    def __init__(
        self,
        run: ResolvedRun,
        inference: Inference,
        fleet: Fleet,
        show: Callable[[Event], None],
        address: str | None = None,
        advertise: str | None = None,
        state: Path | None = None,
        event_sink: EventSink | None = None,
        earlier_events: Iterable[Event] = (),
    ) -> None:
        """`earlier_events` were shown while the run was checked, and are saved with the rest."""
        settings = run.settings
        self._run = run
        self._inference = inference
        self._event_sink = event_sink or NoEventSink()
        self._inbox = Inbox()
        self._reporter = Reporter(show, self._record, self._event_sink.add)
        self._reporter.know_warnings(
            name for source in run.corpus.sources for name in all_warnings(source.corpus.sample)
        )
        self._model = ModelFileProxy(run.files)
        self._flops_per_token = run.meta_model.training_flops(settings.data.seq_len or 0, bool(settings.lora))
        with ExitStack() as on_error:  # The process may live on after a start that fails, and try again.
            state_dir = on_error.enter_context(closing(StateDir(state, settings.output)))
            self.access_manager = AccessManager(state_dir, address, advertise, fleet.head, Reporter(show).notice)
            on_error.callback(close_unstarted, self.access_manager.server)
            run.output.start(run.record, run.assets, run.inventory, run.rewind)
            self._writer = OutputWriter(run, self)
            on_error.callback(self._writer.close, is_hurried=True)
            for event in earlier_events:
                self._record(event)
            inference.own_invite = self.access_manager.own_invite
            batches = open_batch_source(run, self._inbox, self._reporter, inference, lambda: self._scheduler.version)
            self._batches = on_error.enter_context(closing(batches))
            self._connect_parts(fleet)
            on_error.pop_all()

    def _connect_parts(self, fleet: Fleet) -> None:
        run = self._run
        settings = run.settings
        config = make_scheduler_config(run, fleet.maximum)
        self._scheduler = TrainingScheduler(run.output.generation, config, settings.seed).at(time.monotonic())
        lifecycle_config = _lifecycle_config(run, fleet)
        self._lifecycle = RunLifecycle(self._scheduler, _PlannedLayouts(run), self._batches, lifecycle_config)

        checkpoints = CheckpointProxy(run.output.checkpoints, _shard_sizes(run))
        self.plane = ControlPlane(
            inbox=self._inbox,
            scheduler=self._scheduler,
            access_manager=self.access_manager,
            fleet=fleet,
            reporter=self._reporter,
            event_sink=self._event_sink,
            timeouts=settings.timeouts,
            blocks=len(run.meta_model.blocks),
            on_failure=self._lifecycle.fail,
            checkpoints=checkpoints,
        )
        self.plane.view.update(steps=run.steps, run=run.record.id)
        service = CoordinatorService(
            self._describe, self.access_manager, self.plane.view, self.plane, self._model, checkpoints
        )
        service.add_to_server()

    def train(self, is_held: Callable[[], bool] = lambda: False) -> bool:
        """Run until the end or until `stop`. Return whether the run is done.

        While `is_held` says so, no further step or evaluation begins. `wake` has it asked again.
        """
        is_aborted = False
        try:
            self.plane.listen()
            self._publish_vitals()
            self._carry_out_decisions()
            self._scheduler.expect_survivors(self.plane.start_fleet(self._run.output.generation))
            while not self._lifecycle.is_over:
                self.plane.handle_next()
                self._carry_out_decisions()
                if not is_held() or self._scheduler.wants_work is None:
                    self._lifecycle.advance()
                self._carry_out_decisions()
                if self.plane.are_vitals_due:
                    self._publish_vitals()
            return self._report_outcome()
        except Exception as error:
            self._reporter.emit("failed", text=describe(error), step=self._lifecycle.saved_step)
            raise
        except KeyboardInterrupt:
            is_aborted = True
            self._report_lost_steps()
            raise
        finally:
            self._shut_down(is_aborted)

    def _carry_out_decisions(self) -> None:
        for decision in self._lifecycle.take():
            if isinstance(decision, out.Stepped):  # The status must not pair a step with the risks of the last.
                self._publish_risks()
            self.plane.carry_out(decision)
            if not isinstance(decision, out.Send):
                self._carry_out(decision)

    def _carry_out(self, decision: out.Decision) -> None:
        match decision:
            case out.Planned(partition, details):
                spans = [list(span) for span in itertools.pairwise(partition.bounds)]
                self._reporter.emit(
                    "plan", steps=self._run.steps, stages=spans, precision=partition.precision, **details
                )
            case out.Stepped(step) if step == self._run.steps:
                self._publish_vitals()
            case out.FindRestorePoint(new_generation):
                self._writer.find_restore_point(new_generation)
            case out.Publish():
                self._writer.publish(decision)
            case out.MarkBest(step, loss):
                self._writer.mark_best(decision)
                self._reporter.emit("best", step=step, loss=loss)
            case out.Damaged(shard):
                self._writer.inspect(shard)
            case out.Fenced():
                self._lifecycle.abort(Superseded())

    def _report_outcome(self) -> bool:
        saved_step = self._lifecycle.saved_step
        if self._lifecycle.error:
            raise self._lifecycle.error
        if self._scheduler.step > saved_step:
            raise SwarmError(f"stopped, but the workers were gone before the steps after {saved_step} were saved")
        self._writer.confirm_saved()
        is_done = self._lifecycle.is_done
        self._reporter.emit("done" if is_done else "stopped", step=saved_step)
        return is_done

    def _report_lost_steps(self) -> None:
        saved_step = self._lifecycle.saved_step
        has_unsaved_steps = self._scheduler.step > saved_step
        if has_unsaved_steps:
            lost = f"steps {saved_step + 1} to {self._scheduler.step} are not saved"
            self._reporter.notice(f"stopped at once, so {lost}; the same command resumes after step {saved_step}")
        self._reporter.emit("stopped", step=saved_step, has_unsaved_steps=has_unsaved_steps)

    def _shut_down(self, is_aborted: bool) -> None:
        """Workers stay if they are a newer coordinator's, or hold steps that the next one could take up."""
        keep_workers = False
        try:
            self._batches.close()
            self._inference.close()
            self._writer.close(is_hurried=is_aborted)
            keep_workers = self._writer.is_superseded or (self._lifecycle.workers_have_unsaved_steps and not is_aborted)
        finally:
            self.plane.close("the run is over", keep_workers, keep_volunteers=not self._lifecycle.is_done)

    def _record(self, event: Event) -> None:
        self._writer.record(as_saved(event))

    def _publish_risks(self) -> list[out.StageRisk]:
        risks = self._scheduler.risks
        self.plane.view.update(risks=list(map(_as_message, risks)))
        return risks

    def _publish_vitals(self) -> None:
        stages = [Capacity(*span, rate) for span, rate in self._scheduler.tokens_per_second.items()]
        name = public_name(self._run.files)
        overview = {"kind": "training", "model": name, "stages": stages, "flops_per_token": self._flops_per_token}
        risks = {"risks": list(map(vars, self._publish_risks())), "has_checkpoint": self._lifecycle.saved_step > 0}
        vitals = self.plane.publish_vitals(overview | risks)
        if stages:
            self._writer.keep_vitals(vitals)

    # What other threads call.

    def stop(self) -> None:
        """Checkpoint the last commit, and make `train` return. It is safe in a signal handler."""
        self._inbox.post(self._lifecycle.stop)

    def abort(self) -> None:
        """Make `train` raise `KeyboardInterrupt` at once, with no checkpoint."""
        self._inbox.post(_interrupt)

    def wake(self) -> None:
        self._inbox.wake()

    def _describe(self, caller: Caller, capabilities: Collection[str]) -> pb.RunSpec:
        run = self._run
        settings = run.settings.model_copy(deep=True)
        if caller.role != FLEET:  # Nobody else learns where the data and the output lie.
            settings.model = public_name(run.files)
            needs_held_out = settings.early_stopping or settings.keeps_best  # Without any, these would not parse.
            settings.eval = Eval(path=[_HIDDEN]) if needs_held_out else None
            settings.logging = Logging()
            settings.offload.folder = None
            settings.output = _HIDDEN
            settings.data = Data(path=[_HIDDEN], seq_len=settings.data.seq_len)
            if isinstance(settings.objective, Grpo):
                settings.objective.rewards = [Reward(_HIDDEN)] * len(settings.objective.rewards)
        if not caller.is_worker:  # `swarm status` reads only the model's name, whatever its release.
            capabilities = own_capabilities()
        needed = [BALANCE_LOSS] if getattr(run.meta_model.config, "output_router_logits", False) else []
        return pb.RunSpec(
            run=run.record.id,
            settings=settings_for(capabilities, settings, needed),
            config=json.dumps(run.config),
            origin=self._model.origin,
            colocated=self._inference.colocated,
            loss_digest=source_digest(type(run.loss)) if settings.objective.loss else "",
        )

    # The output writer's `OutputListener`.

    def notice(self, text: str) -> None:
        self._inbox.post(self._reporter.notice, text)

    def checkpoint_gone(self) -> None:
        self._inbox.post(self._scheduler.checkpoint_deleted)

    def found(self, restore_point: out.RestorePoint) -> None:
        self._inbox.post(self._lifecycle.found, restore_point)

    def marked(self, mark: out.MarkBest) -> None:
        self._inbox.post(self._lifecycle.marked, mark)

    def published(self, publish: out.Publish, folder: str, error: str) -> None:
        if not error:
            self._inbox.post(self._reporter.emit, "checkpoint", step=publish.progress.step, path=folder)
        self._inbox.post(self._scheduler.published, publish.save, error)

    def failed(self, error: SwarmError) -> None:
        self._inbox.post(self._lifecycle.abort if isinstance(error, Superseded) else self._lifecycle.fail, error)

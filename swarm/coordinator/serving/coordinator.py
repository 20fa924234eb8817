"""The coordinator of a served model. It places spans and keeps the cluster map; tokens never pass through it."""

import json
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from swarm.coordinator.access import AccessManager
from swarm.coordinator.control_plane import ControlPlane
from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.file_proxy import ModelFileProxy
from swarm.coordinator.inbox import Inbox
from swarm.coordinator.interfaces import EventSink, Fleet, NoEventSink
from swarm.coordinator.service import CoordinatorService
from swarm.coordinator.serving.adapter_store import AdapterStore
from swarm.coordinator.serving.api_service import ApiService
from swarm.coordinator.serving.preflight import ResolvedModel
from swarm.coordinator.state_dir import StateDir
from swarm.coordinator.worker_stats import serving_capacities, token_latency
from swarm.errors import InputError, SwarmError, describe
from swarm.logs import log_exception
from swarm.scheduling import decisions as out
from swarm.scheduling.serving.autoscaler import Autoscaler, ScalingConfig
from swarm.scheduling.serving.scheduler import ServingScheduler
from swarm.storage.model_files import ModelFiles
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import FLEET, Caller
from swarm.wire.capabilities import ROUNDS, MissingCapability, settings_for

_LATECOMER_SECONDS = 60.0  # Once every block is held, `ready` waits this long for the rest of the fleet.
_PROBE_PAUSE_SECONDS = 5.0
_EXAMINATION_PAUSE_SECONDS = 10.0  # One worker is examined no more often, however many clients doubt it.


class Prober(Protocol):
    """Acts as a client with the invite that it is given."""

    def probe(self, invite: str) -> None:
        """Send a token through every block."""

    def overflows(self, invite: str, files: ModelFiles) -> bool:
        """Return whether a short text leaves the range of the swarm's precision."""

    def examine(self, invite: str, worker: str) -> bool:
        """Return whether other workers contradict this one."""


def _refuse_adapter(name: str, folder: Path) -> None:
    raise InputError("this swarm offers no API")


class ServingCoordinator:
    """One thread runs `serve`. Any thread may call `stop`."""

    def __init__(
        self,
        served: ResolvedModel,
        fleet: Fleet,
        show: Callable[[Event], None],
        prober: Prober,
        state: StateDir,
        address: str | None = None,
        advertise: str | None = None,
        event_sink: EventSink | None = None,
        adapters: AdapterStore | None = None,
    ) -> None:
        adapters = adapters or AdapterStore(state, served.model.name, _refuse_adapter, {})
        event_sink = event_sink or NoEventSink()
        timeouts = served.settings.timeouts
        self._served = served
        self._fleet = fleet
        self._prober = prober
        self._inbox = Inbox()
        self._reporter = Reporter(show, event_sink.add)
        self._end_reporter = Reporter(event_sink.add)  # The command's own output ends with its error, if any.
        self._model = ModelFileProxy(served.files)
        self._examiner = ThreadPoolExecutor(1, "examiner")
        self._not_examined_until: dict[str, float] = {}
        self._covered_at: float | None = None
        self._probe_at = 0.0
        self._had_workers_at = time.monotonic()
        self._has_said_it_waits = False
        self._is_over = False
        self._error: SwarmError | None = None
        config = out.SchedulerConfig(
            timeouts.silence,
            timeouts.grace,
            timeouts.hang,
            workers=fleet.minimum,
            prefill_workers=served.settings.prefill_workers,
        )
        self._scheduler = ServingScheduler(served.blocks, config)
        self.access_manager = AccessManager(state, address, advertise, fleet.head, self._reporter.notice)
        self.plane = ControlPlane(
            inbox=self._inbox,
            scheduler=self._scheduler,
            access_manager=self.access_manager,
            fleet=fleet,
            reporter=self._reporter,
            event_sink=event_sink,
            timeouts=timeouts,
            blocks=served.blocks,
            on_failure=self._end,
        )
        self.plane.view.update(run=served.id)
        service = CoordinatorService(
            self._describe, self.access_manager, self.plane.view, self.plane, self._model, on_doubt=self._doubt
        )
        service.add_to_server()
        self._api = ApiService(self.access_manager, adapters, self._notify_from_any_thread)
        self._api.add_to_server()

    def serve(self) -> None:
        """Run until `stop`. Volunteers stay, and come back if the swarm does."""
        try:
            self.plane.listen()
            self._publish_vitals()
            survivors = self.plane.start_fleet(generation=int(time.time()))
            autoscaler = self._make_autoscaler(len(survivors))
            while not self._is_over:
                self.plane.handle_next()
                for decision in self._scheduler.take():
                    self.plane.carry_out(decision)
                    if isinstance(decision, out.Failed):
                        self._end(SwarmError(decision.reason))
                self._probe_if_ready()
                self._await_workers()
                if self.plane.are_vitals_due:
                    self._publish_vitals()
                    if autoscaler:
                        self._scale(autoscaler)
            if self._error:
                raise self._error
            self._end_reporter.emit("stopped")
        except Exception as error:
            self._end_reporter.emit("failed", text=describe(error))
            raise
        finally:
            self._examiner.shutdown(wait=False, cancel_futures=True)
            self._api.close()
            self.plane.close("the swarm has stopped", keep_volunteers=True)

    def stop(self) -> None:
        """Make `serve` return. It is safe in a signal handler."""
        self._inbox.post(self._end)

    def _end(self, error: SwarmError | None = None) -> None:
        self._is_over = True
        self._error = error

    def _notify_from_any_thread(self, text: str) -> None:
        self._inbox.post(self._reporter.notice, text)

    def _describe(self, caller: Caller, capabilities: Collection[str]) -> pb.RunSpec:
        """gRPC's threads call this."""
        if caller.is_worker and ROUNDS.name not in capabilities:
            raise MissingCapability(f"it uses {ROUNDS.name}, which this release lacks")
        served = self._served
        settings = served.settings
        if caller.role != FLEET:  # Nobody else learns where the model lies.
            settings = settings.model_copy(update={"model": served.model.name})
        return pb.RunSpec(
            run=served.id,
            settings=settings_for(capabilities, settings),
            config=json.dumps(served.config),
            served=served.model,
            origin=self._model.origin,
        )

    def _publish_vitals(self) -> None:
        blocks = self._served.blocks
        members = list(self.plane.view.members.values())
        # Every session has one KV cache for the first block.
        sessions = sum(member.load.sessions for member in members if any(span.first == 0 for span in member.blocks))
        overview = {
            "kind": "serving",
            "model": self._served.model.name,
            "stages": serving_capacities(blocks, members),
            "sessions": sessions,
            "latency": token_latency(blocks, members),
            "front_ends": len(self._api.front_ends.reports()),
            "keys": self._api.keys.usage_by_name(),
        }
        self.plane.publish_vitals(overview)

    def _make_autoscaler(self, survivors: int) -> Autoscaler | None:
        fleet = self._fleet
        if fleet.minimum == fleet.maximum:
            return None
        settings = self._served.settings
        config = ScalingConfig(fleet.minimum, fleet.maximum, settings.requests_per_worker, settings.shrink_after)
        return Autoscaler(self._served.blocks, config, survivors)

    def _scale(self, autoscaler: Autoscaler) -> None:
        reports = self._api.front_ends.reports()
        waiting = sum(report.waiting for report in reports)
        running = sum(report.running for report in reports)
        if resize := autoscaler.observe(time.monotonic(), self.plane.view.members.values(), waiting, running):
            self._reporter.notice(resize.reason)
            self._fleet.resize(resize.size, resize.keep)

    def _await_workers(self) -> None:
        """Volunteers may take any time to come, but a fleet that gets no node is an error."""
        now = time.monotonic()
        waited = now - self._had_workers_at
        if self.plane.connected or not self._fleet.minimum:
            self._had_workers_at = now
            self._has_said_it_waits = False
        elif waited > self._served.settings.timeouts.wait:
            self._end(SwarmError(f"gave up after waiting {waited:.0f} s for a first worker"))
        elif waited > _LATECOMER_SECONDS and not self._has_said_it_waits:
            self._has_said_it_waits = True
            self._reporter.notice("waiting for a first worker")

    # A first token must get through before the swarm is `ready`.

    def _probe_if_ready(self) -> None:
        now = time.monotonic()
        if now < self._probe_at or self._scheduler.missing:
            return
        self._covered_at = self._covered_at or now
        if self._scheduler.settled >= self._fleet.minimum or now - self._covered_at > _LATECOMER_SECONDS:
            self._probe_at = math.inf
            threading.Thread(target=self._probe, name="probe", daemon=True).start()

    def _probe(self) -> None:
        invite = self.access_manager.own_invite
        try:
            if self._served.model.precision == "fp16" and self._prober.overflows(invite, self._served.files):
                self._inbox.post(self._on_overflow)
                return
            self._prober.probe(invite)
            self._api.await_adapters()
        except Exception as error:
            self._inbox.post(self._on_probe_failed, log_exception(error, "sending a first token"))
        else:
            self._inbox.post(self._reporter.emit, "ready")

    def _on_overflow(self) -> None:
        text = "the model overflows in fp16: serve it with --precision bf16, or fp32 on GPUs that lack bf16"
        if any(self.plane.is_volunteer(worker) for worker in self.plane.view.members):
            self._on_probe_failed(text)  # A volunteer's answer may be false, so it cannot end the swarm.
        else:
            self._end(InputError(text))

    def _on_probe_failed(self, error: str) -> None:
        self._reporter.notice(f"a first token did not get through: {error}")
        self._probe_at = time.monotonic() + _PROBE_PAUSE_SECONDS

    # A volunteer that a client doubts is examined.

    def _doubt(self, worker: str) -> None:
        """gRPC's threads call this."""
        self._inbox.post(self._on_doubted, worker)

    def _on_doubted(self, worker: str) -> None:
        now = time.monotonic()
        self._not_examined_until = {id: until for id, until in self._not_examined_until.items() if until > now}
        if self.plane.is_volunteer(worker) and worker not in self._not_examined_until:
            self._not_examined_until[worker] = math.inf
            self._examiner.submit(self._examine, worker)

    def _examine(self, worker: str) -> None:
        try:
            is_wrong = self._prober.examine(self.access_manager.own_invite, worker)
        except Exception as error:
            self._inbox.post(self._on_examined, worker, False, log_exception(error, f"examining worker {worker}"))
        else:
            self._inbox.post(self._on_examined, worker, is_wrong, "no test showed it wrong")

    def _on_examined(self, worker: str, is_wrong: bool, why_it_stays: str) -> None:
        self._not_examined_until[worker] = time.monotonic() + _EXAMINATION_PAUSE_SECONDS
        if is_wrong:
            self._scheduler.expel(worker, "other workers contradict its results")
        else:
            self._reporter.notice(f"a client doubts worker {worker}, which stays: {why_it_stays}")

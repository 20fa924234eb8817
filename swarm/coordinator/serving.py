"""The coordinator of a served model. It places spans and keeps the map; tokens never pass through it."""

import json
import threading
import time
from collections.abc import Callable

from swarm.coordinator.events import Event, Reporter
from swarm.coordinator.hub import Fleet, Hub
from swarm.coordinator.office import Office
from swarm.coordinator.served import Served
from swarm.coordinator.state import State
from swarm.errors import SwarmError, describe
from swarm.scheduling import decisions as out
from swarm.scheduling.hosting import Hosting
from swarm.wire import swarm_pb2 as pb
from swarm.wire.trust import Caller

_LATECOMER_SECONDS = 60.0  # that `ready` waits for the rest of the fleet once every block is held
_PROBE_PAUSE_SECONDS = 5.0


class ServingCoordinator(Hub):
    _scheduler: Hosting

    def __init__(
        self,
        served: Served,
        fleet: Fleet,
        show: Callable[[Event], None],
        probe: Callable[[str], None],
        state: State,
        address: str | None = None,
        advertise: str | None = None,
    ) -> None:
        """`probe` sends a token through every block, as a client with the invite that it is given."""
        self._report = Reporter(show)
        timeouts = served.settings.timeouts
        super().__init__(
            Office(state, address, advertise, fleet.head, self._report.notice), fleet, timeouts, served.blocks
        )
        self._served, self._probe = served, probe
        self._board.update(run=served.id)
        policy = out.Policy(timeouts.silence, timeouts.grace, timeouts.hang, workers=fleet.maximum)
        self._scheduler = Hosting(served.blocks, policy)
        self._covered_at: float | None = None
        self._probe_at = 0.0
        self._is_over = False
        self._error: SwarmError | None = None

    def _describe(self, caller: Caller) -> pb.RunSpec:
        served = self._served
        settings, config = served.settings.model_dump_json(), json.dumps(served.config)
        return pb.RunSpec(run=served.id, settings=settings, config=config, served=served.model)

    def serve(self) -> None:
        """Until `stop`. Volunteers stay, and come back if the swarm does."""
        try:
            self._open(int(time.time()))
            self._loop()
            if self._error:
                raise self._error
        finally:
            self._close(False, "the swarm has stopped", keep_volunteers=True)

    def _advance(self) -> bool:
        now, hosting = time.monotonic(), self._scheduler
        if now >= self._probe_at and not hosting.missing:
            self._covered_at = self._covered_at or now
            if hosting.settled >= self._fleet.minimum or now - self._covered_at > _LATECOMER_SECONDS:
                self._probe_at = float("inf")
                threading.Thread(target=self._send_token, name="probe", daemon=True).start()
        return not self._is_over

    def _send_token(self) -> None:
        try:
            self._probe(self.office.own_invite)
            self._mail.probed("")
        except Exception as error:
            self._mail.probed(describe(error))

    def _note(self, decision: out.Decision) -> None:
        if isinstance(decision, out.Failed):
            self._on_failed(SwarmError(decision.reason))

    # Mail.

    def _on_probed(self, error: str) -> None:
        if error:
            self._report.notice(f"a first token did not get through: {error}")
            self._probe_at = time.monotonic() + _PROBE_PAUSE_SECONDS
        else:
            self._report.emit("ready")

    def _on_stop(self) -> None:
        self._is_over = True

    def _on_failed(self, error: SwarmError) -> None:
        self._is_over, self._error = True, error

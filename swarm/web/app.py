"""A running swarm's HTTP server, and the thread that feeds events to its summary and trackers."""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from swarm.coordinator.access import AccessManager
from swarm.coordinator.events import Event, make_event
from swarm.logs import log_exception
from swarm.web.checkpoint_list import CheckpointList
from swarm.web.curves import Timings
from swarm.web.page_feed import PageFeed
from swarm.web.ports import open_ports
from swarm.web.run_summary import RunSummary
from swarm.web.server import HttpServer
from swarm.web.trackers import Tracker
from swarm.wire.channels import split_address

if TYPE_CHECKING:
    from swarm.web.api.front_end import FrontEnd

_CLOSE_SECONDS = 60.0


def _waits(api: "FrontEnd") -> dict[str, Timings]:
    """Return the totals of the front end's histograms. Beside its coordinator it has one model."""
    (metrics,) = api.services.metrics.of.values()
    histograms = {"first_token": metrics.first_token, "between_tokens": metrics.between_tokens}
    return {name: Timings(buckets.cumulative()[-1][1], buckets.sum) for name, buckets in histograms.items()}


class WebApp:
    """The coordinator's event sink, which shows its events over HTTP and passes them on to trackers."""

    def __init__(
        self,
        ports: tuple[int | None, int | None],
        notify: Callable[[str], None],
        history: Callable[[], Iterable[Event]] = tuple,
        trackers: Sequence[Tracker] = (),
        api: "FrontEnd | None" = None,
        checkpoints: CheckpointList | None = None,
    ) -> None:
        """`ports` are those asked for, for HTTP and HTTPS. `history` has the events of earlier coordinators."""
        self._ports = ports
        self._notify = notify
        self._history = history
        self._trackers = list(trackers)
        self._summary = RunSummary(is_caught_up=False)
        self._api = api
        self._checkpoints = checkpoints
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._consume_events, name="web-events", daemon=True)
        self._server: HttpServer | None = None

    def open(self, access_manager: AccessManager) -> dict[str, Any]:
        """Start serving, and return the URLs by scheme."""
        advertised_host, _ = split_address(access_manager.address)
        ports = open_ports(access_manager.state, self._ports, access_manager.host, advertised_host)
        self._server = HttpServer(PageFeed(self._summary, self._checkpoints), lambda: access_manager.http_token)
        if self._api:
            self._api.attach(self._server, lambda: access_manager.http_token, access_manager.own_invite)
        self._server.start(ports.sockets)
        self._thread.start()
        return ports.urls

    def add(self, event: Event) -> None:
        self._events.put(event)

    def close(self) -> None:
        self._events.put(None)
        if self._server:
            self._thread.join(_CLOSE_SECONDS)
            self._server.close()
            if self._api:
                self._api.close()

    def _consume_events(self) -> None:
        try:
            for event in self._history():
                self._summary.add(event)
        except Exception as error:
            problem = log_exception(error, "reading the run's earlier events")
            self._summary.add(make_event("notice", text=f"earlier events cannot be read: {problem}"))
        self._summary.is_caught_up = True
        for event in iter(self._events.get, None):
            if self._api and event["event"] == "vitals":
                event = event | {"waits": _waits(self._api)}
            self._summary.add(event)
            if event["event"] in ("step", "eval", "samples", "restore"):
                self._track(event)
        for tracker in self._trackers:
            try:
                tracker.close()
            except Exception as error:
                log_exception(error, f"closing {tracker.name}")

    def _track(self, event: Event) -> None:
        for tracker in list(self._trackers):
            try:
                tracker.add(event, self._summary.figures())
            except Exception as error:
                self._trackers.remove(tracker)
                problem = log_exception(error, f"writing to {tracker.name}")
                self._notify(f"{tracker.name} gets no more figures, and training goes on: {problem}")

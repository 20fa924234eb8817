"""The API's front ends as the coordinator sees them: what each has reported, and the config that they wait for."""

import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

from swarm.wire import api_pb2 as api

_POLL_SECONDS = 1.0  # A report is answered after this long, or as soon as the config changes.
_SILENCE_SECONDS = 3.0  # A front end that has not reported for this long no longer counts.
_MISSED_SECONDS = 3600.0  # It is missed for this long, unless it said goodbye.
_MAX_MISSED = 1024


class _Heard(NamedTuple):
    at: float
    report: api.FrontEndReport


class FrontEnds:
    """Any thread may call it."""

    def __init__(self, current: Callable[[], api.ApiConfig]) -> None:
        self._current = current
        self._changed = threading.Condition()
        self._heard: dict[str, _Heard] = {}
        self._silent_since: OrderedDict[str, float] = OrderedDict()
        self._stopped: deque[str] = deque(maxlen=_MAX_MISSED)  # A report may still come after the last one.
        self._started_at = time.monotonic()
        self.publish()

    def publish(self) -> None:
        """Give every front end the current config. Each then reports at once."""
        with self._changed:
            self._config = self._current()
            self._config.version = secrets.token_hex(8)
            self._changed.notify_all()

    def exchange(self, front_end: str, report: api.FrontEndReport) -> api.ApiConfig:
        """Take a report, and wait a while for a config that the front end lacks."""
        with self._changed:
            self._heard.pop(front_end, None)
            self._silent_since.pop(front_end, None)
            if report.is_last:
                self._stopped.append(front_end)
            elif front_end not in self._stopped:
                self._heard[front_end] = _Heard(time.monotonic(), report)
            self._changed.notify_all()
            if self._changed.wait_for(lambda: self._config.version != report.version or report.is_last, _POLL_SECONDS):
                return self._config
        return api.ApiConfig(version=report.version)

    def reports(self) -> list[api.FrontEndReport]:
        """Return the latest report of each front end that is still there."""
        with self._changed:
            horizon = time.monotonic() - _SILENCE_SECONDS
            for id in [id for id, heard in self._heard.items() if heard.at <= horizon]:
                self._silent_since[id] = self._heard.pop(id).at
                if len(self._silent_since) > _MAX_MISSED:
                    self._silent_since.popitem(last=False)
            return [heard.report for heard in self._heard.values()]

    def missed(self) -> int:
        """Return how many front ends fell silent lately. They were killed, or are cut off and keep their keys."""
        with self._changed:
            horizon = time.monotonic() - _MISSED_SECONDS
            return sum(since > horizon for since in self._silent_since.values())

    def await_return(self) -> None:
        """Give the front ends of an earlier coordinator the time to find this one."""
        time.sleep(max(0.0, self._started_at + _SILENCE_SECONDS - time.monotonic()))

    def await_config(self, seconds: float) -> api.Rollout:
        """Wait until every front end has the keys, and no longer offers an adapter that was removed."""

        def has_applied(report: api.FrontEndReport) -> bool:
            return report.version == self._config.version

        return api.Rollout(unconfirmed=self._await(has_applied, seconds))

    def await_adapters(self, seconds: float, name: str | None = None) -> api.Rollout:
        """Wait until every front end has loaded the adapter of this name, or all adapters, or has failed to."""

        def has_tried(report: api.FrontEndReport) -> bool:
            tried = {(adapter.name, adapter.digest) for adapter in report.adapters}
            wanted = {(each.name, each.digest) for each in self._config.adapters if name in (None, each.name)}
            return report.version == self._config.version and wanted <= tried

        unconfirmed = self._await(has_tried, seconds)
        adapters = [adapter for report in self.reports() if has_tried(report) for adapter in report.adapters]
        errors = [f"{each.name}: {each.error[:600]}" for each in adapters if each.error and name in (None, each.name)]
        return api.Rollout(unconfirmed=unconfirmed, errors=errors[:10])

    def _await(self, is_done: Callable[[api.FrontEndReport], bool], seconds: float) -> int:
        """Return how many front ends are not done in time."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while True:
                behind = sum(not is_done(report) for report in self.reports())
                left = deadline - time.monotonic()
                if not behind or left <= 0:
                    return behind
                self._changed.wait(min(left, _POLL_SECONDS))

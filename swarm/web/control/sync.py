"""A front end's exchange with its swarm's coordinator: load and usage go up, and keys and adapters come down."""

import threading
from collections.abc import Callable
from contextlib import suppress

from swarm.errors import SwarmError
from swarm.logs import log_exception
from swarm.web.control.adapters import AdapterFollower, AdapterRegistry
from swarm.web.control.keys import KeyCache
from swarm.wire import api_pb2 as api
from swarm.wire.coordinator_channel import CoordinatorChannel, NoAnswer, Refused

_ANSWER_SECONDS = 5.0
_PARTING_SECONDS = 1.0
_RETRY_SECONDS = 0.3
_REFUSED_RETRY_SECONDS = 3.0


class CoordinatorSync:
    """It runs on a thread of its own. While the coordinator is away, the last keys and adapters stay in force."""

    def __init__(
        self,
        channel: CoordinatorChannel,
        keys: KeyCache,
        registry: AdapterRegistry,
        load: Callable[[], tuple[int, int]],
        notify: Callable[[str], None],
    ) -> None:
        """`load` returns the prompts that are waiting, and those that are running."""
        self._channel = channel
        self._keys = keys
        self._load = load
        self._notify = notify
        self._adapters = AdapterFollower(channel, registry, notify)
        self._version = ""
        self._adapters_version = ""
        self._reported: dict[bytes, dict[str, int]] = {}  # The totals that this coordinator is known to have.
        self._has_config = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="coordinator-sync", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Wait for the first keys and adapters, and return whether they came in time."""
        return self._has_config.wait(seconds) and self._adapters.wait(seconds)

    @property
    def has_adapters(self) -> bool:
        """Whether the adapters that the swarm had when this front end started have been loaded or have failed."""
        return self._adapters.has_caught_up

    def close(self) -> None:
        """Report the last usage, if the coordinator is there. The channel stays open."""
        self._closed.set()
        self._adapters.close()
        with suppress(SwarmError):
            self._channel.sync(self._report(self._keys.usage(), is_last=True), _PARTING_SECONDS)

    def _run(self) -> None:
        is_refused = False
        while not self._closed.is_set():
            try:
                self._exchange()
                is_refused = False
            except NoAnswer:
                self._closed.wait(_RETRY_SECONDS)
            except Refused as refusal:  # It would no longer hear of revocations, so no key stays valid.
                self._keys.update([])
                self._version = ""
                if not is_refused:
                    self._notify(f"this front end no longer takes the swarm's keys, as {refusal}")
                is_refused = True
                self._closed.wait(_REFUSED_RETRY_SECONDS)
            except Exception as error:  # If this thread ended, revoked keys would stay valid.
                if not self._closed.is_set():
                    log_exception(error, "exchanging keys and usage with the coordinator")
                self._closed.wait(_REFUSED_RETRY_SECONDS)

    def _report(self, usage: dict[bytes, dict[str, int]], is_last: bool = False) -> api.FrontEndReport:
        waiting, running = self._load()
        changed = {proof: total for proof, total in usage.items() if total != self._reported.get(proof)}
        return api.FrontEndReport(
            version=self._version,
            waiting=waiting,
            running=running,
            usage=[api.KeyUsage(proof=proof, total=total) for proof, total in changed.items()],
            adapters=self._adapters.tried,
            is_last=is_last,
        )

    def _exchange(self) -> None:
        usage = self._keys.usage()
        config = self._channel.sync(self._report(usage), _ANSWER_SECONDS)
        if config.version == self._version:
            self._reported = usage
            return
        self._reported = {}  # The coordinator may have restarted, and lost what it had not saved.
        self._keys.update(config.keys)
        if config.adapters_version != self._adapters_version:
            self._adapters.update(config.adapters)
            self._adapters_version = config.adapters_version
        self._version = config.version
        self._has_config.set()

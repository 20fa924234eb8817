"""The coordinator's gRPC service for the HTTP API: its front ends, keys and adapters."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from swarm.coordinator.access import AccessManager
from swarm.coordinator.serving.adapter_store import MAX_ADAPTERS, AdapterStore
from swarm.coordinator.serving.front_ends import FrontEnds
from swarm.coordinator.serving.key_store import MAX_KEYS, KeyStore
from swarm.errors import InputError, describe
from swarm.wire import access_pb2 as access
from swarm.wire import api_pb2 as api
from swarm.wire import swarm_pb2 as pb
from swarm.wire import swarm_pb2_grpc as rpc

_CONFIRM_SECONDS = 2.0
_LOAD_SECONDS = 60.0  # Front ends are waited for this long while they fetch and load adapters.
_PARTING_SECONDS = 0.5
_SAVE_SECONDS = 2.0


@contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except InputError as problem:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem))
    except OSError as error:
        text = f"its state folder cannot be used: {error.strerror or describe(error)}"
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, text)


class ApiService(rpc.ApiServicer):
    """Its handlers run on gRPC's threads, and never hold up the coordinator's."""

    def __init__(self, access_manager: AccessManager, adapters: AdapterStore, notify: Callable[[str], None]) -> None:
        self._access_manager = access_manager
        self._enter = access_manager.auth.enter
        self._adapters = adapters
        self._notify = notify
        self.keys = KeyStore(access_manager.state)
        self.keys.set_http_token(access_manager.http_token)
        self.front_ends = FrontEnds(self._config)
        access_manager.on_new_token = self._on_new_token
        self._closed = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="save-usage", daemon=True)
        self._saver.start()

    def add_to_server(self) -> None:
        rpc.add_ApiServicer_to_server(self, self._access_manager.server)

    def await_adapters(self) -> None:
        """Wait for the front ends to load the adapters that the swarm started with."""
        for error in self.front_ends.await_adapters(_LOAD_SECONDS).errors:
            self._notify(f"a front end cannot load the adapter {error}")

    def close(self) -> None:
        """Collect the front ends' latest usage, and save it."""
        self.front_ends.publish()
        self.front_ends.await_config(_PARTING_SECONDS)
        self._closed.set()
        self._saver.join()

    def _keep_saving(self) -> None:
        """What a crash loses of the usage, the front ends that outlive it report again."""
        is_last = False
        is_failing = False
        while not is_last:
            is_last = self._closed.wait(_SAVE_SECONDS)
            try:
                self.keys.save()
                is_failing = False
            except OSError as error:
                if not is_failing:
                    self._notify(f"the keys' usage cannot be saved just now: {describe(error)}")
                is_failing = True

    def _config(self) -> api.ApiConfig:
        version = self._adapters.version  # It is read first, so that it is never newer than the list.
        adapters = self._adapters.describe()
        return api.ApiConfig(keys=self.keys.for_front_ends(), adapters=adapters, adapters_version=version)

    def _roll_out(self) -> api.Rollout:
        self.front_ends.publish()
        return self.front_ends.await_config(_CONFIRM_SECONDS)

    def _on_new_token(self, token: str) -> None:
        self.keys.set_http_token(token)
        self._roll_out()

    # Front ends.

    def Sync(self, request: api.FrontEndReport, context: Any) -> api.ApiConfig:
        caller = self._enter(context)
        if len(request.usage) > 2 * MAX_KEYS or len(request.adapters) > MAX_ADAPTERS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the report has more keys or adapters than any swarm")
        self.keys.add_usage(caller, request.usage)
        return self.front_ends.exchange(caller.id, request)

    def ReadAdapter(self, request: access.Id, context: Any) -> Iterator[api.AdapterChunk]:
        self._enter(context)
        with _refusing(context):
            yield from self._adapters.read(request.id)

    def ListAdapters(self, request: pb.Empty, context: Any) -> api.AdapterList:
        return api.AdapterList(adapters=self._adapters.describe())

    # The operator.

    def CreateKey(self, request: api.KeyRequest, context: Any) -> api.Rollout:
        with _refusing(context):
            secret = self.keys.create(request.name, request.limits)
        self._notify(f"the key {request.name} was created")
        rollout = self._roll_out()
        rollout.secret = secret
        return rollout

    def RevokeKey(self, request: access.Id, context: Any) -> api.Rollout:
        with _refusing(context):
            self.keys.revoke(request.id)
        self._notify(f"the key {request.id} was revoked")
        self.front_ends.publish()
        self.front_ends.await_return()
        rollout = self.front_ends.await_config(_CONFIRM_SECONDS)
        rollout.silent = self.front_ends.missed()
        try:
            self.keys.save()
        except OSError as error:
            rollout.errors.append(f"the revocation is not saved yet, and a restart would undo it: {describe(error)}")
        return rollout

    def ListKeys(self, request: pb.Empty, context: Any) -> api.KeyList:
        self._roll_out()  # The front ends answer with their latest usage.
        return api.KeyList(keys=self.keys.describe())

    def AddAdapter(self, request_iterator: Iterator[api.AdapterChunk], context: Any) -> api.Rollout:
        self._enter(context)
        name = next(request_iterator, api.AdapterChunk()).name
        with _refusing(context):
            self._adapters.add(name, request_iterator)
        self._notify(f"the adapter {name} was added")
        self.front_ends.publish()
        return self.front_ends.await_adapters(_LOAD_SECONDS, name)

    def RemoveAdapter(self, request: access.Id, context: Any) -> api.Rollout:
        with _refusing(context):
            self._adapters.remove(request.id)
        self._notify(f"the adapter {request.id} was removed")
        return self._roll_out()

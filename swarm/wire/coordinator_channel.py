"""Exchanging an invite for a certificate, and calling the coordinator with it."""

import hashlib
import itertools
import socket
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from swarm.errors import InputError, SwarmError
from swarm.wire import access_pb2 as access
from swarm.wire import api_pb2 as api
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import COORDINATOR, Credentials, RootCertificate, new_key, public_der
from swarm.wire.capabilities import own_capabilities
from swarm.wire.channels import VERSION, dial, signed, split_address
from swarm.wire.swarm_pb2_grpc import ApiStub, CoordinatorStub

ANSWER_SECONDS = 10.0
_UPLOAD_SECONDS = 3600.0
Answer = TypeVar("Answer")
_Code = grpc.StatusCode
_FINAL = _Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED, _Code.FAILED_PRECONDITION, _Code.INVALID_ARGUMENT


class Refused(InputError):
    """The coordinator said no, and would again."""


class NoAnswer(SwarmError):
    def __init__(self, address: str, cause: str) -> None:
        super().__init__(f"cannot reach the swarm at {address}: {cause}")


@contextmanager
def explained(address: str) -> Iterator[None]:
    """Turns a failed call to the coordinator into an error for the user."""
    try:
        yield
    except grpc.RpcError as error:
        if error.code() in _FINAL:
            raise Refused(f"the swarm refuses: {error.details()}") from None
        if error.code() == _Code.UNIMPLEMENTED:
            raise Refused("that swarm is training; only one that `swarm serve` started has an API") from None
        raise NoAnswer(address, str(error.details())) from None


def certificate_at(address: str, timeout: float) -> bytes:
    """Whatever a server presents. It is trusted only once it is seen to be the expected one."""
    host, port = split_address(address)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((host.strip("[]"), port), timeout) as plain, context.wrap_socket(plain) as secure:
        return secure.getpeercert(binary_form=True) or b""


def enroll(invite: access.Invite, id: str = "") -> Credentials:
    try:
        certificate = certificate_at(invite.address, ANSWER_SECONDS)
    except OSError as error:
        raise NoAnswer(invite.address, error.strerror or str(error)) from None
    if hashlib.sha256(certificate).digest() != invite.pin:
        raise NoAnswer(invite.address, "what answers there is not the swarm that issued this invite")
    root = RootCertificate(certificate)
    key = new_key()
    metadata = VERSION, ("swarm-grant-bin", invite.grant), ("swarm-mac-bin", invite.mac)
    with dial(invite.address, root, COORDINATOR) as channel, explained(invite.address):
        enrolment = access.Enrolment(public_key=public_der(key), id=id)
        issued = CoordinatorStub(channel).Enroll(enrolment, metadata=metadata, timeout=ANSWER_SECONDS)
    return Credentials(root, key, issued.certificate)


class CoordinatorChannel:
    """One connection to the coordinator, with a method for each RPC in `protos/swarm.proto`.

    Unary calls raise `Refused` or `NoAnswer`. Streaming calls return gRPC's own call object.
    """

    def __init__(self, address: str, credentials: Credentials, patience: float = 15.0) -> None:
        self.address = address
        self.credentials = credentials
        self._channel = dial(address, credentials.root, COORDINATOR, patience)
        self._stub = CoordinatorStub(self._channel)
        self._api = ApiStub(self._channel)
        self._metadata = signed(credentials, COORDINATOR)

    def _call(self, method: Callable[..., Answer], request: Message, timeout: float = ANSWER_SECONDS) -> Answer:
        with explained(self.address):
            return method(request, metadata=self._metadata, timeout=timeout)

    def describe(self) -> pb.RunSpec:
        return self._call(self._stub.Describe, pb.Capabilities(names=own_capabilities()))

    def watch(self) -> Any:
        return self._stub.Watch(pb.Empty(), metadata=self._metadata)

    def doubt(self, worker: str, timeout: float) -> None:
        self._call(self._stub.Doubt, access.Id(id=worker), timeout)

    # Workers.

    def sign_address(self, listening: access.Listening, timeout: float = ANSWER_SECONDS) -> access.Peer:
        return self._call(self._stub.Vouch, listening, timeout)

    def control(self, reports: Iterator[pb.Report]) -> Any:
        return self._stub.Control(reports, metadata=self._metadata)

    # The relay.

    def relay(self, frames: Iterator[pb.Frame], to: str) -> Any:
        return self._stub.Relay(frames, metadata=(*self._metadata, ("swarm-to", to)))

    def listen(self) -> Any:
        return self._stub.Listen(pb.Empty(), metadata=self._metadata)

    def answer(self, frames: Iterator[pb.Frame], call: str) -> Any:
        return self._stub.Answer(frames, metadata=(*self._metadata, ("swarm-call", call)))

    # Files.

    def read_model(self, request: pb.FileRequest, timeout: float = ANSWER_SECONDS) -> pb.FileBytes:
        return self._call(self._stub.ReadModel, request, timeout)

    def read_shard(self, request: pb.FileRequest, timeout: float = ANSWER_SECONDS) -> pb.FileBytes:
        return self._call(self._stub.ReadShard, request, timeout)

    def write_shard(self, uploads: Iterator[pb.Upload]) -> grpc.Future:
        return self._stub.WriteShard.future(uploads, metadata=self._metadata)

    # The API's front ends.

    def sync(self, report: api.FrontEndReport, timeout: float) -> api.ApiConfig:
        return self._call(self._api.Sync, report, timeout)

    def read_adapter(self, digest: str) -> Any:
        return self._api.ReadAdapter(access.Id(id=digest), metadata=self._metadata)

    def list_adapters(self) -> api.AdapterList:
        return self._call(self._api.ListAdapters, pb.Empty())

    # The operator.

    def create_key(self, name: str, limits: api.KeyLimits) -> api.Rollout:
        return self._call(self._api.CreateKey, api.KeyRequest(name=name, limits=limits))

    def revoke_key(self, name: str) -> api.Rollout:
        return self._call(self._api.RevokeKey, access.Id(id=name))

    def list_keys(self) -> api.KeyList:
        return self._call(self._api.ListKeys, pb.Empty())

    def add_adapter(self, name: str, chunks: Iterable[api.AdapterChunk]) -> api.Rollout:
        upload = itertools.chain([api.AdapterChunk(name=name)], chunks)
        with explained(self.address):
            rollout: api.Rollout = self._api.AddAdapter(upload, metadata=self._metadata, timeout=_UPLOAD_SECONDS)
        return rollout

    def remove_adapter(self, name: str) -> api.Rollout:
        return self._call(self._api.RemoveAdapter, access.Id(id=name), _UPLOAD_SECONDS)  # It waits for any upload.

    def issue(self, request: access.InviteRequest) -> access.IssuedInvite:
        return self._call(self._stub.Issue, request)

    def revoke(self, invite: str) -> None:
        self._call(self._stub.Revoke, access.Id(id=invite))

    def remove(self, worker: str) -> None:
        self._call(self._stub.Remove, access.Id(id=worker))

    def close(self) -> None:
        self._channel.close()


def connect(invite: access.Invite) -> CoordinatorChannel:
    """Enrol with an invite, and connect with the new certificate."""
    return CoordinatorChannel(invite.address, enroll(invite))

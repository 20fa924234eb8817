"""Which links a worker may use, and how each is opened through an `OpenLink` call.

The call lasts as long as its link. So whatever ends a gRPC call ends the link too: a ban, an expiry, or missed pings.
"""

import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import FLEET, Caller, Credentials, Untrusted
from swarm.wire.channels import split_address
from swarm.wire.links import handshake, shared_memory
from swarm.wire.links.collective import CollectiveLink, GroupMember, backend_for, card_of
from swarm.wire.links.encrypted_stream import EncryptedStreamLink
from swarm.wire.links.link import Link
from swarm.wire.links.shared_memory import SharedMemoryLink

_GROUPS = "nccl", "gloo"


class LinkRefused(ConnectionError):
    """One end's run file, role or device rules this kind of link out."""


@dataclass(frozen=True)
class LinkSetup:
    """One worker's side of opening links. Both ends apply the rules, so neither relies on the other."""

    credentials: Credentials
    device: torch.device
    kinds: tuple[str, ...]  # It tries these in order, and accepts no other.
    trusts_network: bool = False
    patience: float = 10.0
    sends_at_once: bool = False  # Small messages leave from the compute thread, since each delay adds to every token.

    def _is_local(self, kind: str) -> bool:
        """Whether this kind connects through a Unix socket, which succeeds only within a node."""
        return kind == "shm" or (kind in _GROUPS and not self.trusts_network)

    def dial(self, open_link: Callable[[pb.LinkRequest], Any], peer: access.Peer, kind: str) -> tuple[Link, Any]:
        """Return the sending end of a link to a signed address, and the call that it lasts as long as."""
        secret = secrets.token_bytes(handshake.SECRET_BYTES)
        call = open_link(pb.LinkRequest(kind=kind, secret=secret))
        with ExitStack() as undo:
            undo.callback(call.cancel)
            offer = next(call, None)
            if offer is None:
                raise LinkRefused("the peer made no offer")
            self._check_offer(offer, peer, kind)
            if self._is_local(kind):
                connection = handshake.dial_locally(secret)
            else:
                connection = handshake.dial(split_address(peer.address)[0], offer.port, secret)
            link = self._link(connection, kind, secret, peer.id, call.add_callback, is_sender=True)
            undo.pop_all()
        return link, call

    def _check_offer(self, offer: pb.LinkOffer, peer: access.Peer, kind: str) -> None:
        if not self._is_local(kind) and not 0 < offer.port < 1 << 16:
            raise LinkRefused("the peer offers no port")
        if kind == "stream":
            return
        try:
            owner = self.credentials.root.read_certificate(offer.certificate)
        except Untrusted as problem:
            raise LinkRefused(str(problem)) from None
        if owner.id != peer.id or owner.role != FLEET:  # TLS has shown that the peer has this id.
            raise LinkRefused(f"{kind} is only for the fleet's workers")
        if kind == "nccl" and offer.card == card_of(self.device):
            raise LinkRefused("workers that share a card cannot use NCCL")

    def listen(self, caller: Caller, request: pb.LinkRequest, host: str) -> tuple[socket.socket, pb.LinkOffer]:
        """Return a socket that waits for this one link, and the answer that tells the caller of it."""
        kind = request.kind
        if kind not in self.kinds or len(request.secret) != handshake.SECRET_BYTES:
            raise LinkRefused("this worker does not use that kind of link")
        offer = pb.LinkOffer()
        if kind != "stream":
            if caller.role != FLEET:
                raise LinkRefused(f"{kind} is only for the fleet's workers")
            offer.certificate = self.credentials.certificate
        if kind == "nccl":
            offer.card = card_of(self.device)
        if self._is_local(kind):
            return handshake.listen_locally(request.secret), offer
        listener = handshake.listen_on(host)
        offer.port = listener.getsockname()[1]
        return listener, offer

    def accept(self, listener: socket.socket, caller: Caller, request: pb.LinkRequest, context: Any) -> Link:
        """Return the receiving end of a link."""
        connection = handshake.accept(listener, request.secret, context.is_active)
        return self._link(connection, request.kind, request.secret, caller.id, context.add_callback, is_sender=False)

    def _link(
        self,
        connection: socket.socket,
        kind: str,
        secret: bytes,
        peer: str,
        at_end_of_call: Callable[[Callable[[], None]], bool],
        is_sender: bool,
    ) -> Link:
        with ExitStack() as undo:
            undo.callback(connection.close)
            link: Link
            if kind == "shm":
                link = SharedMemoryLink(connection, is_sender)
            elif kind == "stream":
                link = EncryptedStreamLink(connection, secret, is_sender)
            else:
                member = GroupMember(self.device, is_sender, self.credentials.id, peer, self.patience)
                link = CollectiveLink(connection, secret, member)
            undo.callback(link.close)
            if not at_end_of_call(link.interrupt):
                raise ConnectionError("the call has ended")
            if isinstance(link, CollectiveLink):
                link.connect()
            undo.pop_all()
        return link


def link_kinds(transport: str, device: torch.device, is_volunteer: bool) -> tuple[str, ...]:
    """Return the kinds of link that a worker tries before gRPC, the fastest first."""
    if transport == "grpc":
        return ()
    kinds = []
    if transport != "stream" and not is_volunteer and shared_memory.is_supported():
        wants_group = transport == "collective" or (transport == "auto" and device.type == "cuda")
        if wants_group and backend_for(device):
            kinds.append(backend_for(device))
        kinds.append("shm")
    return (*kinds, "stream")

"""Who gets in: where the swarm listens, its invites, badges and bans. Any thread may call it."""

import itertools
import re
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from swarm.coordinator.state import State
from swarm.errors import InputError
from swarm.wire import access_pb2 as access
from swarm.wire.channels import listen, own_host_towards, split_address
from swarm.wire.door import Door
from swarm.wire.entry import certificate_at
from swarm.wire.trust import CLIENT, COORDINATOR, FLEET, OPERATOR, WORKER, Caller, parse_invite

# The invites that a swarm always has, by the names of their files and event fields.
STANDING = {"join": WORKER, "connect": CLIENT, "operator": OPERATOR}
MAX_INVITE_SECONDS = 10 * 365 * 86400
_ID = re.compile(r"[a-z][a-z0-9-]{0,39}")
_PROBE_SECONDS = 2.0
_UNROUTED = "192.0.2.1:9"  # reserved for documentation; the route to it is the default one


def _outward_host() -> str:
    try:
        return own_host_towards(_UNROUTED)
    except OSError:
        return socket.gethostname()


class Office:
    def __init__(
        self, state: State, address: str | None, advertise: str | None, head: str | None, notify: Callable[[str], None]
    ) -> None:
        """`head` is an address on the way to the fleet, if any of it may be on another machine."""
        self.state, self._authority = state, state.authority
        self.door = Door(state.authority, state.bans)
        host, port = split_address(address) if address else (own_host_towards(head) if head else "127.0.0.1", 0)
        try:
            self.server, port = listen(f"{host}:{port or state.port}", self.door)
        except InputError:
            if port or not state.port:
                raise
            self.server, port = listen(f"{host}:0", self.door)
            notify(f"port {state.port} is taken, so earlier invites no longer lead here")
        state.update(port=port)
        if host in ("0.0.0.0", "[::]"):
            host = own_host_towards(head) if head else _outward_host()
        self.address = advertise or host
        if not self.address.rpartition(":")[2].isdecimal():
            self.address += f":{port}"
        fleet_address = self.address if head else f"{host}:{port}"
        self.fleet_invite = self._authority.invite(fleet_address, access.Grant(id=FLEET, role=FLEET))
        self.own_invite = self._authority.invite(f"{host}:{port}", access.Grant(id=COORDINATOR, role=CLIENT))
        self.invites = self._renew_standing()

    def _renew_standing(self) -> dict[str, str]:
        """They are the same at every start, until one is revoked."""
        invites = {}
        for name, role in STANDING.items():
            id = next(id for id in (f"{name}-{n}" for n in itertools.count(1)) if id not in self.state.bans)
            invites[name] = self._authority.invite(self.address, access.Grant(id=id, role=role))
            self.state.write(f"{name}.invite", invites[name].encode() + b"\n")
        return invites

    def issue(self, request: access.InviteRequest) -> access.IssuedInvite:
        if request.role not in STANDING.values() or request.seconds > MAX_INVITE_SECONDS:
            raise ValueError(f"an invite is for one of {', '.join(STANDING.values())}, and lasts up to ten years")
        expires = int(time.time()) + 1 + request.seconds if request.seconds else 0
        grant = access.Grant(id=f"invite-{secrets.token_hex(6)}", role=request.role, expires=expires)
        return access.IssuedInvite(invite=self._authority.invite(self.address, grant), grant=grant)

    def revoke(self, name: str) -> None:
        """By an invite's id or its text."""
        if not re.fullmatch(rf"invite-[0-9a-f]{{12}}|({'|'.join(STANDING)})-\d{{1,9}}", name):
            try:
                invite = parse_invite(name)
            except InputError:
                raise ValueError("that is neither an invite nor an invite's id") from None
            name = self._authority.read_grant(invite.grant, invite.mac).invite
        self.ban(name)

    def ban(self, id: str) -> None:
        self.state.update(ban=id)
        self.invites = self._renew_standing()

    def enroll(self, guest: Caller, enrolment: access.Enrolment) -> access.Badge:
        id = enrolment.id if guest.role == FLEET else f"{'v' if guest.is_worker else 'c'}-{secrets.token_hex(6)}"
        if not _ID.fullmatch(id) or id == COORDINATOR:
            raise ValueError("a worker's id has up to 40 lower-case letters, digits and hyphens")
        return access.Badge(certificate=self._authority.certify(guest, id, enrolment.public_key))

    def vouch(self, worker: Caller, listening: access.Listening, context: Any) -> access.Peer:
        """A volunteer gets an address only on the host that it calls from, and only if it is what answers there."""
        if worker.role == FLEET:
            return self._authority.seal(worker.id, f"{listening.host}:{listening.port}")
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
        address = f"{host}:{listening.port}"
        try:
            is_reachable = listening.port and certificate_at(address, _PROBE_SECONDS) == worker.badge
        except (OSError, InputError):
            is_reachable = False
        return self._authority.seal(worker.id, address if is_reachable else "")

"""Who gets in: where the swarm listens, its invites, certificates and bans."""

import itertools
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from swarm.coordinator.state_dir import LOCAL_OPERATOR, StateDir
from swarm.errors import InputError, describe
from swarm.wire import access_pb2 as access
from swarm.wire.auth.interceptor import AuthInterceptor
from swarm.wire.auth.pki import CLIENT, COORDINATOR, FLEET, OPERATOR, WORKER, Caller, parse_invite
from swarm.wire.channels import close_unstarted, listen, own_host_towards, split_address
from swarm.wire.coordinator_channel import certificate_at

# The invites that a swarm always has, by the names of their files and event fields.
STANDING = {"join": WORKER, "connect": CLIENT, "operator": OPERATOR}
MAX_INVITE_SECONDS = 10 * 365 * 86400
_ID = re.compile(r"[a-z][a-z0-9-]{0,39}")
_PROBE_SECONDS = 2.0
_UNROUTED = "192.0.2.1:9"  # It is reserved for documentation, so the route to it is the default one.


def outward_host() -> str:
    try:
        return own_host_towards(_UNROUTED)
    except OSError:
        return socket.gethostname()


def _with_port(advertised: str, port: int) -> str:
    is_bare_ipv6 = advertised.count(":") > 1 and "[" not in advertised
    address = f"[{advertised}]" if is_bare_ipv6 else advertised
    if not address.rpartition(":")[2].isdecimal():
        address += f":{port}"
    if not re.fullmatch(r"[\w.-]+|\[[\w:.%]+\]", split_address(address)[0]):
        raise InputError(f"--advertise takes HOST or HOST:PORT, not {advertised!r}")
    return address


class AccessManager:
    """Opens the coordinator's gRPC port, and issues and revokes access to it. Any thread may call it."""

    def __init__(
        self,
        state: StateDir,
        address: str | None,
        advertise: str | None,
        head: str | None,
        notify: Callable[[str], None],
    ) -> None:
        """`head` is an address on the way to the fleet, if any of it may be on another machine."""
        self.state = state
        self._authority = state.authority
        self._notify = notify
        self.auth = AuthInterceptor(state.authority, state.bans)
        self._lock = threading.Lock()
        if state.is_second:
            notify(f"the same command is already running here, so this swarm has its own invites, in {state.folder}")
        if address:
            host, asked_port = split_address(address)
        else:
            host = own_host_towards(head) if head else "127.0.0.1"
            asked_port = 0
        self.host = host
        port, is_remembered = self._listen(host, asked_port)
        try:
            if is_remembered:
                with self._starting():
                    state.update(port=port)
            self._make_invites(port, advertise, head)
        except BaseException:
            close_unstarted(self.server)
            raise

    def _make_invites(self, port: int, advertise: str | None, head: str | None) -> None:
        host = self.host
        if host in ("0.0.0.0", "[::]"):
            host = own_host_towards(head) if head else outward_host()
        self._own_address = f"{host}:{port}"
        self.address = _with_port(advertise or host, port)
        if advertise and host == "127.0.0.1":
            self._notify("the coordinator listens only on loopback; give --listen too, unless a tunnel leads there")
        fleet_address = self.address if head and host == "127.0.0.1" else self._own_address
        self.fleet_invite = self._authority.invite(fleet_address, access.Grant(id=FLEET, role=FLEET))
        self.own_invite = self._authority.invite(self._own_address, access.Grant(id=COORDINATOR, role=CLIENT))
        self.invites: dict[str, str] = {}
        self.on_new_token: Callable[[str], None] = lambda _: None
        with self._starting():
            self._renew_standing()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.state.unusable(error) from None

    def _listen(self, host: str, asked: int) -> tuple[int, bool]:
        """Open the server. Return its port and whether to remember it. A stand-in for a taken port is not."""
        try:
            self.server, port = listen(f"{host}:{asked or self.state.port}", self.auth)
        except InputError:
            if asked or not self.state.port:
                raise
            self.server, port = listen(f"{host}:0", self.auth)
            self._notify(
                f"port {self.state.port} is taken, so earlier invites do not lead here; --listen fixes another"
            )
            return port, False
        return port, True

    def _renew_standing(self) -> None:
        """Write the standing invites. They are the same at every start, until one is revoked."""
        for name, role in STANDING.items():
            ids = (f"{name}-{number}" for number in itertools.count(1))
            id = next(id for id in ids if id not in self.state.bans)
            grant = access.Grant(id=id, role=role)
            self.invites[name] = self._authority.invite(self.address, grant)
            if role == CLIENT:  # Revoking the invite for clients then changes the HTTP token too.
                self.http_token = self._authority.token(id)
                self.state.write("http.token", self.http_token.encode() + b"\n")
            if role == OPERATOR:  # This machine may not reach its own advertised address.
                self.state.write(LOCAL_OPERATOR, self._authority.invite(self._own_address, grant).encode())
            self.state.write(f"{name}.invite", self.invites[name].encode() + b"\n")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                self._notify(f"a change of invites will not outlast a restart: {describe(error)}")

    def issue(self, request: access.InviteRequest) -> access.IssuedInvite:
        if request.role not in STANDING.values() or request.seconds > MAX_INVITE_SECONDS:
            raise ValueError(f"an invite is for one of {', '.join(STANDING.values())}, and lasts up to ten years")
        expires = int(time.time()) + 1 + request.seconds if request.seconds else 0
        grant = access.Grant(id=f"invite-{secrets.token_hex(6)}", role=request.role, expires=expires)
        with self._changing():
            self.state.update(issued=[*self.state.issued, grant.id])
        return access.IssuedInvite(invite=self._authority.invite(self.address, grant), grant=grant)

    def revoke(self, name: str) -> None:
        """Revoke an invite, given its id or its text."""
        standing = [access.Grant.FromString(parse_invite(invite).grant).id for invite in self.invites.values()]
        if name not in (*standing, *self.state.issued, *self.state.bans):
            try:
                invite = parse_invite(name)
            except InputError:
                raise ValueError("that is neither an invite nor the id of one that this swarm issued") from None
            name = self._authority.read_grant(invite.grant, invite.mac).invite
        token = self.http_token
        self.ban(name)
        if self.http_token != token:
            self.on_new_token(self.http_token)

    def ban(self, id: str) -> None:
        with self._changing():
            self.state.update(bans=list(dict.fromkeys([*self.state.bans, id])))
            self._renew_standing()

    def enroll(self, invitee: Caller, enrolment: access.Enrolment) -> access.Certificate:
        """Issue a certificate. Only the fleet's workers choose their ids."""
        if invitee.role == FLEET:
            id = enrolment.id
        elif invitee.is_worker:
            id = f"v-{secrets.token_hex(6)}"
        else:
            id = f"c-{secrets.token_hex(6)}"
        if not _ID.fullmatch(id) or id == COORDINATOR:
            raise ValueError("a worker's id has up to 40 lower-case letters, digits and hyphens")
        return access.Certificate(certificate=self._authority.certify(invitee, id, enrolment.public_key))

    def sign_address(self, worker: Caller, listening: access.Listening, context: Any) -> access.Peer:
        """A volunteer gets an address only on the host that it calls from, and only if it is what answers there."""
        if worker.role == FLEET:
            return self._authority.sign_peer(worker.id, f"{listening.host}:{listening.port}")
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
        address = f"{host}:{listening.port}"
        try:
            is_reachable = listening.port and certificate_at(address, _PROBE_SECONDS) == worker.certificate
        except (OSError, InputError):
            is_reachable = False
        return self._authority.sign_peer(worker.id, address if is_reachable else "")

"""The check that every incoming call passes, and the end of streams whose caller is banned or has expired."""

import threading
import time
from collections.abc import Collection
from importlib.metadata import version
from typing import Any

import grpc

from swarm.wire.auth.pki import CLIENT, FLEET, OPERATOR, WORKER, Caller, CertificateAuthority, Credentials, Untrusted

PROTOCOL = 1
# These keys of a call's metadata are part of the protocol.
PROTOCOL_KEY = "swarm-protocol"
CERTIFICATE_KEY = "swarm-badge-bin"
SIGNATURE_KEY = "swarm-proof-bin"
_WORKERS = {FLEET, WORKER}
_USERS = {CLIENT, OPERATOR}
_ENROLL = "Coordinator/Enroll"
_HEALTH = "/grpc.health.v1.Health/"  # This service is open to anybody.
# A method that is not listed is refused.
ROLES = {
    _ENROLL: _WORKERS | _USERS,
    **{f"Coordinator/{name}": _WORKERS | _USERS for name in ("Describe", "Watch", "Relay", "ReadModel")},
    **{f"Coordinator/{name}": _WORKERS for name in ("Vouch", "Control", "Listen", "Answer", "ReadShard", "WriteShard")},
    **{f"Coordinator/{name}": {OPERATOR} for name in ("Issue", "Revoke", "Remove")},
    "Coordinator/Doubt": _USERS,
    **{f"Api/{name}": _USERS for name in ("Sync", "ReadAdapter", "ListAdapters")},
    **{f"Api/{name}": {OPERATOR} for name in ("CreateKey", "RevokeKey", "ListKeys", "AddAdapter", "RemoveAdapter")},
    "Worker/Push": _WORKERS,
    "Worker/OpenLink": _WORKERS | _USERS,
    "Worker/Attach": _USERS,
}


class AuthInterceptor(grpc.ServerInterceptor):
    """Authenticates each call, checks the caller's role against `ROLES`, and tracks the calls in progress."""

    def __init__(self, credentials: Credentials, bans: Collection[str] = (), most_calls: int = 4096) -> None:
        """`most_calls` limits the concurrent calls of each caller."""
        self.credentials = credentials
        self._bans = frozenset(bans)
        self._most_calls = most_calls
        self._inside: dict[Caller, set[Any]] = {}  # The contexts of each caller's calls in progress.
        self._lock = threading.Lock()

    def denial_reason(self, caller: Caller) -> str | None:
        if caller.id in self._bans:
            return "this worker was removed from the swarm"
        if caller.invite in self._bans:
            return "the invite was revoked"
        if caller.expires <= time.time():
            return "the invite has expired"
        return None

    def _identify(self, metadata: Any, by_invite: bool) -> Caller:
        given = dict(metadata)
        own = self.credentials
        if by_invite and isinstance(own, CertificateAuthority):
            caller = own.read_grant(given.get("swarm-grant-bin", b""), given.get("swarm-mac-bin", b""))
        else:
            caller = own.root.read_certificate(given.get(CERTIFICATE_KEY, b""), given.get(SIGNATURE_KEY, b""), own.id)
        if denial_reason := self.denial_reason(caller):
            raise Untrusted(denial_reason)
        return caller

    def _refusal(self, method: str, metadata: Any) -> tuple[grpc.StatusCode, str] | None:
        """Return the status and the reason with which a call is refused, or None if it may go ahead."""
        if dict(metadata).get(PROTOCOL_KEY) != str(PROTOCOL):
            advice = f"the swarm speaks protocol {PROTOCOL}, and this release another: install swarm {version('swarm')}"
            return grpc.StatusCode.FAILED_PRECONDITION, advice
        try:
            caller = self._identify(metadata, by_invite=method == _ENROLL)
        except Untrusted as problem:
            return grpc.StatusCode.UNAUTHENTICATED, str(problem)
        if caller.role not in ROLES.get(method, ()):
            return grpc.StatusCode.PERMISSION_DENIED, f"an invite for the {caller.role} role does not allow this"
        if len(self._inside.get(caller, ())) >= self._most_calls:
            return grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {self._most_calls} calls at a time"
        return None

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if handler_call_details.method.startswith(_HEALTH):
            return continuation(handler_call_details)
        method = handler_call_details.method.rpartition(".")[2]
        refusal = self._refusal(method, handler_call_details.invocation_metadata)
        if refusal is None:
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(*refusal))

    def enter(self, context: Any, by_invite: bool = False) -> Caller:
        """Return who makes a call. The call is cancelled if they are banned or expire while it lasts."""
        try:
            caller = self._identify(context.invocation_metadata(), by_invite)
        except Untrusted as problem:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(problem))
        with self._lock:
            self._inside.setdefault(caller, set()).add(context)
        if not context.add_callback(lambda: self._leave(caller, context)):
            self._leave(caller, context)
        return caller

    def _leave(self, caller: Caller, context: Any) -> None:
        with self._lock:
            self._inside[caller].remove(context)
            if not self._inside[caller]:
                del self._inside[caller]

    def ban(self, ids: Collection[str]) -> None:
        self._bans = frozenset(ids)
        self.sweep()

    def sweep(self) -> None:
        """Cancel the calls of banned and expired callers. It should run about once a second."""
        with self._lock:
            denied = [call for caller, calls in self._inside.items() if self.denial_reason(caller) for call in calls]
        for context in denied:
            context.cancel()

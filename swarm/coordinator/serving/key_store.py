"""A swarm's API keys and their usage, kept in its state folder. No secret is stored."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic

from swarm.coordinator.state_dir import StateDir
from swarm.errors import InputError
from swarm.wire import api_pb2 as api
from swarm.wire.api_keys import USAGE_FIELDS, new_secret, proof_of, verifier_of
from swarm.wire.auth.pki import Caller

MAX_KEYS = 10_000
HTTP_TOKEN = "http_token"  # The swarm's own token is the key of this name.
_FILE = "keys.json"
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
_REMEMBERED_FRONT_ENDS = 64  # For each key, the latest totals of this many are kept.
_MAX_COUNT = (1 << 63) - 1


class _Key(pydantic.BaseModel):
    name: str
    created: float
    revoked: float = 0.0
    last_used: float = 0.0
    limits: dict[str, int] = {}
    usage: dict[str, int] = {}
    invites: list[str] = []
    # Each front end's totals that `usage` already includes. The one that reported last comes last.
    counted: dict[str, dict[str, int]] = {}


class _Keys(pydantic.BaseModel):
    keys: dict[Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{64}$")], _Key] = {}  # By verifier.


class KeyStore:
    """Any thread may call it."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._is_dirty = False
        try:
            path = state.folder / _FILE
            self._stored = _Keys.model_validate_json(path.read_bytes()) if path.exists() else _Keys()
        except (OSError, ValueError) as error:
            raise state.unusable(error) from None
        self._keys = self._stored.keys

    def _active(self, name: str) -> _Key | None:
        return next((key for key in self._keys.values() if key.name == name and not key.revoked), None)

    def _add(self, name: str, secret: str, limits: dict[str, int]) -> str:
        verifier = verifier_of(proof_of(secret)).hex()
        self._keys.setdefault(verifier, _Key(name=name, created=time.time(), limits=limits)).revoked = 0.0
        return verifier

    def save(self) -> None:
        """Write any changes, or raise OSError. A slow disk holds up only those who call this."""
        with self._saving:
            with self._lock:
                if not self._is_dirty:
                    return
                content = self._stored.model_dump_json(exclude_defaults=True).encode()
                self._is_dirty = False
            try:
                self._state.write(_FILE, content)
            except OSError:
                self._is_dirty = True
                raise

    def set_http_token(self, token: str) -> None:
        with self._lock:
            if earlier := self._active(HTTP_TOKEN):
                earlier.revoked = time.time()
            self._add(HTTP_TOKEN, token, {})

    def create(self, name: str, limits: api.KeyLimits) -> str:
        """Return the new key's secret, once the key is on the disk."""
        if not _NAME.fullmatch(name):
            raise InputError("a key's name has up to 64 letters, digits and . @ + - _, and starts with none of .@+-")
        secret = new_secret()
        with self._lock:
            if self._active(name):
                raise InputError(f"there is a key named {name} already; revoke it first to replace it")
            if len(self._keys) >= MAX_KEYS:
                raise InputError(f"a swarm has at most {MAX_KEYS:,} keys, revoked ones included")
            verifier = self._add(name, secret, {field.name: value for field, value in limits.ListFields()})
            self._is_dirty = True
        try:
            self.save()
        except OSError:
            with self._lock:
                del self._keys[verifier]
            raise
        return secret

    def revoke(self, name: str) -> None:
        """It holds at once, and across restarts after `save`."""
        if name == HTTP_TOKEN:
            raise InputError("http_token changes with the invite for clients: revoke that with `swarm revoke`")
        with self._lock:
            key = self._active(name)
            if key is None:
                raise InputError(f"no key named {name[:64]!r} is in use; `swarm key list` shows them")
            key.revoked = time.time()
            self._is_dirty = True

    def add_usage(self, front_end: Caller, reports: Iterable[api.KeyUsage]) -> None:
        """Add what a front end's totals have grown by. Usage without a key's proof is ignored."""
        with self._lock:
            for report in reports:
                if key := self._keys.get(verifier_of(report.proof).hex()):
                    self._count(key, front_end, report.total)

    def _count(self, key: _Key, front_end: Caller, total: api.Usage) -> None:
        counted = key.counted.pop(front_end.id, {})
        key.counted[front_end.id] = counted
        for field in USAGE_FIELDS:
            growth = getattr(total, field) - counted.get(field, 0)
            if growth > 0:
                counted[field] = getattr(total, field)
                key.usage[field] = min(_MAX_COUNT, key.usage.get(field, 0) + growth)
                key.last_used = time.time()
                self._is_dirty = True
        if front_end.invite not in key.invites:
            key.invites.append(front_end.invite)
        if len(key.counted) > _REMEMBERED_FRONT_ENDS:
            del key.counted[next(iter(key.counted))]

    def for_front_ends(self) -> list[api.ActiveKey]:
        with self._lock:
            return [
                api.ActiveKey(verifier=bytes.fromhex(verifier), limits=key.limits)
                for verifier, key in self._keys.items()
                if not key.revoked
            ]

    def describe(self) -> list[api.KeyInfo]:
        with self._lock:
            return [api.KeyInfo(**key.model_dump(exclude={"counted"})) for key in self._keys.values()]

    def usage_by_name(self) -> list[dict[str, Any]]:
        """Return a row for each name that has usage. Keys that had the same name are added up."""
        totals: dict[str, Counter[str]] = {}
        with self._lock:
            for key in self._keys.values():
                if key.usage:
                    totals.setdefault(key.name, Counter()).update(key.usage)
        return [{"key": name} | {field: total[field] for field in USAGE_FIELDS} for name, total in totals.items()]

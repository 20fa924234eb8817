"""`swarm key`."""

import datetime
import json
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from swarm.cli.operator import check_rollout
from swarm.coordinator.events import make_event
from swarm.terminal.display import printable
from swarm.wire import api_pb2 as api
from swarm.wire.api_keys import USAGE_FIELDS
from swarm.wire.coordinator_channel import CoordinatorChannel

_LIMITS = {"requests_per_minute": "requests/min", "tokens_per_minute": "tokens/min", "concurrency": "at a time"}


def _limits(limits: api.KeyLimits) -> dict[str, int | None]:
    return {name: getattr(limits, name) or None for name in _LIMITS}


def create_key(coordinator: CoordinatorChannel, name: str, limits: api.KeyLimits, as_json: bool) -> None:
    rollout = coordinator.create_key(name, limits)
    if as_json:
        print(json.dumps(make_event("key", name=name, key=rollout.secret, **_limits(limits))))
    else:
        print(rollout.secret)
        print(f"it is shown only now; to take it back: swarm key revoke {name}", file=sys.stderr)
    check_rollout(rollout)


def revoke_key(coordinator: CoordinatorChannel, name: str, as_json: bool) -> None:
    rollout = coordinator.revoke_key(name)
    print(json.dumps(make_event("key_revoked", name=name, unconfirmed=rollout.unconfirmed)) if as_json else "revoked")
    check_rollout(rollout)


def _row(key: api.KeyInfo) -> dict[str, Any]:
    usage = {name: getattr(key.usage, name) for name in USAGE_FIELDS}
    times = {name: getattr(key, name) or None for name in ("created", "revoked", "last_used")}
    return {"name": key.name, **_limits(key.limits), **usage, **times, "invites": list(key.invites)}


def _local_time(seconds: float | None) -> str:
    return datetime.datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M") if seconds else "never"


def list_keys(coordinator: CoordinatorChannel, as_json: bool) -> None:
    rows = sorted(map(_row, coordinator.list_keys().keys), key=lambda row: (bool(row["revoked"]), row["name"]))
    if as_json:
        for row in rows:
            print(json.dumps(make_event("key", **row)))
        return
    counts = [name.replace("_", " ") for name in USAGE_FIELDS]
    table = Table("key", *counts, "last used", "limits", box=None, header_style="dim", pad_edge=False)
    for row in rows:
        limits = ", ".join(f"{row[name]:,} {unit}" for name, unit in _LIMITS.items() if row[name])
        cells = [row["name"], *(f"{row[name]:,}" for name in USAGE_FIELDS), _local_time(row["last_used"])]
        cells.append("revoked" if row["revoked"] else limits or "none")
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console(highlight=False, width=None if sys.stdout.isatty() else 250).print(table)

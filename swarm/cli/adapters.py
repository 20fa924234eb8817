"""`swarm adapter`."""

import json
from pathlib import Path

from swarm.cli.operator import check_rollout
from swarm.coordinator.events import make_event
from swarm.errors import InputError
from swarm.terminal.display import printable
from swarm.wire.adapter_files import adapter_size, read_chunks
from swarm.wire.coordinator_channel import CoordinatorChannel


def add_adapter(coordinator: CoordinatorChannel, name: str, folder: Path, as_json: bool) -> None:
    try:
        size = adapter_size(folder)
    except InputError as problem:
        raise InputError(f"{folder}: {problem}") from None
    rollout = coordinator.add_adapter(name, read_chunks(folder))
    event = make_event("adapter_added", name=name, size=size, unconfirmed=rollout.unconfirmed)
    print(json.dumps(event) if as_json else "added")
    check_rollout(rollout)


def remove_adapter(coordinator: CoordinatorChannel, name: str, as_json: bool) -> None:
    rollout = coordinator.remove_adapter(name)
    event = make_event("adapter_removed", name=name, unconfirmed=rollout.unconfirmed)
    print(json.dumps(event) if as_json else "removed")
    check_rollout(rollout)


def list_adapters(coordinator: CoordinatorChannel, as_json: bool) -> None:
    for adapter in coordinator.list_adapters().adapters:
        if as_json:
            fields = {"name": adapter.name, "size": adapter.size, "digest": adapter.digest}
            print(json.dumps(make_event("adapter", **fields, kept=not adapter.is_temporary)))
        else:
            origin = "  from --adapter" if adapter.is_temporary else ""
            print(printable(f"{adapter.name}  {adapter.size / 2**20:,.1f} MiB  {adapter.digest[:12]}{origin}"))

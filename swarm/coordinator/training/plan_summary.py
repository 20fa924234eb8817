"""The planner's choice and its reasons, as the `plan` event has them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from swarm.scheduling.training.backups import TIME_SHARE
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.planning.search import Estimate
from swarm.settings import TrainSettings
from swarm.wire.degrees import group_fields
from swarm.wire.sizes import gradient_bytes


def _name_stages(layout: Layout) -> str:
    if layout.partition.is_interleaved:
        return f"{len(layout.stages)} interleaved stages"
    return f"{len(layout.stages)} stage(s)"


def _links(found: Estimate) -> list[dict[str, Any]]:
    return [
        {
            "scope": scope,
            "transport": link.transport,
            "bytes_per_second": round(1 / link.byte_seconds),
            "source": link.source,
        }
        for scope, link in found.links.items()
    ]


def _groups(found: Estimate) -> list[dict[str, Any]]:
    """Describe each kind of worker that holds a stage."""
    kinds = Counter(worker.parallel for worker, stages in zip(found.workers, found.held, strict=True) if stages)
    rows = found.options.microbatch_size
    is_packed = found.layout.partition.is_packed
    return [
        {"workers": count, **group_fields(kind), "idle_rows": 0 if is_packed else -rows % kind.row_shards}
        for kind, count in sorted(kinds.items(), key=lambda item: -item[0].devices)
    ]


def _reason(chosen: Estimate, others: Sequence[Estimate]) -> str:
    """Say what takes most of the step, and why the best layout with another number of stages lost."""
    longest_phase = max(chosen.seconds, key=lambda phase: chosen.seconds[phase])
    reason = f"a step should take {chosen.total:.3g} s, most of it {longest_phase}"
    rivals = [other for other in others if len(other.layout.stages) != len(chosen.layout.stages)]
    if not rivals:
        return reason
    rival = rivals[0]
    if rival.total > chosen.total:
        grown_phase = max(rival.seconds, key=lambda phase: rival.seconds[phase] - chosen.seconds[phase])
        drawback = f"more {grown_phase}"
    elif min(rival.replicas) < min(chosen.replicas):
        drawback = "fewer replicas"
    else:
        drawback = "more stages for too little gain"
    return f"{reason}; with {_name_stages(rival.layout)} it would take {rival.total:.3g} s, with {drawback}"


def _backup_lag(found: Estimate, settings: TrainSettings) -> int | None:
    """Estimate the most steps that a backup is behind, or return None if there will be none."""
    if settings.backup == "off" or len(found.held) < 2:
        return None
    least = settings.local_steps.every if settings.local_steps and not settings.fragments else 1
    if isinstance(settings.backup, int):
        return max(least, settings.backup)
    byte_seconds = max((link.byte_seconds for link in found.links.values()), default=0.0)
    gradient_seconds = gradient_bytes(max(found.layout.group_sizes)) * byte_seconds
    link_bound = found.seconds["sending activations"] > 0
    usable_seconds = found.total * (TIME_SHARE if link_bound else 1)
    sends_state = settings.local_steps or settings.optimizer.shard or settings.optimizer.in_backward
    if gradient_seconds <= usable_seconds and not sends_state:
        return 1
    return max(least, math.ceil((1 + len(settings.slots)) * gradient_seconds / usable_seconds))


def summary(found: Sequence[Estimate], settings: TrainSettings) -> dict[str, Any]:
    """Describe the first of these estimates, with the fields of the `plan` event."""
    chosen, *others = found
    lag = _backup_lag(chosen, settings)
    unreplicated = "backup" if lag else "checkpoint"
    return {
        "replicas": chosen.replicas,
        "kinds": _groups(chosen),
        "interleaved": chosen.layout.partition.is_interleaved,
        "redundancy": chosen.redundancy,
        "fallbacks": ["replica" if count > 1 else unreplicated for count in chosen.replicas],
        "backup_steps": lag,
        "links": _links(chosen),
        "microbatch_size": chosen.options.microbatch_size,
        "recompute": chosen.options.recompute,
        "offload": chosen.options.offload or "none",
        "seconds": chosen.total,
        "memory": max(chosen.peaks),
        "reason": _reason(chosen, others),
    }

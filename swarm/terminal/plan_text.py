"""A `plan` event in words."""

from typing import Any

Event = dict[str, Any]


def _rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.1f} MB/s"


def name_degrees(degrees: dict[str, int]) -> str:
    return ",".join(f"{name}={degree}" for name, degree in degrees.items()) or "one device"


def name_kinds(plan: Event) -> str:
    return " and ".join(f"{kind['workers']} worker(s) with {name_degrees(kind['parallel'])}" for kind in plan["kinds"])


def _group_notes(plan: Event) -> list[str]:
    if not any(kind["parallel"] for kind in plan.get("kinds", ())):
        return []
    notes = [name_kinds(plan)]
    rows = plan["microbatch_size"]
    for kind in plan["kinds"]:
        if kind["idle_rows"]:
            padded = rows + kind["idle_rows"]
            notes.append(
                f"warning: {name_degrees(kind['parallel'])} pads each microbatch of {rows} row(s) to {padded}, "
                f"so some ranks idle; microbatch_size: {padded} fills them"
            )
    return notes


def plan_notes(plan: Event) -> list[str]:
    """Say which loss a plan survives, and which links it counts on."""
    notes = _group_notes(plan)
    if plan["interleaved"]:
        notes.append("each worker holds two stages, in a V")
    if plan["redundancy"] == "none" and plan.get("backup_steps"):
        notes.append(f"with backups, the loss of a worker should cost at most {plan['backup_steps']} step(s)")
    elif plan["redundancy"] == "none":
        notes.append("the loss of a worker can cost a return to the last checkpoint")
    else:
        notes.append(f"it survives the loss of any one {plan['redundancy']} without a checkpoint")
    for link in plan["links"]:
        where = "within a node" if link["scope"] == "node" else "between nodes"
        notes.append(f"{where}: {link['transport']} at {_rate(link['bytes_per_second'])} ({link['source']})")
    return notes


def memory_options(plan: Event) -> str:
    """Describe the options with which a plan fits the model into memory."""
    text = f"microbatches of {plan['microbatch_size']}"
    if plan["recompute"]:
        text += ", blocks recomputed"
    if plan["offload"] != "none":
        text += f", optimizer state on the {plan['offload']}"
    return text

"""A `plan` event in words."""

from typing import Any

Event = dict[str, Any]


def _rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.1f} MB/s"


def plan_notes(plan: Event) -> list[str]:
    """Say which loss a plan survives, and which links it counts on."""
    notes = []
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

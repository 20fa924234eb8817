"""`swarm status`: a running swarm's workers, and the blocks that they hold."""

import itertools
import json
import math
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from swarm.scheduling.ranges import gaps
from swarm.terminal.display import name_ranges, printable
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import parse_invite
from swarm.wire.coordinator_channel import connect, explained
from swarm.wire.degrees import group_fields, parallel_of


def _worker(member: pb.WorkerInfo) -> dict[str, Any]:
    machine = member.machine
    seconds = member.load.block_seconds
    blocks = [[span.first, span.end] for span in member.blocks]
    held = sum(end - first for first, end in blocks)
    return {
        "worker": machine.peer.id,
        "state": member.state,
        "host": machine.host,
        "pid": machine.pid,
        "device": machine.device,
        **group_fields(parallel_of(machine)),
        "blocks": blocks,
        "sessions": member.load.sessions,
        "prefill": member.is_prefill,
        "offload": member.machine.offload or None,
        "volunteer": machine.is_volunteer,
        "invite": machine.invite if machine.is_volunteer else None,
        "relayed": not machine.peer.address,
        "tokens_per_second": round(1 / (seconds * held), 1) if seconds * held > 1e-12 else None,
    }


def read_status(invite: str) -> dict[str, Any]:
    parsed = parse_invite(invite)
    channel = connect(parsed)
    try:
        spec = channel.describe()
        with explained(parsed.address):
            cluster = next(channel.watch())
    finally:
        channel.close()
    workers = [_worker(member) for member in cluster.members]
    workers.sort(key=lambda worker: (not worker["blocks"], worker["blocks"]))
    missing = gaps(cluster.blocks, (range(*span) for worker in workers for span in worker["blocks"]))
    status = {
        "kind": "serving" if spec.HasField("served") else "training",
        "model": json.loads(spec.settings)["model"],
        "blocks": cluster.blocks,
        "missing": [[gap.start, gap.stop] for gap in missing],
        "workers": workers,
    }
    if spec.HasField("served"):
        return status | {"precision": spec.served.precision}
    return status | {
        "risks": [
            {"blocks": [risk.blocks.first, risk.blocks.end], "fallback": risk.fallback, "steps": risk.steps}
            for risk in cluster.risks
        ],
        "step": cluster.step,
        "steps": cluster.steps,
        "loss": cluster.loss if cluster.step and math.isfinite(cluster.loss) else None,
    }


def status(invite: str, as_json: bool) -> None:
    report = read_status(invite)
    if as_json:
        print(json.dumps(report))
        return
    console = Console(highlight=False)
    is_serving = report["kind"] == "serving"
    progress = f"in {report['precision']}" if is_serving else f"at step {report['step']}/{report['steps']}"
    if report["missing"]:
        coverage = f"nobody holds blocks {name_ranges(report['missing'])}"
    else:
        coverage = f"all {report['blocks']} blocks are held"
    console.print(Text(printable(f"{report['kind']} {report['model']} {progress}; {coverage}")), soft_wrap=True)
    if report["workers"]:
        console.print(_table(report["workers"], is_serving))
    for cost, alike in itertools.groupby(report.get("risks", ()), _cost_of_loss):
        blocks = name_ranges([risk["blocks"] for risk in alike])
        console.print(Text(printable(f"losing a worker of blocks {blocks} now would cost {cost}")), soft_wrap=True)


def _cost_of_loss(risk: dict[str, Any]) -> str:
    if risk["fallback"] == "replica":
        return "part of a step, as another replica goes on"
    return f"{risk['steps']} finished step(s), back to the {risk['fallback']}"


def _table(workers: list[dict[str, Any]], is_serving: bool) -> Table:
    columns = ["blocks", "worker", "state", "host", "device"]
    if is_serving:
        columns += ["sessions", "tokens/s"]
    table = Table(*columns, box=None, header_style="dim", pad_edge=False)
    table.columns[1].no_wrap = True
    for worker in workers:
        details = [worker["host"], worker["invite"]]
        if worker["relayed"]:
            details.append("relayed")
        host = ", ".join(filter(None, details))
        state = f"{worker['state']}, prefill" if worker["prefill"] else worker["state"]
        if worker["offload"]:
            state += f", offloads to {worker['offload']}"
        cells = [name_ranges(worker["blocks"]), worker["worker"], state, host, worker["device"]]
        if is_serving:
            cells += [worker["sessions"], worker["tokens_per_second"] or ""]
        table.add_row(*(Text(printable(str(cell))) for cell in cells))
    return table
